"""Finding out how a model writes calls and reasoning, and what its template does with tools.

A template's source does not tell. So it renders a sample call, and the format is the one whose reader gives it back.
"""

import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace

from pallasite.model.errors import RequestError
from pallasite.runtime.text.chat_template import Render
from pallasite.runtime.text.message_content import Message
from pallasite.runtime.text.replies.formats import REASONING_FORMATS, TOOL_FORMATS, ToolFormat
from pallasite.runtime.text.replies.reader import ReplyReader
from pallasite.runtime.text.replies.syntax import ExpectedReply, ReplySyntax, first_text
from pallasite.runtime.text.replies.tools import Tool, ToolUse
from pallasite.runtime.text.replies.writer import WrittenCall, write_calls

# Digits pass unchanged through a template's filters.
QUESTION, FIRST_VALUE, SECOND_VALUE = "6194075318", "7305186429", "8416297530"
CONTENT, RESULT = "9527308641", "5083964207"
SAMPLE_TOOL = Tool("sample_tool", {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}})


@dataclass(frozen=True)
class TemplateHabits:
    lists_tools: bool
    writes_calls: bool = False
    writes_several_calls: bool = False  # of one message
    puts_content_after_results: bool = False
    takes_arguments_as_text: bool = False
    empty_content: str | None = ""  # what it needs as the content of a message that has only calls


def study_template(render: Render) -> TemplateHabits:
    lists_tools = SAMPLE_TOOL.name in _rendered(render, [])
    for as_text, empty_content in itertools.product((False, True), ("", None)):
        habits = TemplateHabits(
            lists_tools, writes_calls=True, takes_arguments_as_text=as_text, empty_content=empty_content
        )
        (message,) = turn = _turn(habits, [FIRST_VALUE])
        if FIRST_VALUE in _rendered(render, turn):
            result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": RESULT}
            after_result = _rendered(render, [{**message, "content": CONTENT}, result]).partition(RESULT)[2]
            several = SECOND_VALUE in _rendered(render, _turn(habits, [FIRST_VALUE, SECOND_VALUE]))
            return replace(habits, writes_several_calls=several, puts_content_after_results=CONTENT in after_result)
    return TemplateHabits(lists_tools)


def recognize_tool_format(render: Render, habits: TemplateHabits, tokens: Mapping[str, int]) -> str | None:
    if habits.writes_calls:
        prompt = _rendered(render, []).partition(QUESTION)[2]
        reply = _rendered(render, _turn(habits, [FIRST_VALUE])).partition(QUESTION)[2].removeprefix(prompt)
        readers = [name for name, format in TOOL_FORMATS.items() if _reads_the_call(format, reply)]
        # Formats that differ only in whitespace read each other's calls.
        sample = [WrittenCall(SAMPLE_TOOL.name, {"key": FIRST_VALUE}, FIRST_VALUE[:9])]
        exact = [name for name in readers if write_calls(TOOL_FORMATS[name].syntaxes[0], sample) in reply]
        return next(iter(exact + readers), None)
    if not habits.lists_tools:
        return None
    # The template leaves calls to the content. Its instructions, or else the vocabulary, have the opening marker.
    instructions = _rendered(render, [])
    openings = {name: first_text(format.syntaxes[0]).split()[0].rstrip("[") for name, format in TOOL_FORMATS.items()}
    named = [name for name, opening in openings.items() if opening != "{" and opening in instructions]
    in_vocabulary = [name for name, opening in openings.items() if opening in tokens]
    return next(iter(named + in_vocabulary), None)


def recognize_reasoning_format(template_source: str, tokens: Mapping[str, int]) -> str | None:
    for name, format in REASONING_FORMATS.items():
        if format.opening.strip() in template_source:
            return name
    return next(
        (name for name, each in REASONING_FORMATS.items() if each.opening in tokens and each.closing in tokens), None
    )


def _turn(habits: TemplateHabits, values: list[str]) -> list[Message]:
    calls = []
    for value in values:
        arguments = json.dumps({"key": value}) if habits.takes_arguments_as_text else {"key": value}
        calls.append(
            {"id": value[:9], "type": "function", "function": {"name": SAMPLE_TOOL.name, "arguments": arguments}}
        )
    return [{"role": "assistant", "content": habits.empty_content, "tool_calls": calls}]


def _rendered(render: Render, turn: list[Message]) -> str:
    """A question and the turn that follows it, or the prompt for that. Nothing, if the template refuses."""
    try:
        return render([{"role": "user", "content": QUESTION}, *turn], not turn, {"tools": [SAMPLE_TOOL.for_template()]})
    except RequestError:
        return ""


def _reads_the_call(format: ToolFormat, reply: str) -> bool:
    reader = ReplyReader(ExpectedReply(ReplySyntax.of(format, None, {}), ToolUse({SAMPLE_TOOL.name: SAMPLE_TOOL})))
    reader.finish(reply, was_cut_off=False)
    return [json.loads(call.function.arguments) for call in reader.tool_calls] == [{"key": FIRST_VALUE}]
