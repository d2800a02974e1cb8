"""What every input format is read into."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

MAX_LINE = 2**24  # characters
TOO_LONG = f"the line has over {MAX_LINE:,} characters; shorten it"
ROLES = ("system", "developer", "user", "assistant", "tool")


class Entry(NamedTuple):
    """One prompt's part of the input."""

    index: int  # type: ignore[assignment]  # among the entries, so that blank lines and a header do not count
    line: int  # where it begins, from 1
    size: int  # in characters
    fields: dict[str, Any]
    problem: str | None = None  # why it cannot be answered, if reading it showed that
    inert: frozenset[str] = frozenset()  # fields that are only carried into the record, whatever their names
    as_written: dict[str, str] | None = None  # a table's row, before its names and its settings were interpreted
    prompt_parts: tuple[str, ...] = ()  # from a template: its own texts, and between each two of them a cell

    @property
    def cells(self) -> Mapping[str, Any]:
        """What a table of answers repeats."""
        return self.fields if self.as_written is None else self.as_written

    def asked(self) -> dict[str, Any]:
        """The fields that may say what to generate."""
        if self.prompt_parts:
            return {"prompt": "".join(self.prompt_parts)}
        return as_meant({name: value for name, value in self.fields.items() if name not in self.inert})


def as_meant(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A null is no field, 3.0 is 3, and OpenAI's newer name for `max_tokens` wins, as on the server."""
    meant = {name: _whole(value) for name, value in fields.items() if value is not None}
    if "max_completion_tokens" in meant:
        meant["max_tokens"] = meant.pop("max_completion_tokens")
    if isinstance(meant.get("messages"), list):
        meant["messages"] = list(map(_with_usual_role, meant["messages"]))
    return meant


def as_text(value: Any) -> str:
    """A cell as a prompt or a CSV file shows it."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def usual_spelling(name: str) -> str:
    """A column named "Max Tokens" is max_tokens."""
    return re.sub("[ -]", "_", name.strip().casefold())


def _with_usual_role(message: Any) -> Any:
    """A chat template would print a role such as "User" as it is, or drop its message without a word."""
    match message:
        case {"role": str(role)} if usual_spelling(role) in ROLES:
            return {**message, "role": usual_spelling(role)}
    return message


def _whole(value: Any) -> Any:
    """One missing value makes a data frame's column float. Past 2**53, it has also lost digits."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value


class LineSet:
    """Line numbers, at one bit each."""

    def __init__(self) -> None:
        self._bits = bytearray()

    def add(self, line: int) -> None:
        self._bits.extend(bytes(max(0, line // 8 + 1 - len(self._bits))))
        self._bits[line // 8] |= 1 << line % 8

    def count_up_to(self, line: int) -> int:
        return (int.from_bytes(self._bits, "little") & (2 << line) - 1).bit_count()

    def __contains__(self, line: int) -> bool:
        return line // 8 < len(self._bits) and bool(self._bits[line // 8] >> line % 8 & 1)
