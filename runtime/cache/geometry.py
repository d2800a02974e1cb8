"""How many pages a sequence needs."""

import bisect
from dataclasses import dataclass


@dataclass(frozen=True)
class CacheGeometry:
    """Layers with the same window form a group. Each group has its own page table, and all share one pool."""

    page_size: int
    windows: tuple[int | None, ...]  # of each group; None for full attention
    max_step_tokens: int
    num_state_slots: int = 0  # beside the pages, for a model with a recurrent state

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def first_visible_page(self, window: int | None, position: int) -> int:
        """The number of the first page that the token at `position` attends to."""
        if window is None:
            return 0
        return max(position - window + 1, 0) // self.page_size

    def peak_pages(self, length: int) -> int:
        """The most pages that a sequence holds at once while it grows to `length` tokens."""
        return sum(self._peak_pages_of_group(window, length) for window in self.windows)

    def longest_sequence(self, num_pages: int, limit: int) -> int:
        """The longest sequence, up to `limit`, that a pool of this many pages can serve."""
        return bisect.bisect_right(range(1, limit + 1), num_pages, key=self.peak_pages)

    def _peak_pages_of_group(self, window: int | None, length: int) -> int:
        if window is None:
            return self.pages_for(length)
        # A step sees its own tokens and the window before them, which may begin at the very end of a page.
        visible_tokens = window - 1 + self.max_step_tokens
        return min(self.pages_for(length), 1 + self.pages_for(visible_tokens - 1))
