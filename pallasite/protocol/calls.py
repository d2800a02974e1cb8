"""One call for a completion or a chat: its engine requests, and its response."""

import time
import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from pallasite.model.errors import RequestError
from pallasite.protocol import settings
from pallasite.protocol.bodies import ChatBody, CompletionBody
from pallasite.protocol.choices import ChatChoice, Choice, ReplyChoice, TextChoice
from pallasite.protocol.errors import ApiError
from pallasite.protocol.settings import NamedAdapters
from pallasite.runtime.requests.request import Request

if TYPE_CHECKING:
    from pallasite.model.adapters.fitted import FittedAdapter
    from pallasite.runtime.engine import Engine

COMPLETIONS_URL, CHAT_URL = "/v1/completions", "/v1/chat/completions"
# Each of the n choices repeats its prompt's logprobs at no cost in steps, so nothing else bounds the response.
MAX_REPEATED_LOGPROBS = 100_000


class Endpoint(NamedTuple):
    """What differs between the endpoints that generate."""

    body: type[CompletionBody] | type[ChatBody]
    input_field: str
    choice: type[Choice]
    id_prefix: str
    response_object: str
    chunk_object: str


ENDPOINTS = {
    COMPLETIONS_URL: Endpoint(CompletionBody, "prompt", TextChoice, "cmpl", "text_completion", "text_completion"),
    CHAT_URL: Endpoint(ChatBody, "messages", ChatChoice, "chatcmpl", "chat.completion", "chat.completion.chunk"),
}


class Call:
    """Run its `requests`. Once they have finished, `response` is the answer."""

    def __init__(
        self, endpoint: Endpoint, body: CompletionBody | ChatBody, model: str, requests: list[Request]
    ) -> None:
        self.id = f"{endpoint.id_prefix}-{uuid.uuid4().hex}"
        self.body = body
        self.requests = requests
        self.echoes = isinstance(body, CompletionBody) and body.echo
        self.streamed = body.stream
        self.has_many_numbers = requests[0].params.logprobs is not None
        self.model = model
        self._endpoint = endpoint
        self._created = int(time.time())

    def response(self) -> dict[str, Any]:
        """Raises an `ApiError` if a request failed while it ran."""
        for request in self.requests:
            if request.error:
                raise ApiError.of(request.error)
        outputs = [completion.output() for request in self.requests for completion in request.completions]
        choices = [choice.write(output) for choice, output in zip(self.choices(streamed=False), outputs, strict=True)]
        usage = self.usage(
            sum(len(each.token_ids) for each in outputs), sum(each.num_reasoning_tokens for each in outputs)
        )
        return self.envelope(streamed=False) | {"choices": choices, "usage": usage}

    def envelope(self, streamed: bool) -> dict[str, Any]:
        kind = self._endpoint.chunk_object if streamed else self._endpoint.response_object
        return {"id": self.id, "object": kind, "created": self._created, "model": self.model}

    def choices(self, streamed: bool) -> list[Choice]:
        owners = [request for request in self.requests for _ in request.completions]
        if isinstance(self.body, ChatBody) and owners[0].separates_reasoning:
            shows_reasoning = self.body.include_reasoning is not False
            return [ReplyChoice(index, request, streamed, shows_reasoning) for index, request in enumerate(owners)]
        return [self._endpoint.choice(index, request, self.echoes, streamed) for index, request in enumerate(owners)]

    def usage(self, generated: int, reasoning: int) -> dict[str, Any]:
        read = sum(len(request.prompt_token_ids) for request in self.requests)
        cached = sum(request.num_cached_tokens for request in self.requests)
        counts = {"prompt_tokens": read, "completion_tokens": generated, "total_tokens": read + generated}
        details = {"prompt_tokens_details": {"cached_tokens": cached}}
        if self.requests[0].separates_reasoning:
            details["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        return counts | details


def prepare(engine: "Engine", url: str, body: Any, model_names: Sequence[str] | None, adapters: NamedAdapters) -> Call:
    endpoint = ENDPOINTS[url]
    for other_url, other in ENDPOINTS.items():
        field = other.input_field
        if field != endpoint.input_field and isinstance(body, dict) and body.get(field):
            raise ApiError(f"{url} takes {endpoint.input_field}, not {field}; send this to {other_url}", param=field)
    checked = endpoint.body.read(body)
    model = settings.model_name(checked.model, model_names)
    try:
        return Call(endpoint, checked, model, _requests(engine, checked, adapters.get(model)))
    except RequestError as error:
        raise ApiError(str(error), param=_body_field(checked, error.param), code=ApiError.of(error).code) from None


def _body_field(body: CompletionBody | ChatBody, setting: str | None) -> str | None:
    """The field of the body that became the engine's `setting`."""
    if setting == "structured_outputs" and not body.structured_outputs:
        return "response_format"
    if isinstance(body, ChatBody) and setting == "prompt":
        return "messages"
    if isinstance(body, ChatBody) and setting == "max_tokens" and body.max_completion_tokens is not None:
        return "max_completion_tokens"
    return setting if setting in type(body).model_fields else None


def _requests(engine: "Engine", body: CompletionBody | ChatBody, adapter: "FittedAdapter | None") -> list[Request]:
    if isinstance(body, ChatBody):
        params = settings.chat_params(body)
        prompt = settings.chat_prompt(engine.prompts, body.messages, body, body.truncate_prompt_tokens is None)
        return [engine.make_request(prompt, params, "the conversation", adapter=adapter)]
    params, prompts = settings.completion_params(body), settings.completion_prompts(engine.prompts, body)
    names = ["the prompt"] if len(prompts) == 1 else [f"prompt {index}" for index in range(len(prompts))]
    requests = [
        engine.make_request(prompt, params, name, adapter=adapter) for prompt, name in zip(prompts, names, strict=True)
    ]
    if params.prompt_logprobs is not None:
        repeats = (body.n - 1) * (params.prompt_logprobs + 1) * sum(len(each.prompt_token_ids) for each in requests)
        if repeats > MAX_REPEATED_LOGPROBS:
            counts = f"{repeats:,} of the prompt's logprobs, and the limit is {MAX_REPEATED_LOGPROBS:,}"
            raise ApiError(f"with echo, the n choices would repeat {counts}; lower n", param="n")
    return requests
