"""The pool's books: how many sequences hold each page, and which pages hold a known prefix."""

from collections import OrderedDict
from collections.abc import Hashable


class PagePool:
    """A cached page keeps its contents after its last holder lets go, until the pool needs it. So does a state slot."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._ref_counts = [0] * num_pages
        self._blank = list(reversed(range(num_pages)))  # a stack, so that light use touches little memory
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached but not held, least recently used first
        self._page_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def is_held(self, page: int) -> bool:
        return self._ref_counts[page] > 0

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self._ref_counts[page] = 1
        return page

    def share(self, page: int) -> None:
        self._evictable.pop(page, None)
        self._ref_counts[page] += 1

    def release(self, page: int) -> None:
        self._ref_counts[page] -= 1
        if self.is_held(page):
            return
        if page in self._key_of:
            self._evictable[page] = None
        else:
            self._blank.append(page)

    def cache(self, page: int, key: Hashable) -> None:
        """Let `find` return this page, unless another already has the key."""
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def forget(self, key: Hashable) -> None:
        """Undo `cache`, so that the page is reused before any that is still worth finding."""
        page = self._page_of.pop(key, None)
        if page is None:
            return
        del self._key_of[page]
        if not self.is_held(page):
            del self._evictable[page]
            self._blank.append(page)

    def find(self, key: Hashable) -> int | None:
        return self._page_of.get(key)
