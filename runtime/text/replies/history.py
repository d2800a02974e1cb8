"""Earlier calls, results and reasoning, from OpenAI's form to the one that a model's template reads."""

import dataclasses
import hashlib
import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from pallasite.model.errors import RequestError
from pallasite.runtime.text.message_content import Message
from pallasite.runtime.text.replies.formats import ToolFormat
from pallasite.runtime.text.replies.recognition import TemplateHabits
from pallasite.runtime.text.replies.tools import ToolCall
from pallasite.runtime.text.replies.writer import WrittenCall, write_calls

CALL_EXAMPLE = "{'id': ..., 'type': 'function', 'function': {'name': ..., 'arguments': '{...}'}}"
REASONING_KEYS = "reasoning", "reasoning_content", "thinking"


def is_about_tools(message: Message) -> bool:
    return "tool_calls" in message or message["role"] == "tool"


def with_parsed_calls(messages: Sequence[Message]) -> list[Message]:
    """Each call as a dict whose arguments are a dict, as in transformers, and each result with its tool's name."""
    names: dict[Any, str] = {}
    parsed: list[Message] = []
    for index, message in enumerate(messages):
        message = dict(message)
        if calls := message.get("tool_calls"):
            if not isinstance(calls, list | tuple):
                raise RequestError(f"messages[{index}].tool_calls must be a list of {CALL_EXAMPLE}", param="messages")
            message["tool_calls"] = [
                _parsed(call, f"messages[{index}].tool_calls[{at}]") for at, call in enumerate(calls)
            ]
            names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
        else:
            message.pop("tool_calls", None)  # templates ask whether the key is there
        if message["role"] == "tool" and (name := names.get(str(message.get("tool_call_id")))):
            message.setdefault("name", name)
        parsed.append(message)
    return parsed


def with_reasoning_keys(message: Message) -> Message:
    """Templates read earlier reasoning under three names."""
    if not (reasoning := message.get("reasoning") or message.get("reasoning_content")):
        return message
    keys = dict.fromkeys(REASONING_KEYS, reasoning)
    if message.get("tool_calls") and message.get("content"):
        del keys["thinking"]  # gpt-oss's template refuses all three together
    return keys | {key: value for key, value in message.items() if value or key not in keys}


def fitted_to_template(messages: Sequence[Message], format: ToolFormat, habits: TemplateHabits) -> list[Message]:
    if format.id_length:
        messages = [_with_short_ids(message, format.id_length) for message in messages]
    if habits.writes_calls and not habits.writes_several_calls:
        messages = _one_call_a_turn(messages)
    return [_fitted_calls(message, format, habits) if "tool_calls" in message else message for message in messages]


def with_tool_list(messages: Sequence[Message], tools: Sequence[Any], format: ToolFormat) -> list[Message]:
    """For a template that lists no tools: they go at the end of the system message."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = write_calls(format.syntaxes[0], [WrittenCall("tool_name", {"argument_name": "value"}, "a1b2c3d4e")])
    text = f"## Tools\n\nYou can call these tools:\n\n{listing}\n\nTo call one, write exactly this form:\n\n{example}"
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [{**messages[0], "content": f"{text_of(messages[0])}\n\n{text}"}, *messages[1:]]


def _parsed(call: Any, place: str) -> dict[str, Any]:
    match dataclasses.asdict(call) if isinstance(call, ToolCall) else call:
        case {"function": {"name": str(name)} as function} as fields:
            arguments = function.get("arguments") or {}
        case {"name": str(name)} as fields:  # transformers also takes the function alone
            arguments = fields.get("arguments") or {}
        case _:
            raise RequestError(f"{place} is {reprlib.repr(call)}, but must look like {CALL_EXAMPLE}", param="messages")
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, Mapping):
        message = f"{place} has the arguments {reprlib.repr(arguments)}, but they must be a JSON object"
        raise RequestError(message, param="messages")
    return {
        **fields,
        "id": str(fields.get("id") or ""),
        "type": "function",
        "function": {"name": name, "arguments": parsed},
    }


def _with_short_ids(message: Message, length: int) -> Message:
    def short(id: str) -> str:
        is_fit = len(id) == length and id.isascii() and id.isalnum()
        return id if is_fit else hashlib.sha256(ascii(id).encode()).hexdigest()[:length]

    if "tool_calls" in message:
        return {**message, "tool_calls": [{**call, "id": short(call["id"])} for call in message["tool_calls"]]}
    return (
        {**message, "tool_call_id": short(str(message.get("tool_call_id") or ""))}
        if message["role"] == "tool"
        else message
    )


def _one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """A turn with several calls becomes several turns, each followed by its result."""
    remaining, turns = list(reversed(messages)), []
    while remaining:
        message = remaining.pop()
        if len(message.get("tool_calls", ())) < 2:
            turns.append(message)
            continue
        results = []
        while remaining and remaining[-1]["role"] == "tool":
            results.append(remaining.pop())
        places = {call["id"]: place for place, call in enumerate(message["tool_calls"])}
        results.sort(key=lambda result: places.get(str(result.get("tool_call_id")), len(places)))
        for place, call in enumerate(message["tool_calls"]):
            turns.append({**(message if place == 0 else {"role": "assistant"}), "tool_calls": [call]})
            turns += results[place : place + 1]
        turns += results[len(message["tool_calls"]) :]
    return turns


def _fitted_calls(message: Message, format: ToolFormat, habits: TemplateHabits) -> Message:
    calls = message["tool_calls"]
    if not habits.writes_calls:
        written = [WrittenCall(call["function"]["name"], call["function"]["arguments"], call["id"]) for call in calls]
        text = "\n".join(filter(None, [text_of(message), write_calls(format.syntaxes[0], written)]))
        return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": text}
    if habits.puts_content_after_results and text_of(message):
        # There it would pass for the final answer, and end the turn that the model is to go on with.
        thought = "\n".join(filter(None, [message.get("reasoning"), text_of(message)]))
        message = {**message, **dict.fromkeys(REASONING_KEYS, thought), "content": ""}
    if habits.takes_arguments_as_text:
        calls = [{**call, "function": _with_text_arguments(call["function"])} for call in calls]
    # A template that asks for a null content takes any other to mean that there are no calls.
    content = None if habits.empty_content is None else message.get("content") or ""
    return {**message, "content": content, "tool_calls": calls}


def _with_text_arguments(function: Mapping[str, Any]) -> dict[str, Any]:
    return {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)
