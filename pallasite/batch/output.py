"""The file of records. It is its own journal: a line is answered if, and only if, its whole record is there."""

import contextlib
import io
import json
import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pallasite.batch.entries import LineSet
from pallasite.batch.errors import BatchError
from pallasite.batch.records import Record, could_begin_record, is_cut_off, line_of
from pallasite.batch.scratch import replacing

SYNC_SECONDS = 5  # a power cut loses this much work at most; a killed process loses none that was written


class Output:
    """Locked while it is open. The system drops the lock when the process ends, however it ends."""

    def __init__(self, path: Path, start_over: str) -> None:
        """`start_over` is the advice for a file that cannot be resumed."""
        self.path, self._absolute_path, self._start_over = path, path.absolute(), start_over
        self._file = _open_locked(path)
        self._size, self._synced = self._file.seek(0, os.SEEK_END), time.monotonic()
        self.first_record: dict[str, Any] | None = None
        self._reset_counts()

    @property
    def empty(self) -> bool:
        return not self._size

    def recover(self, last_line: int) -> None:
        """Find which lines are answered, and drop a record that was cut off."""
        whole = 0
        for number, data in enumerate(self._stored_lines(), 1):
            if not data.endswith(b"\n") and could_begin_record(data.partition(b"\0")[0]):  # a power cut leaves NULs
                break
            self._recall(data, number, last_line)
            whole += len(data)
        if whole < self._size:
            self._size = self._file.truncate(whole)

    def stored_records(self) -> Iterator[dict[str, Any]]:
        return map(json.loads, self._stored_lines())

    def forget_errors(self, last_line: int) -> None:
        """Remove the error records of the lines up to this one, so that they are answered again."""
        if not self.errors:
            return
        self._reset_counts()
        try:
            with contextlib.ExitStack() as on_failure:
                with replacing(self.path) as partial:
                    new_file = on_failure.enter_context(_open_locked(partial))  # before another job can find it
                    with partial.open("ab") as kept:
                        for data in self._stored_lines():
                            record = json.loads(data)
                            if record["error"] is None or line_of(record) > last_line:
                                kept.write(data)
                                self._count(line_of(record), record["error"] is not None, is_cut_off(record))
                    self.check_untouched()
                on_failure.pop_all()
        except OSError as error:
            raise self._stopped(error) from None
        self._file.close()
        self._file, self._size = new_file, new_file.seek(0, os.SEEK_END)

    def append(self, records: Iterable[Record]) -> list[Record]:
        """Returns those that were new: Ray may deliver a record twice."""
        new = []
        for record in records:
            if record.line not in self.done:
                self._count(record.line, record.failed, record.cut_off)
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
            line, failed, cut_off = line_of(record), record["error"] is not None, is_cut_off(record)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            line = 0
        if not 1 <= line <= last_line or not data.endswith(b"\n"):
            raise BatchError(
                f"line {number:,} of {self.path} is no record of this job; delete that line, {self._start_over}"
            )
        if line in self.done:
            raise BatchError(f"line {number:,} of {self.path} answers the input's line {line:,} again; delete it")
        self.first_record = self.first_record or record
        self._count(line, failed, cut_off)

    def _stored_lines(self) -> Iterator[bytes]:
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            yield from file

    def _reset_counts(self) -> None:
        self.done = LineSet()
        self.records = self.errors = self.cut_off = 0

    def _count(self, line: int, failed: bool, cut_off: bool) -> None:
        self.done.add(line)
        self.records += 1
        self.errors += failed
        self.cut_off += cut_off

    def _stopped(self, error: OSError) -> BatchError:
        return BatchError(
            f"{self.path} cannot be written ({error.strerror}). Its records are kept; make room on its disk, and run "
            "the job again to resume"
        )


def _open_locked(path: Path) -> io.FileIO:
    if path.exists() and not path.is_file():
        raise BatchError(f"{path} is not a regular file; a job resumes from its output, so name one")
    try:
        file = path.open("a+b", buffering=0)
    except OSError as error:
        raise BatchError(f"{path} cannot be written ({error.strerror}); name a file in a folder of yours") from None
    try:
        _lock(file.fileno())
    except OSError as error:
        file.close()
        if isinstance(error, BlockingIOError | PermissionError):
            raise BatchError(f"another job is writing {path}; wait for it, or name another output") from None
        raise BatchError(f"{path} cannot be locked ({error.strerror}); put it on another file system") from None
    return file


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        os.lseek(descriptor, 2**62, os.SEEK_SET)  # a locked byte cannot be read, so lock one that no record reaches
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
