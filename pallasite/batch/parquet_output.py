"""Writing a job's table as Parquet. A column has one type, which all its values decide before any is written."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from pallasite.batch.entries import as_text
from pallasite.batch.parquet_input import ROWS_AT_ONCE, ParquetInput
from pallasite.batch.table_rows import TableRows

ROW_GROUP_BYTES = 2**24
# The first that holds all of a column's values is its type. Otherwise they are written as text, or as JSON.
TYPES = (
    ({"string"}, pyarrow.string()),
    ({"boolean"}, pyarrow.bool_()),
    ({"integer", "long"}, pyarrow.int64()),
    ({"integer", "number"}, pyarrow.float64()),
    ({"array", "strings"}, pyarrow.list_(pyarrow.string())),
    ({"array", "integers"}, pyarrow.list_(pyarrow.int64())),
    ({"array", "integers", "numbers"}, pyarrow.list_(pyarrow.float64())),
)


def write_parquet(path: Path, rows: TableRows) -> None:
    fields = [pyarrow.field(_valid(name), type) for name, type in zip(rows.names, _column_types(rows), strict=True)]
    if original := rows.source.parquet:
        fields[: len(original.schema)] = map(pyarrow.Field.with_name, original.schema, rows.names)
    schema = pyarrow.schema(fields)
    batches = _beside_original(original, rows, schema) if original else _batches(rows, schema)
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for group in _row_groups(batches):
            writer.write_table(pyarrow.Table.from_batches(group, schema))


def _batches(rows: Iterable[list[Any]], schema: pyarrow.Schema) -> Iterator[pyarrow.RecordBatch]:
    remaining = iter(rows)
    while some := list(itertools.islice(remaining, ROWS_AT_ONCE)):
        yield pyarrow.record_batch(_arrays(some, schema.types), schema=schema)


def _beside_original(original: ParquetInput, rows: TableRows, schema: pyarrow.Schema) -> Iterator[pyarrow.RecordBatch]:
    """The input's columns pass through as they are, with their dates, decimals and nested values."""
    lines = itertools.count(1)
    for batch in original.batches():
        answers = [rows.answer_cells(line) for line in itertools.islice(lines, len(batch))]
        start = 0
        for is_answered, run in itertools.groupby(answers, key=bool):
            cells = list(run)
            if is_answered:
                added = _arrays(cells, schema.types[batch.num_columns :])
                yield pyarrow.record_batch([*batch.slice(start, len(cells)).columns, *added], schema=schema)
            start += len(cells)


def _row_groups(batches: Iterable[pyarrow.RecordBatch]) -> Iterator[list[pyarrow.RecordBatch]]:
    group, size = [], 0
    for batch in batches:
        group.append(batch)
        size += batch.get_total_buffer_size()
        if size >= ROW_GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _arrays(rows: list[Any], types: list[pyarrow.DataType]) -> list[pyarrow.Array]:
    columns = zip(zip(*rows, strict=True), types, strict=True)
    return [pyarrow.array([_as_type(value, type) for value in column], type) for column, type in columns]


def _as_type(value: Any, type: pyarrow.DataType) -> Any:
    if value is not None and pyarrow.types.is_string(type):
        return _valid(as_text(value))
    if value is not None and pyarrow.types.is_list(type):
        return [_as_type(each, type.value_type) for each in value]
    return value


def _valid(text: str) -> str:
    """JSON can spell a lone surrogate, which UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _column_types(rows: TableRows) -> list[pyarrow.DataType]:
    """A schema decides for a column with no values, and keeps one of numbers from turning into integers."""
    seen = [set[str]() for _ in rows.names]
    for row in rows:
        for kinds, value in zip(seen, row, strict=True):
            kinds.add(_kind(value))
    types = []
    for kinds, declared in zip(seen, rows.declared_types, strict=True):
        kinds = (kinds - {"null"} or declared - {"null"}) | (declared & {"number"})
        types.append(next((type for holds, type in TYPES if kinds <= holds), pyarrow.string()))
    return types


def _kind(value: Any) -> str:
    match value:
        case None:
            return "null"
        case str():
            return "string"
        case bool():
            return "boolean"
        case int() if abs(value) < 2**63:
            return "integer" if abs(value) <= 2**53 else "long"  # which a float would round
        case float():
            return "number"
        case []:
            return "array"
        case list():
            kinds = set(map(_kind, value))
            return "numbers" if kinds == {"integer", "number"} else f"{kinds.pop()}s" if len(kinds) == 1 else "other"
    return "other"
