"""The prefix cache's other half: the logprobs of scored prompts, so that a shared beginning is scored only once.

A page's logits score its own tokens after the first, and the token that follows it. So its scores are known by the
page's key and by that next token.
"""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from pallasite.runtime.cache.paged_sequence import PagedSequence
from pallasite.runtime.sampling.results import SampledToken

MAX_CACHED_LOGPROBS = 2**18  # about 40 MB of the host's memory


@dataclass(eq=False)
class PageScores:
    """It may be shared as soon as all its scores are planned, because steps are collected in order."""

    num_top: int  # of the likeliest tokens, at each position
    num_planned: int = 0
    tokens: list[SampledToken] = field(default_factory=list)  # those that have reached the host


class PromisedScores(NamedTuple):
    """Some of a chunk's logits rows, and the page that waits for their results."""

    page: PageScores
    rows: slice

    def deliver(self, sampled: list[SampledToken]) -> None:
        self.page.tokens += [token._replace(top=token.top[: self.page.num_top]) for token in sampled[self.rows]]


class ScoreCache:
    def __init__(self, page_size: int, max_logprobs: int = MAX_CACHED_LOGPROBS) -> None:
        self._page_size = page_size
        self._room = max_logprobs
        self._pages: OrderedDict[Hashable, PageScores] = OrderedDict()  # the least recently used first

    def find(self, sequence: PagedSequence, num_prompt_tokens: int, num_top: int) -> list[PageScores]:
        """The scores of the prompt's first pages, as far as they are known."""
        found = []
        for number in range(self._num_pages_in(num_prompt_tokens)):
            key = self._key(sequence, number)
            page = self._pages.get(key)
            if page is None or not self._serves(page, num_top):
                break
            self._pages.move_to_end(key)
            found.append(page)
        return found

    def promise(
        self, sequence: PagedSequence, num_prompt_tokens: int, num_top: int, positions: range
    ) -> list[PromisedScores]:
        """A step will compute the logits of these positions. Their results must be delivered, whoever is aborted."""
        promised = []
        size = self._page_size
        for number in range(positions.start // size, self._num_pages_in(num_prompt_tokens)):
            start, stop = max(positions.start, number * size), min(positions.stop, (number + 1) * size)
            if start >= stop:
                break
            key = self._key(sequence, number)
            page = self._pages.get(key)
            if start % size == 0 and not (page and self._serves(page, num_top)):
                page = self._add(key, num_top)
            if page and page.num_planned == start % size and page.num_top <= num_top:
                page.num_planned += stop - start
                promised.append(PromisedScores(page, slice(start - positions.start, stop - positions.start)))
        return promised

    def _serves(self, page: PageScores, num_top: int) -> bool:
        return page.num_planned == self._page_size and page.num_top >= num_top

    def _add(self, key: Hashable, num_top: int) -> PageScores:
        if key in self._pages:
            self._remove(key)
        page = self._pages[key] = PageScores(num_top)
        self._room -= self._num_logprobs(page)
        while self._room < 0:
            self._remove(next(iter(self._pages)))
        return page

    def _remove(self, key: Hashable) -> None:
        self._room += self._num_logprobs(self._pages.pop(key))

    def _num_logprobs(self, page: PageScores) -> int:
        return self._page_size * (1 + page.num_top)

    def _num_pages_in(self, num_prompt_tokens: int) -> int:
        """Those that another token of the prompt follows."""
        return (num_prompt_tokens - 1) // self._page_size

    def _key(self, sequence: PagedSequence, number: int) -> Hashable:
        return sequence.page_key(0, number, self._page_size), sequence.token_ids[(number + 1) * self._page_size]
