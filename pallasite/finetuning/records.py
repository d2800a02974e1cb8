"""Reading training data, from a JSONL or Parquet file or from objects in memory, into texts and conversations."""

import json
import os
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from pallasite.batch.errors import BatchError
from pallasite.batch.json_array import array_items, opens_array
from pallasite.batch.json_lines import parse_object
from pallasite.batch.lines import InputFile, Lines, is_blank
from pallasite.batch.source import PARQUET_MARKS
from pallasite.model.errors import OptionError
from pallasite.runtime.text.message_content import Message, check_conversation

Data = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
FORMS = '{"messages": [...]}, {"text": "..."} or {"prompt": "...", "completion": "..."}'
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


@dataclass(frozen=True)
class Text:
    place: str  # for errors, such as "train.jsonl, line 3"
    prompt: str  # which is read, but not learned
    completion: str


@dataclass(frozen=True)
class Conversation:
    place: str
    messages: list[Message]
    learned_turns: list[int]  # indexes of the assistant's messages that count
    tools: Any
    variables: Mapping[str, Any]  # for the chat template


Record = Text | Conversation


def read_records(data: Data, name: str = "data") -> list[Record]:
    """Every record, or an error that names the first bad one. `name` is the argument that `data` came in."""
    if isinstance(data, str | os.PathLike):
        name, objects = os.fspath(data), _objects_in_file(Path(data).expanduser())
    elif isinstance(data, Iterable) and not isinstance(data, Mapping | bytes):
        objects = ((f"{name}[{index}]", each) for index, each in enumerate(data))
    else:
        raise OptionError(f"{name} is {reprlib.repr(data)}, but must be a JSONL file or a list of {FORMS}", param=name)
    records = []
    for place, fields in objects:
        try:
            records.append(_record(place, fields))
        except ValueError as error:
            raise OptionError(f"{place}: {error}") from None
    if not records:
        raise OptionError(f"{name} has no examples; write one on each line, as {FORMS}")
    return records


def _objects_in_file(path: Path) -> Iterator[tuple[str, Any]]:
    if not path.is_file():
        raise OptionError(f"{path} is not a file; name a JSONL file of examples")
    try:
        with closing(InputFile(path)) as file:
            yield from _parquet_rows(file) if file.start.startswith(PARQUET_MARKS) else _json_objects(Lines(file))
    except BatchError as error:  # a batch job reads CSV, but training does not
        raise OptionError(str(error).replace("save it as CSV UTF-8", f"give a JSONL file of {FORMS}")) from None


def _parquet_rows(file: InputFile) -> Iterator[tuple[str, Any]]:
    from pallasite.batch.parquet_input import ParquetInput  # pyarrow is slow to import

    return ((f"{file.path}, row {number:,}", row) for number, row in enumerate(ParquetInput(file).rows(), 1))


def _json_objects(lines: Lines) -> Iterator[tuple[str, Any]]:
    first_lines = list(islice((text.strip() for _, text in lines if not is_blank(text)), 2))
    if first_lines and opens_array(first_lines):
        return ((f"{lines.path}, item {number:,}", item) for number, item in enumerate(array_items(lines), 1))
    return (_parsed(f"{lines.path}, line {number:,}", text) for number, text in lines if not is_blank(text))


def _parsed(place: str, line: str) -> tuple[str, Any]:
    try:
        return place, parse_object(line)
    except ValueError as error:
        cause = re.sub("; write (one object|it like).*", "", str(error))  # that advice is for a batch job's lines
        raise OptionError(f"{place}: {cause}" + ("" if ";" in cause else f"; write each line as {FORMS}")) from None


def _record(place: str, fields: Any) -> Record:
    """Other fields, such as an id, are passed over. A null is no field."""
    match _without_nulls(fields):
        case {"messages": messages} as given:
            return _conversation(place, messages, 0, given)
        case {"prompt": [*prompt], "completion": [*completion]} as given:
            return _conversation(place, prompt + completion, len(prompt), given)
        case {"prompt": str(prompt), "completion": str(completion)}:
            return _text(place, prompt, completion)
        case {"text": str(text)}:
            return _text(place, "", text)
    raise ValueError(f"an example looks like {FORMS}, not {reprlib.repr(fields)}")


def _text(place: str, prompt: str, completion: str) -> Text:
    if not completion.strip():
        raise ValueError("there is no text to learn; remove the example")
    return Text(place, prompt, completion)


def _conversation(place: str, messages: Any, first_learned: int, fields: Mapping[str, Any]) -> Conversation:
    messages = _decoded(messages)
    if isinstance(messages, list | tuple):
        messages = [_without_nulls(message) for message in messages]
    check_conversation(messages)
    for message in messages:
        if message["role"] not in ROLES:
            raise ValueError(f"a message has the role {message['role']!r}; use system, user, assistant or tool")
        if message.get("weight", 1) not in (0, 1):
            raise ValueError(f"a message has the weight {message['weight']!r}; use 0 to leave it unlearned, or 1")
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    learned = [index for index in turns if index >= max(first_learned, 1) and messages[index].get("weight", 1)]
    if not learned:
        raise ValueError("there is no reply of the assistant to learn; add one, or remove the example")
    variables = fields.get("chat_template_kwargs", {})
    if not isinstance(variables, Mapping):
        raise ValueError(f"chat_template_kwargs is {reprlib.repr(variables)}, but must be an object")
    return Conversation(place, messages, learned, _decoded(fields.get("tools")) or None, variables)


def _without_nulls(fields: Any) -> Any:
    """A data frame gives every row all of its columns."""
    if not isinstance(fields, Mapping):
        return fields
    return {name: value for name, value in fields.items() if value is not None}


def _decoded(value: Any) -> Any:
    """Tables keep nested lists as JSON in a string."""
    return json.loads(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
