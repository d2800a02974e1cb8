"""The endpoints that run requests, behind one door for the server and batch jobs."""

import reprlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pallasite.protocol import calls, embeddings
from pallasite.protocol.calls import CHAT_URL, COMPLETIONS_URL, Call
from pallasite.protocol.embeddings import EMBEDDINGS_URL, EmbeddingsCall
from pallasite.protocol.errors import ApiError
from pallasite.protocol.events import Events
from pallasite.protocol.responses import call as responses
from pallasite.protocol.responses.call import RESPONSES_URL, ResponsesCall, ResponsesEvents
from pallasite.protocol.settings import NO_ADAPTERS, NamedAdapters

if TYPE_CHECKING:
    from pallasite.runtime.engine import Engine

URLS = COMPLETIONS_URL, CHAT_URL, RESPONSES_URL, EMBEDDINGS_URL

AnyCall = Call | ResponsesCall | EmbeddingsCall  # run its `requests`; then `response()` is the answer


def prepare(
    engine: "Engine", url: str, body: Any, model_names: Sequence[str] | None, adapters: NamedAdapters = NO_ADAPTERS
) -> AnyCall:
    """Check a body and tokenize it, or raise an `ApiError`. With `model_names=None`, any model name is accepted.

    `adapters` are for those of the names that are not the base model's.
    """
    if url not in URLS:
        raise ApiError(f"the url {reprlib.repr(url)} is not supported; use {' or '.join(URLS)}", 404, "url")
    if url == RESPONSES_URL:
        return responses.prepare(engine, body, model_names, adapters)
    if url == EMBEDDINGS_URL:
        return embeddings.prepare(engine, body, model_names, adapters)
    return calls.prepare(engine, url, body, model_names, adapters)


def events_of(call: AnyCall) -> Events | ResponsesEvents:
    assert not isinstance(call, EmbeddingsCall), "embeddings are never streamed"
    return Events(call) if isinstance(call, Call) else ResponsesEvents(call)
