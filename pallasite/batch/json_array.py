"""Reading one JSON array an item at a time, so that its length takes no memory."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pallasite.batch.entries import MAX_LINE
from pallasite.batch.errors import BatchError
from pallasite.batch.lines import Lines, is_undecoded

PIECE = 2**16  # characters
_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"[\s\x1a]*")


def opens_array(first_lines: list[str]) -> bool:
    """Whether a file that begins with these lines is one array, and not JSONL with a bad first line."""
    if len(first_lines) == 1:
        return first_lines[0].startswith("[")
    try:
        _DECODER.decode(first_lines[0])
    except (ValueError, RecursionError):
        return bool(re.match(r'\[\s*([{"]|$)', first_lines[0]))
    return False


def array_items(lines: Lines) -> Iterator[Any]:
    reader = _Reader(lines)
    reader.take("[")
    while not reader.take("]"):
        yield reader.value()
        if not reader.take(",") and reader.peek() != "]":
            raise reader.error("Expecting ',' or ']'")
    if reader.peek():
        raise reader.error("Text after the array")


class _Reader:
    """A position in a file, and the text that has been read ahead of it."""

    def __init__(self, lines: Lines) -> None:
        self._lines, self._text, self._position = lines, "", 0
        self._first_line = 1  # of `_text`
        lines.rewind()

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            self._position = _SPACE.match(self._text, self._position).end()  # type: ignore[union-attr]
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                ahead = error.pos - self._position
                if len(self._text) - self._position <= MAX_LINE and self._read_more():
                    continue
                self._position += ahead
                raise self.error(error.msg.removesuffix(" at").removesuffix(" starting")) from None
            except (ValueError, RecursionError) as error:
                raise self.error(str(error)) from None
            if end < len(self._text) or not self._read_more():  # a number may go on in the next piece
                self._position = end
                return value

    def error(self, cause: str) -> BatchError:
        line = self._first_line + self._text.count("\n", 0, self._position)
        return BatchError(
            f"{self._lines.path} is not a JSON array of rows with up to {MAX_LINE:,} characters each ({cause} on line "
            f"{line:,}); mend it there"
        )

    def _read_more(self) -> bool:
        """Doubles what is read ahead, so that a long item is parsed only a few times."""
        piece = self._lines.read(max(PIECE, len(self._text) - self._position))
        if is_undecoded(piece):
            raise BatchError(f"{self._lines.path} is not UTF-8 text; save it as UTF-8")
        if piece:
            self._first_line += self._text.count("\n", 0, self._position)
            self._text, self._position = self._text[self._position :] + piece, 0
        return bool(piece)
