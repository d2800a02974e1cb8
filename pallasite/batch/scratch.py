"""Temporary files: for what would not fit in memory, and for what must appear whole or not at all."""

import contextlib
import os
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from pallasite.batch.errors import BatchError


@contextlib.contextmanager
def scratch_database(table: str) -> Iterator[sqlite3.Connection]:
    """A database with one table. Since it has no name, SQLite spills it to a temporary file."""
    with contextlib.closing(sqlite3.connect("")) as database:
        database.execute(f"CREATE TABLE {table}")
        try:
            yield database
        except sqlite3.OperationalError as error:
            raise BatchError(f"a temporary file failed ({error}); set TMPDIR to a disk with free space") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write. Only once the block has ended well does that file take the place of `path`."""
    # The job's lock keeps others from this name, so the next run can reuse what a killed one left.
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)
        partial.touch(exist_ok=False)
        if path.exists():
            shutil.copymode(path, partial)
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
