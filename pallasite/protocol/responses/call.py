"""One call to /v1/responses: its engine request, and its response, whole or as events."""

import time
import uuid
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from pallasite.protocol import calls
from pallasite.protocol.errors import ApiError
from pallasite.protocol.events import to_json
from pallasite.protocol.responses.as_chat import ORIGINAL_FIELDS, chat_body
from pallasite.protocol.responses.body import ResponsesBody
from pallasite.protocol.responses.output import Json, OutputItems
from pallasite.protocol.settings import NamedAdapters
from pallasite.runtime.requests.outputs import CompletionOutput

if TYPE_CHECKING:
    from pallasite.runtime.engine import Engine

RESPONSES_URL = "/v1/responses"
# A response repeats these fields of its body.
REPEATED_FIELDS = {
    *("instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls", "top_logprobs"),
    *("reasoning", "truncation", "metadata", "prompt_cache_key", "safety_identifier", "user"),
}


class ResponsesCall:
    def __init__(self, body: ResponsesBody, chat: calls.Call) -> None:
        self.requests = chat.requests
        self.streamed = body.stream
        self.has_many_numbers = chat.has_many_numbers
        [self.request] = chat.requests
        self._unchanging = body.model_dump(include=REPEATED_FIELDS) | {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": chat.model,
            "temperature": self.request.params.temperature,
            "top_p": self.request.params.top_p,
            "text": body.text.model_dump(by_alias=True, exclude_none=True),
            "store": False,
            "background": False,
            "previous_response_id": None,
        }

    def response(self) -> Json:
        """Raises an `ApiError` if the request failed while it ran."""
        if error := self.request.error:
            raise ApiError.of(error)
        output = OutputItems(self.request)
        output.add(self.request.completions[0].output())
        return self.finished(output)

    def in_progress(self) -> Json:
        blank = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        return self._unchanging | blank | {"status": "in_progress", "output": []}

    def finished(self, output: OutputItems) -> Json:
        response = self.in_progress() | {"output": output.items, "usage": self._usage(output)}
        if output.finish_reason == "length":
            return response | {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response | {"status": "completed", "completed_at": int(time.time())}

    def failed(self, output: OutputItems, error: ApiError) -> Json:
        described = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        return self.in_progress() | {"status": "failed", "output": output.items, "error": described}

    def _usage(self, output: OutputItems) -> Json:
        num_read = len(self.request.prompt_token_ids)
        return {
            "input_tokens": num_read,
            "input_tokens_details": {"cached_tokens": self.request.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": output.num_tokens,
            "output_tokens_details": {"reasoning_tokens": output.num_reasoning_tokens},
            "total_tokens": num_read + output.num_tokens,
        }


class ResponsesEvents:
    """The opening events go out with the first token, which load generators take the first chunk for."""

    has_slow_chunks = False

    def __init__(self, call: ResponsesCall) -> None:
        self._call = call
        self._unsent: list[str] = []
        self._sequence_number = 0
        self._output = OutputItems(call.request, self._emit)
        self._emit("response.created", {"response": call.in_progress()})
        self._emit("response.in_progress", {"response": call.in_progress()})

    def chunks(self, pieces: Iterable[tuple[int, CompletionOutput]]) -> str:
        for _, piece in pieces:
            self._output.add(piece)
        return self._take_unsent()

    def end(self) -> str:
        response = self._call.finished(self._output)
        self._emit(f"response.{response['status']}", {"response": response})
        return self._take_unsent()

    def failure(self, error: ApiError) -> str:
        """The SDK raises only if an event has an `error`, though its type for this one has the fields at the top."""
        self._emit("error", {"code": error.code, "message": str(error), "param": error.param} | error.body())
        self._output.close("incomplete")
        self._emit("response.failed", {"response": self._call.failed(self._output, error)})
        return self._take_unsent()

    def _emit(self, type: str, fields: Json) -> None:
        event = {"type": type, "sequence_number": self._sequence_number, **fields}
        self._unsent.append(f"event: {type}\ndata: {to_json(event)}\n\n")
        self._sequence_number += 1

    def _take_unsent(self) -> str:
        text = "".join(self._unsent)
        self._unsent.clear()
        return text


def prepare(engine: "Engine", body: Any, model_names: Sequence[str] | None, adapters: NamedAdapters) -> ResponsesCall:
    checked = ResponsesBody.read(body)
    as_chat = chat_body(checked)
    try:
        return ResponsesCall(checked, calls.prepare(engine, calls.CHAT_URL, as_chat, model_names, adapters))
    except ApiError as error:
        message = str(error).replace("max_tokens", "max_output_tokens") if error.param != "tools" else str(error)
        raise ApiError(message, error.status, ORIGINAL_FIELDS.get(error.param or "", error.param), error.code) from None
