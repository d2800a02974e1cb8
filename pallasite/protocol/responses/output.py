"""A response's output items, built piece by piece, with an event for each change."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pallasite.protocol import logprobs
from pallasite.runtime.requests.outputs import CompletionOutput
from pallasite.runtime.requests.request import Request
from pallasite.runtime.text.replies.tools import ToolCall

Json = dict[str, Any]
Emit = Callable[[str, Json], None]  # takes an event's type and its fields


@dataclass
class OpenText:
    """A message or a reasoning item whose text is still growing."""

    is_message: bool
    id: str
    text: str = ""
    logprobs: list[Json] = field(default_factory=list)

    @property
    def part_type(self) -> str:
        return "output_text" if self.is_message else "reasoning_text"

    def part(self) -> Json:
        own: Json = {"annotations": [], "logprobs": self.logprobs} if self.is_message else {}
        return {"type": self.part_type, "text": self.text, **own}

    def item(self, status: str, content: list[Json]) -> Json:
        own = {"type": "message", "role": "assistant"} if self.is_message else {"type": "reasoning", "summary": []}
        return {"id": self.id, **own, "status": status, "content": content}


class OutputItems:
    """One item is open at a time, since clients expect each item's events together."""

    def __init__(self, request: Request, emit: Emit = lambda type, fields: None) -> None:
        self.items: list[Json] = []  # those that are done
        self.num_tokens = 0
        self.num_reasoning_tokens = 0
        self.finish_reason: str | None = None
        self._request = request
        self._emit = emit
        self._open: OpenText | None = None
        self._unsent_logprobs: list[Json] = []  # of tokens that have added no text to a message

    def add(self, piece: CompletionOutput) -> None:
        self.num_tokens += len(piece.token_ids)
        self.num_reasoning_tokens += piece.num_reasoning_tokens
        self.finish_reason = piece.finish_reason
        if piece.logprobs is not None:
            count = self._request.params.logprobs or 0
            scores = logprobs.for_chat(self._request.tokenizer, piece.token_ids, piece.logprobs, count)
            self._unsent_logprobs += scores["content"]

        if piece.reasoning:
            self._add_text(self._opened(is_message=False), piece.reasoning)
        if piece.text:
            self._add_text(self._opened(is_message=True), piece.text)
        for call in piece.tool_calls:
            self._add_call(call)
        if piece.finish_reason == "stop":  # a finished reply has a message, even if it is empty
            self._opened(is_message=True)
        if piece.finish_reason:
            self.close("incomplete" if piece.finish_reason == "length" else "completed")

    def close(self, status: str) -> None:
        """End the open item, if there is one."""
        if (text := self._open) is None:
            return
        if text.is_message and self._unsent_logprobs:
            self._add_text(text, "")
        scores = {"logprobs": text.logprobs} if text.is_message else {}
        self._emit_for_part(text, f"response.{text.part_type}.done", text=text.text, **scores)
        self._emit_for_part(text, "response.content_part.done", part=text.part())
        self._end_item(text.item(status, [text.part()]))
        self._open = None

    def _opened(self, is_message: bool) -> OpenText:
        if self._open and self._open.is_message == is_message:
            return self._open
        self.close("completed")
        self._open = text = OpenText(is_message, _new_id("msg" if is_message else "rs"))
        self._begin_item(text.item("in_progress", []))
        self._emit_for_part(text, "response.content_part.added", part=text.part())
        return text

    def _add_text(self, text: OpenText, delta: str) -> None:
        text.text += delta
        scores = {}
        if text.is_message:
            scores = {"logprobs": self._unsent_logprobs}
            text.logprobs += self._unsent_logprobs
            self._unsent_logprobs = []
        self._emit_for_part(text, f"response.{text.part_type}.delta", delta=delta, **scores)

    def _add_call(self, call: ToolCall) -> None:
        """A call arrives only when it is whole, so its arguments are one delta."""
        self.close("completed")
        name, arguments = call.function.name, call.function.arguments
        item = {"id": _new_id("fc"), "type": "function_call", "call_id": call.id, "name": name}
        place = {"item_id": item["id"], "output_index": len(self.items)}
        self._begin_item(item | {"status": "in_progress", "arguments": ""})
        self._emit("response.function_call_arguments.delta", place | {"delta": arguments})
        self._emit("response.function_call_arguments.done", place | {"name": name, "arguments": arguments})
        self._end_item(item | {"status": "completed", "arguments": arguments})

    def _begin_item(self, item: Json) -> None:
        self._emit("response.output_item.added", {"output_index": len(self.items), "item": item})

    def _end_item(self, item: Json) -> None:
        self._emit("response.output_item.done", {"output_index": len(self.items), "item": item})
        self.items.append(item)

    def _emit_for_part(self, owner: OpenText, type: str, **fields: Any) -> None:
        self._emit(type, {"item_id": owner.id, "output_index": len(self.items), "content_index": 0, **fields})


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
