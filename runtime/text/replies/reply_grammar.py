"""The grammar of a whole reply: free reasoning, and then well-formed calls or the answer."""

import json
from collections.abc import Mapping

from pallasite.runtime.text.replies.argument_grammar import ArgumentGrammar, Schema
from pallasite.runtime.text.replies.cursor import words_of
from pallasite.runtime.text.replies.formats import CallSyntax, parts_of
from pallasite.runtime.text.replies.lark_rules import ANY_TEXT, LarkRules, lacking, quoted
from pallasite.runtime.text.replies.markers import is_mark, split_at_marks
from pallasite.runtime.text.replies.syntax import ExpectedReply, Start, first_text

ANSWER_RULE = "answer"
BLANK_LINES = r"/\n{1,2}/?"  # with any whitespace, a model could fill its whole budget with it
CALL_ID = "/[A-Za-z0-9]{9}/"


def closed_schema(parameters: Schema) -> Schema:
    """A function takes an object, and no arguments but those that it lists, unless it says otherwise."""
    is_combined = parameters.keys() & {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}
    lists_all = "properties" in parameters and not is_combined and _lists_the_required(parameters)
    return {"type": "object"} | ({"additionalProperties": False} if lists_all else {}) | parameters


def _lists_the_required(schema: Schema) -> bool:
    required, properties = schema.get("required", []), schema["properties"]
    return (
        isinstance(required, list) and isinstance(properties, dict) and all(str(key) in properties for key in required)
    )


class ReplyGrammar:
    """If the answer has a shape, the caller adds a rule for it to `lark`, with the name `ANSWER_RULE`."""

    def __init__(self, expected: ExpectedReply, schemas: Mapping[str, Schema], answer_has_shape: bool) -> None:
        """`schemas` has each tool's, as llguidance compiles it."""
        self._expected = expected
        self._rules = LarkRules(expected.syntax.markers)
        self._syntaxes = expected.syntax.calls if schemas else ()
        self._arguments = {name: ArgumentGrammar(self._rules, schema) for name, schema in schemas.items()}

        endings = [self._rules.literal(_first_word(each)) + " " + self._rest_of_calls(each) for each in self._syntaxes]
        if not expected.tool_use.required:
            endings = self._free_endings() if not answer_has_shape else [*endings, self._answer(ANSWER_RULE)]
        self.lark = self._rules.source(f"{self._reasoning()} {self._rules.rule(*endings)}")

    def unenforced_keywords(self, tool_name: str) -> set[str]:
        return self._arguments[tool_name].unenforced_keywords

    def _reasoning(self) -> str:
        thinking, rules = self._expected.syntax.reasoning, self._rules
        if thinking is None or self._expected.start is Start.ANSWERING:
            return ""
        rest = f"{rules.text_until(thinking.closing)} {rules.literal(thinking.next_message) or BLANK_LINES}"
        if self._expected.start is Start.THINKING:
            return rest
        return f"({BLANK_LINES} {rules.literal(thinking.opening)} {rest})?"

    def _answer(self, expression: str) -> str:
        thinking = self._expected.syntax.reasoning
        needs_header = thinking is not None and self._expected.start is not Start.ANSWERING
        return f"{self._rules.literal(thinking.answer_opening) if thinking and needs_header else ''} {expression}"

    def _free_endings(self) -> list[str]:
        """Any text, in which whatever begins like a call is one."""
        conditions = []
        for syntax in self._syntaxes:
            word = _first_word(syntax)
            if not any(map(is_mark, word)):
                conditions.append(rf"~(/\s*/ {quoted(word)} {ANY_TEXT})" if syntax.begins_message else lacking(word))
        endings = [self._answer(self._rules.terminal(" & ".join([ANY_TEXT, *conditions])))]
        for syntax in self._syntaxes:
            word = _first_word(syntax)
            head = self._rules.literal(word) if syntax.begins_message else self._rules.text_until(word, *conditions)
            endings.append(f"{head} {self._rest_of_calls(syntax)}")
        return endings

    def _rest_of_calls(self, syntax: CallSyntax) -> str:
        """A run of calls, but for its first word."""
        rules, pattern = self._rules, _spelled_out(syntax)
        repeats = syntax.repeats and self._expected.tool_use.parallel
        first = self._any_call(syntax, (syntax.opening + pattern).removeprefix(_first_word(syntax)))
        more = f"({self._any_call(syntax, syntax.separator + pattern)})*" if repeats else ""
        return rules.rule(f"{first} {more} {rules.literal(syntax.closing)}")

    def _any_call(self, syntax: CallSyntax, pattern: str) -> str:
        calls = []
        for name, arguments in self._arguments.items():
            fields = {"$arguments": arguments.expression(syntax.arguments), "$id": CALL_ID}
            parts = parts_of(pattern.replace("$name", name))
            calls.append(" ".join(fields[part] if part in fields else self._rules.literal(part) for part in parts))
        return self._rules.rule(*calls)


def _spelled_out(syntax: CallSyntax) -> str:
    return syntax.call.replace("$json", f'{{"name": "$name", {json.dumps(syntax.arguments_key)}: $arguments}}')


def _first_word(syntax: CallSyntax) -> str:
    """What commits a model to a call: the first marker token with any text that touches it, or else the first word."""
    text = first_text(syntax)
    if text == "{":
        return '{"name":'
    pieces = split_at_marks(text)
    if len(pieces) > 1 and len(pieces[0].split()) == 1 and not is_mark(pieces[0]):
        return pieces[0] + pieces[1]
    word = words_of(text)[0]
    return text[: text.index(word) + len(word)]
