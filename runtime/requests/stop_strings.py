"""Watching a sample's text for stop strings as it grows."""

import bisect
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class StopMatch:
    stop: str
    start: int  # where to cut the text


class StopStrings:
    """Give it each new piece of a sample's text. Its work for each character does not grow with the text.

    A special token that is left out of the text still counts towards a stop string that spells it whole. To all other
    stop strings it is invisible, so "end" does not match inside a skipped "<|im_end|>".
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = tuple(sorted(stops))
        self._length = 0
        self._as_shown = _PartialMatch(self._stops)
        self._with_special_tokens = _PartialMatch(self._stops)

    @property
    def safe_length(self) -> int:
        """How much of the text can no longer turn out to be part of a stop string."""
        starts = (self._as_shown.start, self._with_special_tokens.start)
        return min((start for start in starts if start is not None), default=self._length)

    def add_text(self, text: str) -> StopMatch | None:
        """The first stop string that the text completes. Of two that end together, the longer."""
        first = None
        for character in text:
            shown = self._as_shown.extend(character, self._length)
            spelled = self._with_special_tokens.extend(character, self._length)
            self._length += 1
            if first is None and (shown or spelled):
                first = min(filter(None, (spelled, shown)), key=lambda match: match.start)
        return first

    def add_skipped_token(self, spelling: str) -> StopMatch | None:
        """The stop string that is completed by a special token which the text leaves out."""
        return self._with_special_tokens.extend(spelling, self._length)


class _PartialMatch:
    """The longest ending of the text that a stop string begins with. Each character enters it once and leaves once."""

    def __init__(self, sorted_stops: tuple[str, ...]) -> None:
        self._stops = sorted_stops
        self._ending = ""
        # Each character's offset in the text, or None inside a skipped token, where no match may begin.
        self._offsets: deque[int | None] = deque()

    @property
    def start(self) -> int | None:
        return self._offsets[0] if self._offsets else None

    def extend(self, piece: str, offset: int) -> StopMatch | None:
        """Add one character, or a skipped token's whole spelling. Returns the longest stop string that ends with it."""
        self._ending += piece
        self._offsets.extend([offset] + [None] * (len(piece) - 1))
        match = self._completed_stop()
        while self._ending and (self._offsets[0] is None or not self._begins_a_stop()):
            self._ending = self._ending[1:]
            self._offsets.popleft()
        return match

    def _completed_stop(self) -> StopMatch | None:
        if not self._ending.endswith(self._stops):
            return None
        for stop in sorted(filter(self._ending.endswith, self._stops), key=len, reverse=True):
            if (start := self._offsets[-len(stop)]) is not None:
                return StopMatch(stop, start)
        return None

    def _begins_a_stop(self) -> bool:
        """The strings that continue a given one come right after it in sorted order."""
        following = bisect.bisect_right(self._stops, self._ending)
        return following < len(self._stops) and self._stops[following].startswith(self._ending)
