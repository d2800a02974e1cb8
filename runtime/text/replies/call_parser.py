"""Parsing one tool call, in any of the syntaxes."""

import json
import re
from collections.abc import Mapping
from typing import Any

from pallasite.runtime.text.replies.cursor import SPACE, Cursor, MismatchError, Parser
from pallasite.runtime.text.replies.formats import (
    Arguments,
    CallSyntax,
    JsonArguments,
    PairTags,
    PythonArguments,
    QuotedArguments,
    TaggedArguments,
    parts_of,
)
from pallasite.runtime.text.replies.markers import MARKS, Markers, is_mark
from pallasite.runtime.text.replies.tools import NAME_CHARACTERS, FunctionCall, Tool
from pallasite.runtime.text.replies.values import json_value, literal_value, property_schema, untyped_value

NAME = re.compile(NAME_CHARACTERS + "*")
TAGGED_KEY = re.compile(f'[^<>"\n{MARKS}]*')
PYTHON_KEY = re.compile(rf"""[^\s=,()\[\]{{}}'"{MARKS}]*""")
BARE_KEY = re.compile(f"[^:{{}}{MARKS}]*")
BARE_VALUE = re.compile(rf"[^,}}\]{MARKS}]*")
MAX_DEPTH = 64


class CallParser:
    """Its parsers raise `MismatchError` at what is no well-formed call of one of the tools."""

    def __init__(self, cursor: Cursor, markers: Markers, tools: Mapping[str, Tool]) -> None:
        self._cursor = cursor
        self._markers = markers
        self._tools = tools

    def call(self, syntax: CallSyntax) -> Parser[FunctionCall]:
        self._cursor.check_patience()
        parts = parts_of(syntax.call)
        for part, following in zip(parts, [*parts[1:], ""], strict=True):
            if part == "$json":
                tool, arguments = yield from self._json_call()
            elif part == "$name":
                tool = self._tool((yield from self._word(NAME)))
            elif part == "$id":
                yield from self._word(NAME)
            elif part == "$arguments":
                arguments = yield from self._arguments(syntax.arguments, tool.parameters, following)
            else:
                yield from self._cursor.expect(part, closes=not following)
        try:
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            text.encode()  # an escape can spell half a surrogate pair
        except (ValueError, RecursionError):
            raise MismatchError from None
        return FunctionCall(tool.name, text)

    def _tool(self, name: Any) -> Tool:
        if not isinstance(name, str) or name not in self._tools:
            raise MismatchError
        return self._tools[name]

    def _word(self, characters: re.Pattern[str]) -> Parser[str]:
        yield from self._cursor.take_run(SPACE)
        if not (word := (yield from self._cursor.take_run(characters))):
            raise MismatchError
        return word.rstrip()

    def _text_since(self, start: int) -> str:
        return self._markers.unmark(self._cursor.text[start : self._cursor.position])

    def _arguments(self, syntax: Arguments, schema: Any, following: str) -> Parser[dict[str, Any]]:
        match syntax:
            case JsonArguments():
                return self._json_object()
            case TaggedArguments():
                return self._tagged_arguments(syntax, schema, following)
            case PythonArguments():
                return self._python_arguments()
            case QuotedArguments(quote):
                return self._quoted_object(quote, schema, schema, depth=0)

    # JSON

    def _json_call(self) -> Parser[tuple[Tool, dict[str, Any]]]:
        call = yield from self._json_object()
        tool = self._tool(call.get("name"))
        if not call.keys() & {"arguments", "parameters"} and call.keys() - {"name", "type", "id"}:
            raise MismatchError  # data that happens to have a name
        arguments = call.get("arguments", call.get("parameters"))
        if isinstance(arguments, str):
            arguments = json_value(arguments)
        if not isinstance(arguments, dict | None):
            raise MismatchError
        return tool, arguments or {}

    def _json_object(self) -> Parser[dict[str, Any]]:
        yield from self._cursor.expect("{")
        start = self._cursor.position - 1
        yield from self._skip_balanced(quotes='"', until="}")
        self._cursor.position += 1
        return json_value(self._text_since(start))

    def _skip_balanced(self, quotes: str, until: str) -> Parser[None]:
        """Go to the first of some characters that is in no string and no brackets."""
        cursor = self._cursor
        depth, open_quote, is_escaped = 0, None, False
        while character := (yield from cursor.peek()):
            if open_quote:
                open_quote = None if character == open_quote and not is_escaped else open_quote
                is_escaped = character == "\\" and not is_escaped
            elif character in until and depth == 0:
                return
            elif character in quotes:
                open_quote = character
            elif is_mark(character):
                break
            else:
                depth += (character in "([{") - (character in ")]}")
            cursor.position += 1
        raise MismatchError

    # Tags

    def _tagged_arguments(self, syntax: TaggedArguments, schema: Any, following: str) -> Parser[dict[str, Any]]:
        arguments: dict[str, Any] = {}
        while not (yield from self._cursor.foresee(self._cursor.expect(following, closes=True))):
            if syntax.string_pair:
                string = yield from self._cursor.attempt(self._tagged_pair(syntax.string_pair, following))
                key, text = string or (yield from self._tagged_pair(syntax.pair, following))
                arguments[key] = text if string else literal_value(text)
            else:
                key, text = yield from self._tagged_pair(syntax.pair, following)
                arguments[key] = untyped_value(text, property_schema(schema, key, schema), schema)
        return arguments

    def _tagged_pair(self, pair: str, following: str) -> Parser[tuple[str, str]]:
        cursor, tags = self._cursor, PairTags.of(pair)
        yield from cursor.expect(tags.before_key)
        key = yield from self._word(TAGGED_KEY)
        yield from cursor.expect(tags.before_value)
        start, end_tag = cursor.position, tags.after_value.strip()
        while True:  # nothing is escaped, so an end tag that no other tag follows is part of the value
            yield from cursor.skip_to(end_tag)
            text = self._text_since(start)
            cursor.position += len(end_tag)
            if (yield from cursor.foresee(cursor.expect(tags.before_key))):
                break
            if (yield from cursor.foresee(cursor.expect(following, closes=True))):
                break
        leading_space = tags.before_value[len(tags.before_value.rstrip()) :]
        trailing_space = tags.after_value.partition(end_tag)[0]
        return key, text.removeprefix(leading_space).removesuffix(trailing_space)

    # Python

    def _python_arguments(self) -> Parser[dict[str, Any]]:
        cursor, arguments = self._cursor, {}
        while not (yield from cursor.foresee(cursor.expect(")"))):
            cursor.check_patience()
            key = yield from self._python_keyword()
            literal = yield from cursor.attempt(self._python_literal())
            arguments[key] = literal[0] if literal else (yield from self._unescaped_string())
            yield from cursor.accept(",")
        return arguments

    def _python_keyword(self) -> Parser[str]:
        key = yield from self._word(PYTHON_KEY)
        yield from self._cursor.expect("=")
        return key

    def _python_literal(self) -> Parser[tuple[Any]]:
        """In a tuple, since None is a value too."""
        start = self._cursor.position
        yield from self._skip_balanced(quotes="'\"", until=",)")
        text = self._text_since(start)
        if not (yield from self._cursor.foresee(self._end_of_python_value())):
            raise MismatchError
        return (literal_value(text),)

    def _unescaped_string(self) -> Parser[str]:
        """LFM2's templates put a string between quotes as it is, so only what follows a quote tells the last one."""
        cursor = self._cursor
        yield from cursor.take_run(SPACE)
        if (quote := (yield from cursor.peek())) not in ("'", '"'):
            raise MismatchError
        cursor.position += 1
        start = cursor.position
        while True:
            yield from cursor.skip_to(quote)
            text = self._text_since(start)
            cursor.position += 1
            if (yield from cursor.foresee(self._end_of_python_value())):
                return text

    def _end_of_python_value(self) -> Parser[bool]:
        """Another keyword, the end of the list of calls, or another call."""
        cursor = self._cursor
        has_comma = yield from cursor.accept(",")
        if has_comma and (yield from cursor.attempt(self._python_keyword())):
            return True
        yield from cursor.expect(")")
        if (yield from cursor.accept("]")):
            return True
        yield from cursor.expect(",")
        yield from self._word(NAME)
        return (yield from cursor.expect("("))

    # Bare keys and special quotes

    def _quoted_object(self, quote: str, schema: Any, root: Any, depth: int) -> Parser[dict[str, Any]]:
        cursor, members = self._cursor, {}
        yield from cursor.expect("{")
        while not (yield from cursor.accept("}")):
            is_quoted = yield from cursor.accept(quote)
            key = yield from (self._quoted_text(quote) if is_quoted else self._word(BARE_KEY))
            yield from cursor.expect(":")
            members[key] = yield from self._quoted_value(quote, property_schema(schema, key, root), root, depth + 1)
            yield from cursor.accept(",")
        return members

    def _quoted_value(self, quote: str, schema: Any, root: Any, depth: int) -> Parser[Any]:
        cursor = self._cursor
        if depth > MAX_DEPTH:
            raise MismatchError
        if (yield from cursor.accept(quote)):
            return (yield from self._quoted_text(quote))
        if (yield from cursor.foresee(cursor.expect("{"))):
            return (yield from self._quoted_object(quote, schema, root, depth))
        if not (yield from cursor.accept("[")):
            return untyped_value((yield from self._word(BARE_VALUE)), schema, root)
        items = []
        while not (yield from cursor.accept("]")):
            items.append((yield from self._quoted_value(quote, None, root, depth + 1)))
            yield from cursor.accept(",")
        return items

    def _quoted_text(self, quote: str) -> Parser[str]:
        start = self._cursor.position
        yield from self._cursor.skip_to(quote)
        text = self._text_since(start)
        self._cursor.position += len(quote)
        return text
