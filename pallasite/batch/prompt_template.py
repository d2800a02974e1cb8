"""A prompt with places for a row's cells, such as "Classify: {title} {body}"."""

import difflib
import os
import re
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pallasite.batch.entries import Entry, as_text, usual_spelling
from pallasite.batch.errors import BatchError
from pallasite.model.errors import OptionError
from pallasite.text_file import read_text

MOST_NAMES_SHOWN = 50
# A brace that a quote follows opens an example of JSON, and not a column's name.
_BRACES = re.compile(r"""\{\{|\{ *(?P<column>[^\s{}"'][^{}\n]*)\}|\{|\}""")


@dataclass(frozen=True)
class PromptTemplate:
    source: str
    texts: tuple[str, ...]  # before, between and after the columns
    columns: tuple[str, ...]

    @classmethod
    def read(cls, given: Any) -> "PromptTemplate":
        """From the template itself, or from the path of a file that holds it."""
        if not isinstance(given, str | os.PathLike):
            raise OptionError(f"template is {reprlib.repr(given)}, but must be a text or a file's path")
        is_file = not isinstance(given, str) or os.path.isfile(os.path.expanduser(given))
        source = read_text(Path(given)).rstrip() if is_file else str(given)  # editors add line ends
        template = cls.parse(source)
        if not template.columns:
            subject = f"the template in {given}" if is_file else f"the template {reprlib.repr(given)} is no file, and"
            raise OptionError(f"{subject} names no column; put each column's name in single braces, as in {{title}}")
        return template

    @classmethod
    def parse(cls, source: str) -> "PromptTemplate":
        """`{{` and `}}` are one brace each, as in Python. The braces of an example of JSON need no doubling."""
        texts, columns = [""], []
        position = open_braces = 0
        while found := _BRACES.search(source, position):
            texts[-1] += source[position : found.start()]
            position = found.end()
            if found["column"]:
                columns.append(found["column"].strip())
                texts.append("")
                continue
            texts[-1] += found[0][0]
            if found[0] == "{":
                open_braces += 1
            elif found[0] == "}" and open_braces:
                open_braces -= 1
            elif found[0] == "}" and source.startswith("}", position):
                position += 1
        texts[-1] += source[position:]
        return cls(source, tuple(texts), tuple(columns))

    def applied_to(self, entry: Entry) -> Entry:
        """The entry, with this template as its prompt. All its fields are then data, whatever their names."""
        if entry.problem:
            return entry
        if missing := self.missing_from(entry.fields):
            return entry._replace(problem=f"the row has no field {missing[0]!r}; add it, as null if it is empty")
        parts = [self.texts[0]]
        for column, text in zip(self.columns, self.texts[1:], strict=True):
            parts += [_cell(column, entry.fields), text]
        if not "".join(parts).strip():
            return entry._replace(problem="the row's prompt is empty; fill it in")
        return entry._replace(prompt_parts=tuple(parts))

    def missing_from(self, names: Collection[str]) -> list[str]:
        return [column for column in self.columns if _matching_name(column, names) is None]

    def check_columns(self, names: Collection[str], input_name: object) -> None:
        if not (missing := self.missing_from(names)):
            return
        named = [name for name in names if name]
        listed = ", ".join(map(reprlib.repr, named[:MOST_NAMES_SHOWN])) + ", ..." * (len(named) > MOST_NAMES_SHOWN)
        nearest = difflib.get_close_matches(missing[0], named, n=1)
        advice = f"Did you mean {{{nearest[0]}}}?" if nearest else "Name one of them, or write a brace twice to keep it"
        raise BatchError(f"the template has {{{missing[0]}}}, but the columns of {input_name} are {listed}. {advice}")


def _cell(column: str, fields: Mapping[str, Any]) -> str:
    return as_text(fields[_matching_name(column, fields) or column])


def _matching_name(column: str, names: Collection[str]) -> str | None:
    """`{review_text}` also finds "Review Text", unless it could mean two columns."""
    if column in names:
        return column
    alike = [name for name in names if usual_spelling(name) == usual_spelling(column)]
    return alike[0] if len(alike) == 1 else None
