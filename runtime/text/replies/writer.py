"""Writing tool calls as a model would, for templates that leave them out of the history."""

import json
from collections.abc import Sequence
from string import Template
from typing import Any, NamedTuple

from pallasite.runtime.text.replies.formats import (
    Arguments,
    CallSyntax,
    JsonArguments,
    PythonArguments,
    QuotedArguments,
    TaggedArguments,
)


class WrittenCall(NamedTuple):
    name: str
    arguments: Any
    id: str


def write_calls(syntax: CallSyntax, calls: Sequence[WrittenCall]) -> str:
    texts = [
        Template(syntax.call).substitute(
            name=call.name,
            id=call.id,
            arguments=_arguments(syntax.arguments, call.arguments),
            json=_json({"name": call.name, syntax.arguments_key: call.arguments}),
        )
        for call in calls
    ]
    return syntax.opening + syntax.separator.join(texts) + syntax.closing


def _arguments(syntax: Arguments, arguments: dict[str, Any]) -> str:
    match syntax:
        case JsonArguments():
            return _json(arguments)
        case TaggedArguments():
            return "".join(_tagged(syntax, key, value) for key, value in arguments.items())
        case PythonArguments():
            return ", ".join(f"{key}={_python(value)}" for key, value in arguments.items())
        case QuotedArguments(quote):
            return write_quoted(arguments, quote)


def _tagged(syntax: TaggedArguments, key: str, value: Any) -> str:
    if isinstance(value, str):
        return Template(syntax.string_pair or syntax.pair).substitute(key=key, value=value)
    return Template(syntax.pair).substitute(key=key, value=_json(value))


def _python(value: Any) -> str:
    return repr(value) if isinstance(value, bool | None) else _json(value)


def write_quoted(value: Any, quote: str) -> str:
    match value:
        case str():
            return quote + value + quote
        case dict():
            return (
                "{" + ",".join(f"{key}:{write_quoted(value[key], quote)}" for key in sorted(value, key=str.lower)) + "}"
            )
        case list():
            return "[" + ",".join(write_quoted(item, quote) for item in value) + "]"
    return _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
