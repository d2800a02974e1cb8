"""Which pages a sequence holds: it shares those of a cached prefix, takes more as it grows, and frees old ones."""

from collections.abc import Callable
from typing import NamedTuple

from pallasite.runtime.cache.geometry import CacheGeometry
from pallasite.runtime.cache.page_pool import PagePool
from pallasite.runtime.cache.paged_sequence import PagedSequence, PageTable
from pallasite.runtime.cache.state_manager import StateManager


class PageCopy(NamedTuple):
    source: int
    target: int


class CachedPrefix(NamedTuple):
    num_pages: int
    page_tables: list[PageTable]  # for a windowed group, only the pages that the next token sees
    num_matching_pages: int  # more than `num_pages` where no snapshot of the recurrent state goes with them


class CacheManager:
    def __init__(self, num_pages: int, geometry: CacheGeometry) -> None:
        self.pool = PagePool(num_pages)
        self.geometry = geometry
        self.states = self._new_state_manager()

    @property
    def usage(self) -> float:
        """The share of the pool that sequences hold: of its pages, or of its state slots if those are scarcer."""
        page_usage = 1 - self.pool.num_free / self.pool.num_pages
        return max(page_usage, self.states.usage) if self.states else page_usage

    def start(self, sequence: PagedSequence, length: int, max_cached_tokens: int) -> list[PageCopy] | None:
        """Start a sequence after its cached prefix. Returns the copies to make first, or None if it would not fit."""
        if self.states is None:
            prefix = self._find_cached_prefix(sequence, max_cached_tokens)
            return self._start_pages(sequence, length, max_cached_tokens, prefix)
        return self._start_with_state(self.states, sequence, length, max_cached_tokens)

    def grow(self, sequence: PagedSequence, num_new_tokens: int) -> bool:
        """Make room for more tokens, and count them as computed. Returns False if the pool is short."""
        if any(self.geometry.windows):
            self._free_pages_behind_windows(sequence)
        length = sequence.num_computed_tokens + num_new_tokens
        new_numbers = range(self.geometry.pages_for(sequence.num_computed_tokens), self.geometry.pages_for(length))
        if len(new_numbers) * len(sequence.page_tables) > self.pool.num_free:
            return False
        for number in new_numbers:
            for table in sequence.page_tables:
                table[number] = self.pool.allocate()
        sequence.num_computed_tokens = length
        # A layer writes every key of a step before it reads any, so even a sequence in this step may share them.
        self._cache_full_pages(sequence)
        return True

    def truncate(self, sequence: PagedSequence, length: int) -> None:
        """Forget what was computed past the first `length` tokens."""
        sequence.num_computed_tokens = min(sequence.num_computed_tokens, length)
        for table in sequence.page_tables:
            number = self.geometry.pages_for(sequence.num_computed_tokens)
            while number in table:
                self.pool.release(table.pop(number))
                number += 1

    def free(self, sequence: PagedSequence) -> None:
        if self.states:
            self.states.free(sequence)
        self._free_pages(sequence)

    def reset(self) -> None:
        """Forget every cached prefix. No sequence may hold pages."""
        self.pool = PagePool(self.pool.num_pages)
        self.states = self._new_state_manager()

    def _new_state_manager(self) -> StateManager | None:
        num_slots = self.geometry.num_state_slots
        return StateManager(num_slots, self.geometry.page_size) if num_slots else None

    def _start_with_state(
        self, states: StateManager, sequence: PagedSequence, length: int, max_cached_tokens: int
    ) -> list[PageCopy] | None:
        """Cached pages serve only as far as a snapshot of the state."""
        if not states.has_room:
            return None
        page_size = self.geometry.page_size
        last_page_end = max_cached_tokens - max_cached_tokens % page_size
        resumes_within_page = sequence.shares_partial_page and states.has_snapshot(sequence, max_cached_tokens)
        if not resumes_within_page:
            max_cached_tokens = last_page_end

        def can_resume(page_end: int) -> bool:
            return (resumes_within_page and page_end == last_page_end) or states.has_snapshot(sequence, page_end)

        prefix = self._find_cached_prefix(sequence, max_cached_tokens, can_resume)
        copies = self._start_pages(sequence, length, max_cached_tokens, prefix)
        if copies is None:
            return None
        if not states.has_snapshot(sequence, sequence.num_computed_tokens):  # the partial page could not be copied
            self._free_pages(sequence)
            return self._start_with_state(states, sequence, length, last_page_end)
        states.start(sequence, branch_length=prefix.num_matching_pages * page_size)
        return copies

    def _start_pages(
        self, sequence: PagedSequence, length: int, max_cached_tokens: int, prefix: CachedPrefix
    ) -> list[PageCopy] | None:
        shared = [page for table in prefix.page_tables for page in table.values()]
        num_held_by_others = sum(map(self.pool.is_held, shared))
        if self.geometry.peak_pages(length) - num_held_by_others > self.pool.num_free:
            return None
        for page in shared:
            self.pool.share(page)
        sequence.page_tables = prefix.page_tables
        sequence.num_cached_pages = prefix.num_pages
        sequence.num_computed_tokens = prefix.num_pages * self.geometry.page_size
        if sequence.shares_partial_page:
            return self._copy_partial_page(sequence, max_cached_tokens)
        return []

    def _free_pages(self, sequence: PagedSequence) -> None:
        self._cache_full_pages(sequence)
        if sequence.shares_partial_page:
            self._cache_partial_page(sequence)
        # The end of a text is the least likely part to be met again, so it is the first to be evicted.
        numbered_pages = [entry for table in sequence.page_tables for entry in table.items()]
        for _, page in sorted(numbered_pages, reverse=True):
            self.pool.release(page)
        sequence.page_tables = []
        sequence.num_computed_tokens = 0

    def _find_cached_prefix(
        self, sequence: PagedSequence, max_tokens: int, can_resume: Callable[[int], bool] | None = None
    ) -> CachedPrefix:
        """The longest prefix for which the pool has every page that the next token attends to."""
        geometry = self.geometry
        found: list[PageTable] = [{} for _ in geometry.windows]
        last_missing: dict[int, int] = {}  # a page's number, by group
        num_pages = num_matching_pages = 0
        for number in range(max_tokens // geometry.page_size):
            for group, table in enumerate(found):
                page = self.pool.find(sequence.page_key(group, number, geometry.page_size))
                if page is None:
                    last_missing[group] = number
                else:
                    table[number] = page
            if any(geometry.windows[group] is None for group in last_missing):
                break  # full attention never leaves a gap behind
            if all(missing not in self._visible_pages(group, number + 1) for group, missing in last_missing.items()):
                num_matching_pages = number + 1
                if can_resume is None or can_resume(num_matching_pages * geometry.page_size):
                    num_pages = num_matching_pages
        tables = [
            {number: table[number] for number in self._visible_pages(group, num_pages)}
            for group, table in enumerate(found)
        ]
        return CachedPrefix(num_pages, tables, num_matching_pages)

    def _visible_pages(self, group: int, num_pages: int) -> range:
        """The numbers of the pages that the token after `num_pages` full ones attends to."""
        position = num_pages * self.geometry.page_size
        return range(self.geometry.first_visible_page(self.geometry.windows[group], position), num_pages)

    def _copy_partial_page(self, sequence: PagedSequence, length: int) -> list[PageCopy]:
        """Copy on write: the sequence adds to a copy of a page that another one left partly full."""
        page_size, num_groups = self.geometry.page_size, len(sequence.page_tables)
        number, num_filled = divmod(length, page_size)
        if not num_filled or number != sequence.num_cached_pages:
            return []
        keys = [sequence.partial_page_key(group, length, page_size) for group in range(num_groups)]
        sources = [page for page in map(self.pool.find, keys) if page is not None]
        if len(sources) < num_groups or self.pool.num_free < 2 * num_groups:
            return []
        for source in sources:  # held for a moment, so that none is evicted to become another's copy
            self.pool.share(source)
        copies = [PageCopy(source, self.pool.allocate()) for source in sources]
        for copy, table in zip(copies, sequence.page_tables, strict=True):
            table[number] = copy.target
            self.pool.release(copy.source)
        sequence.num_computed_tokens = length
        return copies

    def _free_pages_behind_windows(self, sequence: PagedSequence) -> None:
        self._cache_full_pages(sequence)
        position = _num_settled_tokens(sequence)
        for window, table in zip(self.geometry.windows, sequence.page_tables, strict=True):
            number = self.geometry.first_visible_page(window, position) - 1
            while number in table:
                self.pool.release(table.pop(number))
                number -= 1

    def _cache_full_pages(self, sequence: PagedSequence) -> None:
        page_size = self.geometry.page_size
        num_full_pages = _num_settled_tokens(sequence) // page_size
        for number in range(sequence.num_cached_pages, num_full_pages):
            for group, table in enumerate(sequence.page_tables):
                self.pool.cache(table[number], sequence.page_key(group, number, page_size))
        sequence.num_cached_pages = num_full_pages

    def _cache_partial_page(self, sequence: PagedSequence) -> None:
        length, page_size = sequence.num_computed_tokens, self.geometry.page_size
        if length % page_size:
            for group, table in enumerate(sequence.page_tables):
                self.pool.cache(table[length // page_size], sequence.partial_page_key(group, length, page_size))


def _num_settled_tokens(sequence: PagedSequence) -> int:
    """Computed tokens that the host knows. The others are drafts that may be taken back, or still on the device."""
    return min(sequence.num_computed_tokens, len(sequence.token_ids))
