"""Drafts from the text so far: it may go on as it did the last time that its latest tokens appeared."""

from array import array
from collections.abc import Mapping, Set

from pallasite.runtime.scheduling.sequence import Sequence

MATCH_LENGTHS = (6, 4, 3, 2)
TOKEN_BYTES = array("i").itemsize


class NgramDrafter:
    cost = 0.0

    def __init__(self) -> None:
        self._texts: dict[Sequence, bytearray] = {}  # token ids as bytes, which Python searches quickly

    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        return {sequence: self._continuation(sequence, length) for sequence, length in lengths.items()}

    def forget(self, sequences: Set[Sequence]) -> None:
        for sequence in sequences:
            self._texts.pop(sequence, None)

    def warm_up(self) -> None:
        """There is nothing to compile."""

    def _continuation(self, sequence: Sequence, length: int) -> list[int]:
        text = self._texts.setdefault(sequence, bytearray())
        text += array("i", sequence.token_ids[len(text) // TOKEN_BYTES :]).tobytes()
        for match_length in MATCH_LENGTHS:
            start = _latest_earlier_match(text, match_length)
            if start is None:
                continue
            if match_length < MATCH_LENGTHS[0]:  # a short match earns only a short draft
                length = min(length, match_length - 1)
            following = sequence.token_ids[start + match_length : start + match_length + length]
            return (following * length)[:length]  # a loop that is shorter than the draft repeats
        return []


def _latest_earlier_match(text: bytearray, num_tokens: int) -> int | None:
    """The position at which the text's last tokens last appeared before."""
    ending = text[-num_tokens * TOKEN_BYTES :]
    end = len(text) - TOKEN_BYTES
    while (offset := text.rfind(ending, 0, end)) >= 0:
        if offset % TOKEN_BYTES == 0:
            return offset // TOKEN_BYTES
        end = offset + len(ending) - 1  # that match began inside a token
    return None
