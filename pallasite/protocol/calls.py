"""One call to a generating endpoint: its engine requests, and its response."""

import reprlib
import time
import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pallasite.model.errors import RequestError
from pallasite.protocol import settings
from pallasite.protocol.bodies import ChatBody, CompletionBody
from pallasite.protocol.choices import ChatChoice, Choice, TextChoice
from pallasite.protocol.errors import ApiError
from pallasite.runtime.request import Request

if TYPE_CHECKING:
    from pallasite.runtime.engine import Engine

COMPLETIONS_URL, CHAT_URL = "/v1/completions", "/v1/chat/completions"
INPUT_FIELDS = {COMPLETIONS_URL: "prompt", CHAT_URL: "messages"}
# Each of the n choices repeats its prompt's logprobs at no cost in steps, so nothing else bounds the response.
MAX_REPEATED_LOGPROBS = 100_000


class Call:
    """Add its `requests` to the engine. Once they have finished, `response` is the answer."""

    def __init__(self, body: CompletionBody | ChatBody, model: str, requests: list[Request]) -> None:
        self.body, self.requests = body, requests
        self._chat, self.echoes = isinstance(body, ChatBody), isinstance(body, CompletionBody) and body.echo
        self.has_logprobs = requests[0].samples[0].params.logprobs is not None
        self._model, self._created = model, int(time.time())
        self.id = f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}"

    def response(self) -> dict[str, Any]:
        """Raises an `ApiError` if a request failed while it ran."""
        samples = [sample for request in self.requests for sample in request.samples]
        if error := next((sample.error for sample in samples if sample.error), None):
            raise ApiError.of(error)
        choices = [choice.write(sample.output()) for choice, sample in zip(self.choices(False), samples, strict=True)]
        usage = self.usage(sum(sample.generated for sample in samples))
        return self.envelope(False) | {"choices": choices, "usage": usage}

    def envelope(self, streamed: bool) -> dict[str, Any]:
        kind = "text_completion" if not self._chat else "chat.completion.chunk" if streamed else "chat.completion"
        return {"id": self.id, "object": kind, "created": self._created, "model": self._model}

    def choices(self, streamed: bool) -> list[Choice]:
        kind = ChatChoice if self._chat else TextChoice
        owners = [request for request in self.requests for _ in request.samples]
        return [kind(index, request, self.echoes, streamed) for index, request in enumerate(owners)]

    def usage(self, generated: int) -> dict[str, Any]:
        read = sum(len(request.prompt_token_ids) for request in self.requests)
        cached = sum(request.samples[0].cached_tokens or 0 for request in self.requests)
        counts = {"prompt_tokens": read, "completion_tokens": generated, "total_tokens": read + generated}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}


def prepare(engine: "Engine", url: str, body: Any, model_names: Sequence[str] | None) -> Call:
    """Check a body and tokenize it, or raise an `ApiError`. With `model_names=None`, any model name is accepted."""
    if url not in (COMPLETIONS_URL, CHAT_URL):
        raise ApiError(f"the url {reprlib.repr(url)} is not supported; use {COMPLETIONS_URL} or {CHAT_URL}", 404, "url")
    for other, field in INPUT_FIELDS.items():
        if other != url and isinstance(body, dict) and body.get(field):
            raise ApiError(f"{url} takes {INPUT_FIELDS[url]}, not {field}; send this to {other}", param=field)
    checked = ChatBody.read(body) if url == CHAT_URL else CompletionBody.read(body)
    model = settings.model_name(checked.model, model_names)
    try:
        return Call(checked, model, _requests(engine, checked))
    except RequestError as error:
        raise ApiError(str(error), param=_body_field(checked, error.param)) from None


def _body_field(body: CompletionBody | ChatBody, setting: str | None) -> str | None:
    """The field of the body that became the engine's `setting`."""
    if setting == "structured_outputs" and not body.structured_outputs:
        return "response_format"
    if isinstance(body, ChatBody) and setting == "prompt":
        return "messages"
    if isinstance(body, ChatBody) and setting == "max_tokens" and body.max_completion_tokens is not None:
        return "max_completion_tokens"
    return setting if setting in type(body).model_fields else None


def _requests(engine: "Engine", body: CompletionBody | ChatBody) -> list[Request]:
    if isinstance(body, ChatBody):
        params = settings.chat_params(body)
        return [engine.request(settings.chat_prompt(engine.admission, body.messages, body), params, "the conversation")]
    params, prompts = settings.completion_params(body), settings.completion_prompts(engine.admission, body)
    names = ["the prompt"] if len(prompts) == 1 else [f"prompt {index}" for index in range(len(prompts))]
    requests = [engine.request(prompt, params, name) for prompt, name in zip(prompts, names, strict=True)]
    if params.prompt_logprobs is not None:
        repeats = (body.n - 1) * (params.prompt_logprobs + 1) * sum(len(each.prompt_token_ids) for each in requests)
        if repeats > MAX_REPEATED_LOGPROBS:
            counts = f"{repeats:,} of the prompt's logprobs, and the limit is {MAX_REPEATED_LOGPROBS:,}"
            raise ApiError(f"with echo, the n choices would repeat {counts}; lower n", param="n")
    return requests
