"""A sequence as the cache sees it: its tokens, its pages, and the keys under which those are cached."""

import hashlib
from array import array
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

PageTable = dict[int, int]  # from a page's number within its sequence to the page of the pool


class Snapshot(NamedTuple):
    length: int
    key: Hashable


@dataclass
class HeldStates:
    """The slots of a running sequence's recurrent state."""

    own_slot: int  # which nobody else ever reads, so that there is always one to write
    slot_by_length: dict[int, int]  # its states after so many tokens, once the planned steps have run
    prefill_length: int  # its tokens when it started to run
    branch_length: int  # where its text parts from all that were cached
    reply_snapshots: list[Snapshot] = field(default_factory=list)  # the latest few past `prefill_length`


@dataclass(eq=False, kw_only=True)
class PagedSequence:
    token_ids: list[int]  # the prompt, and the sampled tokens that have reached the host
    num_computed_tokens: int = 0  # whose keys and values are in the pool, once the planned steps have run
    page_tables: list[PageTable] = field(default_factory=list)  # one for each group of layers

    cache_salt: bytes = b""  # only sequences with the same salt share pages
    position_salts: Mapping[int, bytes] = field(default_factory=dict)  # the same, but only from that position on
    page_hashes: list[bytes] = field(default_factory=list)  # of all tokens up to each page's end
    num_cached_pages: int = 0  # of its first pages, which the prefix cache knows
    # Beams go on from one another's last token, so for them even a page that is not full is worth caching.
    shares_partial_page: bool = False

    states: HeldStates | None = None  # while it runs, if the model has a recurrent state
    may_rewind: bool = False  # any token that it samples may be taken back, as a draft model's may

    def page_key(self, group: int, number: int, page_size: int) -> Hashable:
        """The prefix cache's key for a full page."""
        hashes = self.page_hashes
        while len(hashes) <= number:
            start = len(hashes) * page_size
            tokens = array("i", self.token_ids[start : start + page_size])
            before = hashes[-1] if hashes else self.cache_salt
            salts = self._salts_between(start, start + page_size)
            # The hash is cryptographic, because a collision would serve one user another's text.
            hashes.append(hashlib.sha256(before + tokens.tobytes() + salts).digest())
        return group, hashes[number]

    def partial_page_key(self, group: int, length: int, page_size: int) -> Hashable:
        """The prefix cache's key for the page in which the first `length` tokens end."""
        number = length // page_size
        before = self.page_key(group, number - 1, page_size) if number else (group, self.cache_salt)
        start = number * page_size
        return before, self._salts_between(start, length), *self.token_ids[start:length]

    def _salts_between(self, start: int, stop: int) -> bytes:
        if not self.position_salts:
            return b""
        return b"".join(self.position_salts.get(position, b"") for position in range(start, stop))
