"""Reading CSV and TSV, as spreadsheets and scripts write them."""

import contextlib
import csv
import dataclasses
import itertools
import re
import reprlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pallasite.batch.entries import MAX_LINE, TOO_LONG, Entry, usual_spelling
from pallasite.batch.errors import BatchError
from pallasite.batch.lines import Lines, NumberedLine, is_blank
from pallasite.batch.prompt_template import PromptTemplate
from pallasite.runtime.config.sampling_params import SamplingParams

DELIMITERS = "\t,;|"
ONE_COLUMN = "\x1f"  # no text has this delimiter, so the commas in a lone column need no quotes
HEADER_WITHIN = 20  # lines; titles may come before it
# `n` and `bad_words` are left out: in a table they are likelier a row's number, and what was found in its text.
SETTING_KINDS = {
    field.name: field.metadata["rule"].kind
    for field in dataclasses.fields(SamplingParams)
    if (field.metadata["flag"] and field.name != "bad_words") or field.name == "seed"
}
KNOWN_COLUMNS = {"prompt", "id", "custom_id", *SETTING_KINDS}


class Header(NamedTuple):
    labels: list[str]  # as they are written
    delimiter: str
    spaced: bool  # typed by hand, with a space after each delimiter


def read_table(lines: Lines, template: PromptTemplate | None = None) -> Iterator[Entry]:
    """With a template, every column is data. Without one, some are settings, and one is the prompt."""
    rest = lines.strictly()
    header = _find_header(rest, template, lines.path)
    labels = header.labels
    names = labels if template else list(map(_name, labels))
    refuse_repeated(names, lines.path)
    index, inert = 0, frozenset(names) - KNOWN_COLUMNS
    known_names = list(map(_name, labels))
    for line, size, cells in _rows(rest, header, lines):
        if isinstance(cells, str):
            yield Entry(index, line, 0, {}, cells)
        elif all(map(is_blank, cells)) or (len(names) > 1 and all(map(str.__eq__, map(_name, cells), known_names))):
            continue  # an empty row, or the header of a second file that was joined on
        elif template:
            yield Entry(index, line, size, _by_name(labels, cells), _surplus(labels, cells))
        else:
            fields = _with_settings_read(_by_name(names, cells))
            problem = _surplus(names, cells) or _problem_with(fields)
            yield Entry(index, line, size, fields, problem, inert, as_written=_by_name(labels, cells))
        index += 1


def header_of(text: str, template: PromptTemplate | None = None) -> Header | None:
    """The line as a header, if it names the template's columns, or else a prompt column."""

    def is_header(header: Header) -> bool:
        return not template.missing_from(header.labels) if template else "prompt" in map(_name, header.labels)

    return max(filter(is_header, _readings(text)), key=lambda header: len(header.labels), default=None)


def refuse_repeated(names: list[str], path: Path) -> None:
    if twice := next((name for name, count in Counter(names).items() if name and count > 1), None):
        raise BatchError(f"{path} has two columns named {twice!r}; rename one")


def _find_header(lines: Iterator[NumberedLine], template: PromptTemplate | None, path: Path) -> Header:
    passed: list[list[str]] = []
    for _, text in itertools.islice(lines, HEADER_WITHIN):
        if header := header_of(text, template):
            return header
        passed += [each.labels for each in _readings(text)]
    if template:
        template.check_columns(_likeliest_header(passed, template), path)
    raise BatchError(
        f"{path} has no column named prompt; name the columns that make the prompt in --template, as in "
        '"Classify: {title}", or, if each line is a prompt, give --format text'
    )


def _likeliest_header(readings: list[list[str]], template: PromptTemplate) -> list[str]:
    """For a message: the first that has most of the template's columns, or else the first with several."""
    return min(readings, key=lambda labels: (len(template.missing_from(labels)), sum(map(bool, labels)) < 2))


def _readings(text: str) -> Iterator[Header]:
    """The line, split at each delimiter in turn."""
    for delimiter in ONE_COLUMN + DELIMITERS:
        with contextlib.suppress(csv.Error):
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
            yield Header([cell.strip() for cell in cells], delimiter, delimiter + " " in text)


def _rows(rest: Iterator[NumberedLine], header: Header, lines: Lines) -> Iterator[tuple[int, int, list[str] | str]]:
    """Each row's first line, its size, and its cells or its problem."""
    taken: list[NumberedLine] = []

    def feed(first: NumberedLine) -> Iterator[str]:
        size = 0
        for number, text in itertools.chain([first], rest):
            taken.append((number, text))
            if (size := size + len(text)) > MAX_LINE:
                return
            yield text

    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    for line, text in rest:
        taken.clear()
        reader = csv.reader(feed((line, text)), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
        try:
            cells = next(reader, None)
            yield line, sum(len(part) for _, part in taken), TOO_LONG if cells is None else cells
        except csv.Error as error:
            if len(taken) > 1 or "end of data" in str(error):  # nobody can say where the following rows begin
                raise BatchError(
                    f"{lines.path}: the quote that opens on line {line:,} is not closed; close it, and write each "
                    'quote within a cell twice ("")'
                ) from None
            if header.delimiter in (ONE_COLUMN, "\t"):  # these are often written with no quoting at all
                yield line, len(text), text.removesuffix("\n").split(header.delimiter)
            else:
                yield line, 0, 'text follows a cell\'s closing quote; write each quote within a cell twice ("")'


def _by_name(names: list[str], cells: list[str]) -> dict[str, str]:
    pairs = itertools.zip_longest(names, cells[: len(names)], fillvalue="")
    return {name or f"column {column}": cell for column, (name, cell) in enumerate(pairs, 1) if name or cell}


def _surplus(names: list[str], cells: list[str]) -> str | None:
    if all(map(is_blank, cells[len(names) :])):
        return None
    return f"the row has {len(cells)} cells, but the header has {len(names)}; put text that has the delimiter in quotes"


def _with_settings_read(cells: dict[str, str]) -> dict[str, Any]:
    return {name: _setting(name, cell) if name in SETTING_KINDS else cell for name, cell in cells.items()}


def _problem_with(fields: dict[str, Any]) -> str | None:
    for name, kind in SETTING_KINDS.items():
        if kind != list[str] and isinstance(fields.get(name), str):
            wanted = "true or false" if kind is bool else "a plain number, with no thousands separator"
            return f"{name} is {reprlib.repr(fields[name])}; write {wanted}, or leave the cell empty"
    return None if fields["prompt"].strip() else "the row's prompt is empty; fill it in"


def _name(cell: str) -> str:
    usual = usual_spelling(cell)
    return usual if usual in KNOWN_COLUMNS else cell.strip()


def _setting(name: str, cell: str) -> Any:
    """A cell that is not clearly of its setting's kind (1.000 tokens) stays text."""
    kind, text = SETTING_KINDS[name], cell.strip().replace("\N{MINUS SIGN}", "-")
    if not text:
        return cell if kind == list[str] and cell.strip(" ") else None  # a line end is a usual stop
    if kind is bool:
        return {"true": True, "1": True, "false": False, "0": False}.get(text.casefold(), cell)
    if kind in (int, list[int]) and (whole := re.fullmatch(r"([+-]?[0-9]{1,20})([.,]00?)?", text)):
        return int(whole[1]) if kind is int else [int(whole[1])]
    if kind is float and re.fullmatch(r"[+-]?([0-9]{1,20}[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]{1,2})?", text):
        return float(text.replace(",", "."))
    return cell
