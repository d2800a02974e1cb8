"""Reading Parquet a few rows at a time. Only this module and `parquet_output` import pyarrow for a local job."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pyarrow
import pyarrow.parquet

from pallasite.batch.entries import Entry
from pallasite.batch.errors import BatchError
from pallasite.batch.json_lines import PROMPT_FIELDS
from pallasite.batch.lines import InputFile
from pallasite.batch.objects import read_objects
from pallasite.batch.tables import KNOWN_COLUMNS, refuse_repeated

ROWS_AT_ONCE = 1024
BUFFER_BYTES = 2**20  # with no buffer, pyarrow reads a row group's whole column at once


class ParquetInput:
    def __init__(self, file: InputFile) -> None:
        self._file = file
        with self._reading():
            self._parquet = pyarrow.parquet.ParquetFile(file.binary, buffer_size=BUFFER_BYTES, pre_buffer=False)
            self.schema = self._parquet.schema_arrow
        refuse_repeated(self.schema.names, file.path)

    def batches(self) -> Iterator[pyarrow.RecordBatch]:
        with self._reading():
            for batch in self._parquet.iter_batches(ROWS_AT_ONCE, use_threads=False):
                self._file.check_unchanged()
                yield batch

    def entries(self) -> Iterator[Entry]:
        """As in any table, a column named `n` or `logprobs` is data."""
        return read_objects(self.rows(), inert=frozenset(self.schema.names) - KNOWN_COLUMNS - set(PROMPT_FIELDS))

    def rows(self) -> Iterator[dict[str, Any]]:
        for batch in self.batches():
            with self._reading():
                columns = [_in_microseconds(column).to_pylist() for column in batch.columns]
            for cells in zip(*columns, strict=True):
                yield dict(zip(self.schema.names, cells, strict=True))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            self._file.check_unchanged()
            raise BatchError(f"{self._file.path} cannot be read as Parquet ({error}); save it again") from None


def _in_microseconds(column: pyarrow.Array) -> pyarrow.Array:
    """Python's own times have no nanoseconds, and a job must read the same with and without pandas."""
    if pyarrow.types.is_timestamp(column.type):
        return column.cast(pyarrow.timestamp("us", column.type.tz), safe=False)
    if pyarrow.types.is_duration(column.type):
        return column.cast(pyarrow.duration("us"), safe=False)
    return column
