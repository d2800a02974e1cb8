"""The output file. It is its own journal: a line is answered if, and only if, its whole record is there."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pallasite.batch.entries import LineSet
from pallasite.batch.errors import BatchError
from pallasite.batch.identity import START_OVER, Identity
from pallasite.batch.records import Record, could_begin_record, line_of

SYNC_SECONDS = 5  # a power cut loses this much work at most; a killed process loses none that was written


class Output:
    """Locked while it is open. The system drops the lock when the process ends, however it ends."""

    def __init__(self, path: Path) -> None:
        self.path, self._absolute_path = path, path.absolute()
        self.done, self.records, self.errors = LineSet(), 0, 0
        self.first_record: dict[str, Any] | None = None
        if path.exists() and not path.is_file():
            raise BatchError(f"{path} is not a regular file; a job resumes from its output, so name one")
        try:
            self._file = path.open("a+b", buffering=0)
        except OSError as error:
            raise BatchError(f"{path} cannot be written ({error.strerror}); name a file in a folder of yours") from None
        try:
            _lock(self._file.fileno())
        except OSError as error:
            self._file.close()
            if isinstance(error, BlockingIOError | PermissionError):
                raise BatchError(f"another job is writing {path}; wait for it, or name another output") from None
            raise BatchError(f"{path} cannot be locked ({error.strerror}); put it on another file system") from None
        self._size, self._synced = self._file.seek(0, os.SEEK_END), time.monotonic()

    @property
    def empty(self) -> bool:
        return not self._size

    def begin(self, identity: Identity) -> None:
        try:
            identity.write_beside(self.path)
        except OSError as error:
            raise self._stopped(error) from None

    def recover(self, last_line: int) -> None:
        """Find which lines are answered, and drop a record that was cut off."""
        whole = 0
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            for number, data in enumerate(file, 1):
                if not data.endswith(b"\n") and could_begin_record(data.partition(b"\0")[0]):  # a power cut leaves NULs
                    break
                self._recall(data, number, last_line)
                whole += len(data)
        if whole < self._size:
            self._size = self._file.truncate(whole)

    def append(self, records: Iterable[Record]) -> list[Record]:
        """Returns those that were new: Ray may deliver a record twice."""
        new = []
        for record in records:
            if record.line not in self.done:
                self._count(record.line, record.failed)
                new.append(record)
        if new:
            self.check_untouched()
        data, written = memoryview(b"".join(record.data for record in new)), 0
        try:
            while written < len(data):
                written += self._file.write(data[written:])
            self._size += written
            if time.monotonic() > self._synced + SYNC_SECONDS:
                self.sync()
        except OSError as error:
            with contextlib.suppress(OSError):  # else the next run drops the torn record
                self._file.truncate(self._size)
            raise self._stopped(error) from None
        return new

    def check_untouched(self) -> None:
        """The lock binds only other jobs. `sed -i` or an editor puts a new file at the path, or rewrites this one."""
        try:
            ours = os.fstat(self._file.fileno())
            if os.path.samestat(ours, self._absolute_path.stat()) and ours.st_size == self._size:
                return
            change = "was replaced or rewritten"
        except (FileNotFoundError, NotADirectoryError):
            change = "was moved or removed"
        except OSError as error:
            change = f"went out of reach ({error.strerror})"
        raise BatchError(
            f"{self.path} {change} while the job was writing it; run the job again to answer what it lacks"
        )

    def sync(self) -> None:
        try:
            os.fsync(self._file.fileno())
        except OSError as error:  # network file systems report a full disk only now
            raise self._stopped(error) from None
        self._synced = time.monotonic()

    def close(self) -> None:
        self._file.close()

    def _recall(self, data: bytes, number: int, last_line: int) -> None:
        try:
            record = json.loads(data)
            line, failed = line_of(record), record["error"] is not None
        except (ValueError, KeyError, TypeError, RecursionError):
            line = 0
        if not 1 <= line <= last_line or not data.endswith(b"\n"):
            raise BatchError(f"line {number:,} of {self.path} is no record of this job; delete that line, {START_OVER}")
        if line in self.done:
            raise BatchError(f"line {number:,} of {self.path} answers the input's line {line:,} again; delete it")
        self.first_record = self.first_record or record
        self._count(line, failed)

    def _count(self, line: int, failed: bool) -> None:
        self.done.add(line)
        self.records, self.errors = self.records + 1, self.errors + failed

    def _stopped(self, error: OSError) -> BatchError:
        return BatchError(
            f"{self.path} cannot be written ({error.strerror}). Its records are kept; make room on its disk, and run "
            "the job again to resume"
        )


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        os.lseek(descriptor, 2**62, os.SEEK_SET)  # a locked byte cannot be read, so lock one that no record reaches
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
