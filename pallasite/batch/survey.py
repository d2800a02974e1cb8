"""What one pass over a job's input shows, before any model is loaded."""

import hashlib
import json
import reprlib
import sqlite3
from dataclasses import dataclass

from pallasite.batch.entries import Entry
from pallasite.batch.errors import BatchError
from pallasite.batch.json_lines import dialect_of
from pallasite.batch.scratch import scratch_database
from pallasite.batch.source import Source

MAX_COLUMNS = 16_384  # as in a spreadsheet


@dataclass(frozen=True)
class Survey:
    dialect: str  # "openai" or "simple": the format of the records
    entries: int
    last_line: int
    digest: str  # of what the entries say, so that another encoding or line end is still the same input
    unreadable: int
    first_unreadable: Entry | None
    columns: list[str]  # in the order of first use; no more are collected once they pass MAX_COLUMNS


def survey_of(source: Source) -> Survey:
    digest, columns = hashlib.sha256(), dict[str, None]()
    dialect = "simple" if source.template else None
    entry, unreadable, first_unreadable = None, 0, None
    with scratch_database("ids (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID") as ids:
        for entry in source:
            digest.update(json.dumps([entry.line, entry.fields], sort_keys=True).encode())
            dialect = dialect or dialect_of(entry.fields)
            if entry.problem:
                unreadable += 1
                first_unreadable = first_unreadable or entry
            if len(columns) <= MAX_COLUMNS:
                columns |= dict.fromkeys(entry.cells)
            if not source.template:  # with one, an id is data like any other, such as that of a review's product
                _claim_id(ids, entry, source.name)
    if entry is None:
        raise BatchError(f"{source.name} has no prompts; add some")
    if source.template and 0 < len(columns) <= MAX_COLUMNS:
        source.template.check_columns(columns, source.name)
    if first_unreadable and unreadable > entry.index:
        raise BatchError(
            f"{source.name} has no usable line. Line {first_unreadable.line:,}: {first_unreadable.problem}"
        )
    if dialect is None:
        raise BatchError(
            f"no line of {source.name} has a field named prompt or messages, or is an OpenAI batch request; line "
            f"{entry.line:,} has {reprlib.repr(list(entry.fields))}. Rename the field that holds the prompt, or name "
            "it in --template"
        )
    return Survey(dialect, entry.index + 1, entry.line, digest.hexdigest(), unreadable, first_unreadable, list(columns))


def _claim_id(ids: sqlite3.Connection, entry: Entry, input_name: str) -> None:
    name = "custom_id" if "custom_id" in entry.fields else "id"
    if (id := entry.fields.get(name)) in (None, ""):
        return
    if not ids.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (repr(id), entry.line)).rowcount:
        (earlier,) = ids.execute("SELECT line FROM ids WHERE id = ?", (repr(id),)).fetchone()
        raise BatchError(
            f"{input_name}: lines {earlier:,} and {entry.line:,} have the same {name}, {reprlib.repr(id)}; "
            "give each its own"
        )
