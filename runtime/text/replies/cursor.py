"""Parsing a text that is still being written.

A parser is a generator. It yields when it needs text that has not arrived, and is resumed when some has. So it reads
like a parser of a whole text, and its result cannot depend on where the text was cut.
"""

import functools
import re
from collections.abc import Generator
from typing import TypeVar

from pallasite.runtime.text.replies.markers import MARKS, is_mark

T = TypeVar("T")
Parser = Generator[None, None, T]

SPACE = re.compile(r"\s*")
# A model in a loop can open a call thousands of times, and each attempt would read to the end while all streams wait.
LONG_REWIND, MAX_LONG_REWINDS = 1000, 8


class MismatchError(Exception):
    """The text is not what the parser reads."""


@functools.cache
def words_of(pattern: str) -> tuple[str, ...]:
    """The pieces between which a model may put any whitespace."""
    return tuple(re.findall(rf"[{MARKS}]|[^\s{MARKS}]+", pattern))


class Cursor:
    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.has_ended = False
        self.was_cut_off = False
        self._num_long_rewinds = 0

    def check_patience(self) -> None:
        if self._num_long_rewinds >= MAX_LONG_REWINDS:
            raise MismatchError

    def forget_read_text(self) -> None:
        self.text = self.text[self.position :]
        self.position = 0

    def peek(self) -> Parser[str]:
        """The next character, or nothing at the end."""
        while self.position == len(self.text) and not self.has_ended:
            yield
        return self.text[self.position : self.position + 1]

    def take_available(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self.text, self.position)
        taken = found[0] if found else ""
        self.position += len(taken)
        return taken

    def take_run(self, characters: re.Pattern[str]) -> Parser[str]:
        """All that follows of a pattern of the form `[...]*`."""
        start = self.position
        self.take_available(characters)
        while self.position == len(self.text) and not self.has_ended:
            yield
            self.take_available(characters)
        return self.text[start : self.position]

    def skip_to(self, word: str) -> Parser[None]:
        while (found := self.text.find(word, self.position)) < 0:
            if self.has_ended:
                self.position = len(self.text)
                raise MismatchError
            self.position = max(self.position, len(self.text) - len(word) + 1)
            yield
        self.position = found

    def expect_exactly(self, text: str) -> Parser[bool]:
        for character in text:
            if (yield from self.peek()) != character:
                raise MismatchError
            self.position += 1
        return True

    def expect(self, pattern: str, closes: bool = False) -> Parser[bool]:
        """Read a pattern's words. If it `closes` a call, the model may end its turn in place of the last tag."""
        words = words_of(pattern)
        for count, word in enumerate(words, 1):
            yield from self.take_run(SPACE)
            is_last_tag = closes and count == len(words) and (is_mark(word) or word.startswith("<"))
            if is_last_tag and self.position == len(self.text) and not self.was_cut_off:
                break
            yield from self.expect_exactly(word)
        return True

    def attempt(self, parser: Parser[T]) -> Parser[T | None]:
        """Its result; or None, with nothing read."""
        start = self.position
        try:
            return (yield from parser)
        except MismatchError:
            self._num_long_rewinds += self.position - start > LONG_REWIND
            self.position = start
            return None

    def accept(self, pattern: str) -> Parser[bool | None]:
        return self.attempt(self.expect(pattern))

    def foresee(self, parser: Parser[object]) -> Parser[bool]:
        """Whether it would succeed. Nothing is read."""
        start = self.position
        result = yield from self.attempt(parser)
        self.position = start
        return result is not None
