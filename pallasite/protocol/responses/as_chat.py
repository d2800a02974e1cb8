"""The chat that a Responses body stands for."""

import reprlib
from collections.abc import Sequence
from typing import Any

from pallasite.protocol.errors import ApiError
from pallasite.protocol.responses.body import (
    ChatFields,
    FunctionCallItem,
    FunctionOutputItem,
    FunctionTool,
    InputItem,
    MessageItem,
    ReasoningItem,
    ResponsesBody,
    TextFormat,
    TextPart,
)

INCLUDE_LOGPROBS = "message.output_text.logprobs"
# From a chat's field to the one that it was made of.
ORIGINAL_FIELDS = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}

Message = dict[str, Any]


def chat_body(body: ResponsesBody) -> dict[str, Any]:
    items = [MessageItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    instructions = [MessageItem(role="system", content=body.instructions)] if body.instructions else []
    same = {name: getattr(body, name) for name in ChatFields.model_fields}
    return same | {
        "messages": _messages([*instructions, *items]),
        "max_tokens": body.max_output_tokens,
        "tools": [_tool(tool) for tool in body.tools] or None,
        "tool_choice": _tool_choice(body.tool_choice),
        "response_format": _response_format(body.text.format),
        "reasoning_effort": body.reasoning.effort,
        "include_reasoning": True,
        "logprobs": INCLUDE_LOGPROBS in body.include or body.top_logprobs > 0,
        "top_logprobs": body.top_logprobs,
    }


def _messages(items: Sequence[InputItem]) -> list[Message]:
    """The reasoning, text and calls of one turn are items of their own, but one message."""
    messages: list[Message] = []
    call_ids = set[str]()
    for item in items:
        match item:
            case ReasoningItem():
                if text := _text(item.content or item.summary, "\n\n"):
                    _assistant_turn(messages, adds_call=False)["reasoning"] += text
            case MessageItem(role="assistant"):
                _assistant_turn(messages, adds_call=False)["content"] += _text(item.content, "")
            case FunctionCallItem():
                call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                _assistant_turn(messages, adds_call=True)["tool_calls"].append(call)
                call_ids.add(item.call_id)
            case FunctionOutputItem():
                if item.call_id not in call_ids:
                    problem = f"no function_call with the call_id {reprlib.repr(item.call_id)} comes before its output"
                    raise ApiError(f"{problem}; send the call too", param="input")
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output, "\n")})
            case MessageItem(role="user"):
                messages.append({"role": "user", "content": _text(item.content, "\n")})
            case MessageItem() if messages and messages[-1]["role"] == "system":  # many templates take only one
                messages[-1]["content"] += "\n\n" + _text(item.content, "\n")
            case MessageItem():
                messages.append({"role": "system", "content": _text(item.content, "\n")})
    if not messages:
        raise ApiError("input has only empty reasoning; add a message", param="input")
    return messages


def _assistant_turn(messages: list[Message], adds_call: bool) -> Message:
    """The last message if the next item goes on with it, and otherwise a new one."""
    last = messages[-1] if messages else {}
    goes_on = last.get("role") == "assistant" and (adds_call or last["tool_calls"] or not last["content"])
    if not goes_on:
        messages.append({"role": "assistant", "content": "", "reasoning": "", "tool_calls": []})
    return messages[-1]


def _text(content: str | Sequence[TextPart], separator: str) -> str:
    return content if isinstance(content, str) else separator.join(part.text for part in content)


def _tool(tool: FunctionTool) -> dict[str, Any]:
    return {"type": "function", "function": tool.model_dump(exclude={"type"}, exclude_none=True)}


def _tool_choice(choice: Any) -> Any:
    match choice:
        case "none" | "auto" | "required":
            return choice
        case {"type": "function", "name": str(name)}:
            return {"type": "function", "function": {"name": name}}
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(_tool_choice, tools))}}
    forms = "'none', 'auto', 'required' or {'type': 'function', 'name': ...}"
    raise ApiError(f"tool_choice is {reprlib.repr(choice)}, but must be {forms}", param="tool_choice")


def _response_format(format: TextFormat) -> dict[str, Any]:
    if format.type != "json_schema":
        return {"type": format.type}
    if format.schema_ is None:
        raise ApiError("text.format.schema is missing; add it", param="text.format.schema")
    return {"type": "json_schema", "json_schema": {"schema": format.schema_, "strict": format.strict}}
