"""The lines of a file, whatever its encoding and line ends and whether gzip packed it, one at a time."""

import codecs
import gzip
import io
import os
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, AnyStr

from pallasite.batch.entries import MAX_LINE
from pallasite.batch.errors import BatchError
from pallasite.text_file import encoding_of

NumberedLine = tuple[int, str]
START_BYTES = 8
GZIP_MARK = b"\x1f\x8b"
NOT_TEXT = {
    GZIP_MARK: "is compressed twice; unpack it",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd; unpack it, or use gzip",
    b"\xfd7zXZ": "is compressed with xz; unpack it, or use gzip",
    b"BZh91AY": "is compressed with bzip2; unpack it, or use gzip",
    b"PK\x03\x04": "is a workbook or a zip archive; save it as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "is a workbook; save it as CSV UTF-8",
    b"PAR1\x15": "is Parquet inside gzip; unpack it",
}
_UNDECODED = re.compile("[\udc80-\udcff]")  # what surrogateescape makes of a byte


class InputFile:
    """It stays the same file even if its name is reused, and notices if it is edited."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if path.exists() and not path.is_file():
                raise BatchError(f"{path} is not a regular file; a job reads its input twice, so save it in one")
            self.binary = path.open("rb")
            self.start = self.binary.read(START_BYTES)
        except OSError as error:
            raise BatchError(f"{path} cannot be read ({error.strerror}); name a file of prompts") from None
        self._version = self._current_version()

    def check_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise BatchError(f"{self.path} changed while the job was reading it; restore it and run the job again")

    def close(self) -> None:
        self.binary.close()

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self.binary.fileno())
        return status.st_size, status.st_mtime_ns


class Lines:
    """Can be read again and again, by one reader at a time."""

    def __init__(self, file: InputFile) -> None:
        self._input, self.path = file, file.path
        file.binary.seek(0)
        binary: Any = gzip.GzipFile(fileobj=file.binary, mode="rb") if file.start.startswith(GZIP_MARK) else file.binary
        start = self._checked(binary.read, START_BYTES)
        encoding = encoding_of(start)
        problem = next((advice for mark, advice in NOT_TEXT.items() if start.startswith(mark)), None)
        if not problem and encoding == "utf-8-sig" and b"\0" in start:
            problem = "has NUL bytes, as UTF-16 with no byte-order mark does; save it as UTF-8"
        if problem:
            raise BatchError(f"{self.path} {problem}")
        self.has_byte_order_mark = encoding != "utf-8-sig" or start.startswith(codecs.BOM_UTF8)
        self._file = io.TextIOWrapper(binary, encoding, "surrogateescape" if encoding == "utf-8-sig" else "strict")

    def __iter__(self) -> Iterator[NumberedLine]:
        """Each ends in at most one "\\n". A line past the limit is cut just after it, so that readers can tell."""
        self.rewind()
        number = 0
        while text := self._read_line():
            number, rest = number + 1, text
            while rest and not rest.endswith("\n"):
                rest = self._read_line()
            yield number, text if len(text) > MAX_LINE else text.lstrip("\ufeff")  # joined files have a mark each

    def strictly(self) -> Iterator[NumberedLine]:
        """For text and tables, where one undecodable byte means that the whole file has another encoding."""
        for number, text in self:
            if is_undecoded(text) or "\0" in text:
                found = "a NUL character" if "\0" in text else "bytes of another encoding"
                raise BatchError(f"{self.path} is not UTF-8 text: line {number:,} has {found}; save it as UTF-8")
            yield number, text

    def rewind(self) -> None:
        self._file.seek(0)

    def read(self, characters: int) -> str:
        """The next piece of the text, wherever its lines end."""
        return self._checked(self._file.read, characters)

    def _read_line(self) -> str:
        return self._checked(self._file.readline, MAX_LINE + 1)

    def _checked(self, read: Callable[[int], AnyStr], size: int) -> AnyStr:
        try:
            return read(size)
        except UnicodeError:
            raise BatchError(f"{self.path} begins as {self._file.encoding}, but is damaged; save it again") from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise BatchError(f"{self.path} is a damaged gzip file ({error}); copy or pack it again") from None
        except OSError as error:
            raise BatchError(f"{self.path} cannot be read ({error.strerror}); check its disk") from None
        finally:
            self._input.check_unchanged()


def is_blank(text: str) -> bool:
    return len(text) <= MAX_LINE and text.strip() in ("", "\x1a")  # old Windows tools end a file with Ctrl-Z


def is_undecoded(text: str) -> bool:
    return not text.isascii() and bool(_UNDECODED.search(text))
