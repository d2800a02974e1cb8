"""An output that is a table. It is made from the job's records once they are all there, and appears whole."""

import csv
import dataclasses
import hashlib
import re
from pathlib import Path
from typing import Any

from pallasite.batch.entries import as_text
from pallasite.batch.errors import BatchError
from pallasite.batch.identity import Identity
from pallasite.batch.scratch import replacing
from pallasite.batch.table_rows import TableRows

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]\s*\S")  # also the full-width signs
_NUMBER = re.compile(r"\s*[+\-\N{MINUS SIGN}][0-9.,]+([eE][+-]?[0-9]+)?%?\s*")


def check_not_edited(path: Path, identity: Identity) -> None:
    """Someone's corrections to the table must not be written over."""
    try:
        if not path.exists() or not path.stat().st_size or _digest(path) in identity.table_digests:
            return
    except OSError as error:
        raise BatchError(f"{path} cannot be read ({error.strerror}); name another output") from None
    raise BatchError(
        f"{path} is not as this job left it, and would be overwritten; rename or delete it, and run the job again"
    )


def write_table(path: Path, rows: TableRows, identity: Identity) -> None:
    try:
        with replacing(path) as partial:
            if path.suffix.lower() == ".parquet":
                from pallasite.batch.parquet_output import write_parquet

                write_parquet(partial, rows)
            else:
                _write_text(partial, rows, delimiter="," if path.suffix.lower() == ".csv" else "\t")
            check_not_edited(path, identity)
            # The job may be killed on either side of the swap, so the job file vouches for both tables.
            digests = [_digest(each) for each in (path, partial) if each.exists()]
            dataclasses.replace(identity, table_digests=digests).write_beside(path)
    except OSError as error:
        raise BatchError(
            f"{path} cannot be written ({error.strerror or error}). The answers are kept; make room on its disk, and "
            "run the job again"
        ) from None


def _write_text(path: Path, rows: TableRows, delimiter: str) -> None:
    # Excel needs the mark to read UTF-8, and writes it. Most scripts neither write it nor expect it.
    encoding = "utf-8-sig" if rows.source.has_byte_order_mark else "utf-8"
    with path.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(map(_never_a_formula, rows.names))
        writer.writerows(map(_never_a_formula, row) for row in rows)


def _never_a_formula(value: Any) -> str:
    text = as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
