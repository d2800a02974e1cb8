"""Telling a marker token, such as `<tool_call>`, from the same spelling in ordinary tokens.

In marked text, each marker token is one lone surrogate, a character that no decoded text can hold. A marker that the
vocabulary has no token for stays as it is spelled, and is then found in the text.
"""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

FIRST_MARK = 0xD800
MARKS = "\ud800-\udfff"  # for use in a character class
_MARK = re.compile(f"([{MARKS}])")


def is_mark(text: str) -> bool:
    return _MARK.fullmatch(text) is not None


def split_at_marks(marked: str) -> list[str]:
    """Each mark, and each run of text."""
    return [piece for piece in _MARK.split(marked) if piece]


class Markers:
    def __init__(self, token_ids: Mapping[str, int]) -> None:
        """`token_ids` has the id of each marker's spelling."""
        self._marks = {spelling: chr(FIRST_MARK + index) for index, spelling in enumerate(token_ids)}
        self._spellings = {token_id: spelling for spelling, token_id in token_ids.items()}
        self._token_ids = {mark: token_ids[spelling] for spelling, mark in self._marks.items()}
        self._unmarking = {ord(mark): spelling for spelling, mark in self._marks.items()}

    @staticmethod
    def used_by(descriptions: Any, candidates: Mapping[str, int]) -> "Markers":
        """Those of a vocabulary's tokens that occur in some formats."""
        patterns = "\0".join(_strings_in(descriptions))
        return Markers({spelling: token_id for spelling, token_id in candidates.items() if spelling in patterns})

    def mark(self, description: T) -> T:
        """A copy of a text or of a format, with marks in place of the spellings."""
        value: Any = description
        if isinstance(value, str):
            for spelling in sorted(self._marks, key=len, reverse=True):
                value = value.replace(spelling, self._marks[spelling])
        elif isinstance(value, tuple):
            value = tuple(map(self.mark, value))
        elif dataclasses.is_dataclass(value):
            value = type(description)(**{name: self.mark(field) for name, field in vars(value).items()})
        return value

    def unmark(self, marked: str) -> str:
        return marked if marked.isascii() else marked.translate(self._unmarking)

    def token_text(self, token_id: int, decoded: str) -> str:
        """The marked text of a token, given what detokenizing made of it, which may have skipped it."""
        if (spelling := self._spellings.get(token_id)) is None:
            return decoded
        return decoded.removesuffix(spelling) + self._marks[spelling]

    def token_id(self, mark: str) -> int:
        return self._token_ids[mark]

    def encode(self, marked: str, encode_text: Callable[[str], list[int]]) -> list[int]:
        pieces = ([self.token_id(piece)] if is_mark(piece) else encode_text(piece) for piece in split_at_marks(marked))
        return [token_id for piece in pieces for token_id in piece]


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple) or dataclasses.is_dataclass(value):
        for item in value if isinstance(value, tuple) else vars(value).values():
            yield from _strings_in(item)
