"""A job's input: which format it has, and its entries."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pallasite.batch.entries import MAX_LINE, TOO_LONG, Entry
from pallasite.batch.errors import BatchError
from pallasite.batch.json_array import array_items, opens_array
from pallasite.batch.json_lines import dialect_of, parse_object, read_json_lines
from pallasite.batch.lines import InputFile, Lines, is_blank
from pallasite.batch.objects import read_objects
from pallasite.batch.prompt_template import PromptTemplate
from pallasite.batch.tables import header_of, read_table

if TYPE_CHECKING:
    from pallasite.batch.parquet_input import ParquetInput

FORMATS = ("jsonl", "csv", "text", "parquet")
SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv", ".tab": "csv"}
PARQUET_MARKS = (b"PAR1\x15", b"PAR1\x19")  # the word, and the first byte of a page or of an empty file's footer


@dataclass(frozen=True)
class Source:
    """Can be read again and again, by one reader at a time."""

    name: str
    read: Callable[[], Iterator[Entry]]
    template: PromptTemplate | None = None
    has_byte_order_mark: bool = False
    parquet: "ParquetInput | None" = None

    def __iter__(self) -> Iterator[Entry]:
        return map(self.template.applied_to, self.read()) if self.template else self.read()


@contextlib.contextmanager
def open_source(
    input: Path | Sequence[Any], format: str | None = None, template: PromptTemplate | None = None
) -> Iterator[Source]:
    if format not in (None, *FORMATS):
        raise BatchError(f"format is {format!r}, but must be one of {', '.join(FORMATS)} (csv covers TSV)")
    if not isinstance(input, Path):
        if format:
            raise BatchError("format is for a file, and the input is a list; leave it out")
        yield Source("the list of rows", functools.partial(read_objects, input), template)
        return
    with contextlib.closing(InputFile(input)) as file:
        if format == "parquet" or file.start.startswith(PARQUET_MARKS) or (not format and input.suffix == ".parquet"):
            from pallasite.batch.parquet_input import ParquetInput

            parquet = ParquetInput(file)
            yield Source(str(input), parquet.entries, template, parquet=parquet)
        else:
            lines = Lines(file)
            yield Source(str(input), _reader_of(lines, format, template), template, lines.has_byte_order_mark)


def _reader_of(lines: Lines, format: str | None, template: PromptTemplate | None) -> Callable[[], Iterator[Entry]]:
    opening = list(itertools.islice((text.strip() for _, text in lines if not is_blank(text)), 2))
    if not opening:
        raise BatchError(f"{lines.path} has no prompts; write one on each line")
    suffix = Path(lines.path.name.lower().removesuffix(".gz")).suffix
    match format or SUFFIXES.get(suffix) or _guess_format(lines.path, suffix, opening[0], template):
        case "jsonl" if opens_array(opening):
            return lambda: read_objects(array_items(lines))
        case "jsonl" if opening[0] == "{":
            raise BatchError(
                f"{lines.path} is one JSON object; write the rows as one array, or as an object on each line, for "
                "example with jq -c '.data[]'"
            )
        case "jsonl":
            return lambda: read_json_lines(iter(lines))
        case "csv":
            return lambda: read_table(lines, template)
    return lambda: _read_text(lines)


def _read_text(lines: Lines) -> Iterator[Entry]:
    for index, (line, text) in enumerate(each for each in lines.strictly() if not is_blank(each[1])):
        if len(text) > MAX_LINE:
            yield Entry(index, line, 0, {}, TOO_LONG)
        else:
            yield Entry(index, line, len(text), {"prompt": text.rstrip()})


def _guess_format(path: Path, suffix: str, first_line: str, template: PromptTemplate | None) -> str:
    """For a name that does not tell."""
    looks = "csv" if header_of(first_line, template) else "text"
    with contextlib.suppress(ValueError):
        looks = "jsonl" if dialect_of(parse_object(first_line)) or template else "text"
    if looks == "text" or (looks == "jsonl" and suffix != ".txt"):
        return looks
    raise BatchError(
        f"{path} could be a prompt on each line, but its first line looks like "
        f"{'JSONL' if looks == 'jsonl' else 'a header'}; give --format {looks} or --format text"
    )
