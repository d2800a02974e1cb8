"""Reading rows that are already objects: the items of a Python list or a JSON array, and Parquet's rows."""

import json
import math
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pallasite.batch.entries import MAX_LINE, TOO_LONG, Entry
from pallasite.nesting import MAX_NESTING

PANDAS_NULLS = ("NAType", "NaTType")  # known by name, since pandas need not be installed


def read_objects(rows: Iterable[Any], inert: frozenset[str] = frozenset()) -> Iterator[Entry]:
    """Such a row has no line, so its number from 1 stands for one. A string is a prompt."""
    for index, row in enumerate(rows):
        try:
            fields = plain({"prompt": row} if isinstance(row, str) else row)
            if not isinstance(fields, dict):
                raise ValueError(f'the row is {reprlib.repr(row)}; write it like {{"prompt": "text"}}')
            if (size := len(json.dumps(fields, ensure_ascii=False))) > MAX_LINE:
                raise ValueError(TOO_LONG)
            yield Entry(index, index + 1, size, fields, inert=inert)
        except ValueError as error:
            yield Entry(index, index + 1, 0, {}, str(error))


def plain(value: Any, depth: int = 0) -> Any:
    """As JSON can hold it. A data frame's missing value is null, and a date, a decimal or a UUID is its text."""
    if depth > MAX_NESTING:
        raise ValueError(f"the row is nested over {MAX_NESTING} deep; flatten it")
    match value.tolist() if hasattr(value, "tolist") else value:  # NumPy's arrays and numbers
        case float(number) if not math.isfinite(number):
            return None if math.isnan(number) else str(number)
        case str() | int() | float() | None as scalar:
            return scalar
        case Mapping() as mapping:
            return {str(key): plain(each, depth + 1) for key, each in mapping.items()}
        case list() | tuple() as items:
            return [plain(each, depth + 1) for each in items]
        case set() | frozenset() as items:  # in an order that the next run repeats
            return sorted((plain(each, depth + 1) for each in items), key=repr)
        case bytes(data):
            return data.decode(errors="backslashreplace")
        case other:
            return None if type(other).__name__ in PANDAS_NULLS else str(other)
