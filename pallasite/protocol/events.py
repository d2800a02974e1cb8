"""A streamed response, as server-sent events."""

import json
from collections.abc import Iterable
from typing import Any

from pallasite.protocol.calls import Call
from pallasite.protocol.errors import ApiError
from pallasite.runtime.requests.outputs import CompletionOutput

DONE = "data: [DONE]\n\n"

# Escaping all but ASCII keeps line separators such as U+2028, at which some clients split, out of the stream.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Events:
    """This runs for every token, so all that the chunks share is rendered once."""

    def __init__(self, call: Call) -> None:
        self._call, self._choices, self._generated = call, call.choices(streamed=True), 0
        self.has_slow_chunks = call.has_many_numbers and call.echoes
        self._num_reasoning_tokens = 0
        self._options = call.body.stream_options
        self._opening = f'data: {to_json(call.envelope(streamed=True))[:-1]},"choices":['
        self._closing = '],"usage":null}\n\n' if self._options.include_usage else "]}\n\n"

    def chunks(self, pieces: Iterable[tuple[int, CompletionOutput]]) -> str:
        parts = []
        for index, piece in pieces:
            self._generated += len(piece.token_ids)
            self._num_reasoning_tokens += piece.num_reasoning_tokens
            closing = self._usage() if self._options.continuous_usage_stats else self._closing
            parts += [self._opening, to_json(self._choices[index].write(piece)), closing]
        return "".join(parts)

    def end(self) -> str:
        return self._opening + self._usage() + DONE if self._options.include_usage else DONE

    def failure(self, error: ApiError) -> str:
        return f"data: {to_json(error.body())}\n\n{DONE}"

    def _usage(self) -> str:
        return f'],"usage":{to_json(self._call.usage(self._generated, self._num_reasoning_tokens))}}}\n\n'


def whole_json(response: dict[str, Any]) -> str:
    """A choice, an item or an embedding at a time, since no other thread runs while the encoder does."""
    [name] = response.keys() & {"choices", "output", "data"}
    entries = ",".join([to_json(entry) for entry in response.pop(name)])
    return f'{to_json(response)[:-1]},"{name}":[{entries}]}}'
