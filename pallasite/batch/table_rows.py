"""A job's records as the rows of a table: in the input's order, beside the input's own cells."""

import contextlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any

from pallasite.batch import records
from pallasite.batch.scratch import scratch_database
from pallasite.batch.source import Source

OWN_COLUMNS = {
    "generated_text": {"string"},
    "finish_reason": {"string"},
    "num_input_tokens": {"integer"},
    "num_generated_tokens": {"integer"},
    "error": {"string"},
}
OCCASIONAL_COLUMNS = ("outputs", "prompt_token_logprobs")


class TableRows:
    """Can be read again and again. A row that has no record, since `--limit` left it out, is skipped."""

    def __init__(
        self, source: Source, input_columns: list[str], fields: dict[str, set[str]], answers: sqlite3.Connection
    ) -> None:
        self.source, self._answers = source, answers
        self._input_columns, self._fields = input_columns, fields
        self._own_columns = dict(OWN_COLUMNS)

    @classmethod
    @contextlib.contextmanager
    def of(
        cls, source: Source, input_columns: list[str], fields: dict[str, set[str]], stored: Iterable[dict[str, Any]]
    ) -> Iterator["TableRows"]:
        """`fields` are those of the answers' schema, with the JSON types that it declares for them."""
        with scratch_database("answers (line INTEGER PRIMARY KEY, answer TEXT)") as answers:
            rows = cls(source, input_columns, fields, answers)
            for record in stored:
                rows._add(record)
            yield rows

    @property
    def names(self) -> list[str]:
        """Where two columns would share a name, the job's own keeps it, and then the schema's."""
        own = list(self._own_columns)
        fields = records.renamed(self._fields, {*own, *OCCASIONAL_COLUMNS}, "answer_")
        return [*records.renamed(self._input_columns, {*own, *fields}, "input_"), *fields, *own]

    @property
    def declared_types(self) -> list[set[str]]:
        return [*(set() for _ in self._input_columns), *self._fields.values(), *self._own_columns.values()]

    def __iter__(self) -> Iterator[list[Any]]:
        for entry in self.source:
            if (answer := self.answer_cells(entry.line)) is not None:
                yield [*map(entry.cells.get, self._input_columns), *answer]

    def answer_cells(self, line: int) -> list[Any] | None:
        """The cells that follow the input's own."""
        found = self._answers.execute("SELECT answer FROM answers WHERE line = ?", (line,)).fetchone()
        if found is None:
            return None
        answer, parsed = json.loads(found[0]), None
        if self._fields and answer["error"] is None:
            with contextlib.suppress(ValueError, TypeError, RecursionError):  # a line may bring a shape of its own
                parsed = json.loads(answer["generated_text"])
        fields = parsed if isinstance(parsed, dict) else {}
        return [*map(fields.get, self._fields), *map(answer.get, self._own_columns)]

    def _add(self, record: dict[str, Any]) -> None:
        answer = records.answer_in(record)
        self._own_columns |= {name: set() for name in OCCASIONAL_COLUMNS if name in answer}
        self._answers.execute("INSERT INTO answers VALUES (?, ?)", (records.line_of(record), json.dumps(answer)))
