"""The routes, the key that guards them, and the shape of their errors."""

import hashlib
import hmac
import importlib.metadata
import os
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from pallasite.async_llm import AsyncLLM
from pallasite.model.errors import PallasiteError
from pallasite.protocol import (
    CHAT_URL,
    COMPLETIONS_URL,
    EMBEDDINGS_URL,
    RESPONSES_URL,
    ApiError,
    bodies,
    settings,
    tokenizing,
)
from pallasite.protocol.embeddings import EmbeddingsBody
from pallasite.protocol.endpoints import URLS
from pallasite.protocol.events import to_json
from pallasite.protocol.responses.body import NOTHING_STORED, SEND_ALL, ResponsesBody
from pallasite.server.options import ServerOptions, lora_requests
from pallasite.server.service import UNENFORCED_HEADER, Service, as_api_error, json_response
from pallasite.server.transport import read_body, while_connected
from pallasite.server.vllm_metrics import WithVllmNames

ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}
CLIENT_GONE = 499  # nobody reads it
SCHEMA_REFERENCE = "#/components/schemas/{model}"
BODIES: dict[str, type[bodies.Fields]] = {
    COMPLETIONS_URL: bodies.CompletionBody,
    CHAT_URL: bodies.ChatBody,
    RESPONSES_URL: ResponsesBody,
    EMBEDDINGS_URL: EmbeddingsBody,
    "/tokenize": bodies.TokenizeBody,
    "/detokenize": bodies.DetokenizeBody,
}


def create_app(
    llm: AsyncLLM,
    *,
    api_key: str | None = None,
    served_model_name: str | Sequence[str] | None = None,
    max_queue: int = ServerOptions.max_queue,
    upload_timeout: float = ServerOptions.upload_timeout,
    allowed_origins: str | Sequence[str] | None = None,
    lora_modules: Mapping[str, str | os.PathLike[str]] | None = None,
) -> FastAPI:
    """An ASGI app, to run or to mount. It starts to warm `llm` up at once, and leaves closing it to the caller."""
    options = ServerOptions(
        api_key=api_key,
        served_model_name=served_model_name,
        max_queue=max_queue,
        upload_timeout=upload_timeout,
        allowed_origins=allowed_origins,
    )
    base_names = options.model_names or [llm.model]
    requests = lora_requests({} if lora_modules is None else lora_modules, base_names)
    adapters = {request.lora_name: llm.steps.engine.adapters.fit(request) for request in requests}
    service = Service(llm, base_names, max_queue, adapters)
    app = FastAPI(title="Pallasite", version=importlib.metadata.version("pallasite"), openapi_url=None)
    app.state.service = service
    guarded = APIRouter(dependencies=[Depends(_key_check(api_key))] if api_key else [])
    _add_posts(guarded, service, upload_timeout)
    _add_models(guarded, service)
    readings = WithVllmNames(service.metrics.registry, service.model_names[0])

    @_get(guarded, "/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(readings), media_type=CONTENT_TYPE_LATEST)

    @_get(guarded, "/openapi.json", include_in_schema=False)
    def description() -> Response:
        models: Any = [(body, "validation") for body in BODIES.values()]
        schemas = models_json_schema(models, ref_template=SCHEMA_REFERENCE)[1]["$defs"]
        return json_response(to_json(app.openapi() | {"components": {"schemas": schemas}}))

    @_get(app, "/health")
    async def health() -> Response:
        status = service.health()
        return json_response(to_json({"status": status}), 200 if status == "ready" else 503)

    app.include_router(guarded)
    for kind in (PallasiteError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, partial(_error_response, service))
    if options.origins:
        _allow_origins(app, options.origins)
    return app


def _allow_origins(app: FastAPI, origins: Sequence[str]) -> None:
    """Preflights are answered before any route, so they need no key: a browser sends none with them."""
    app.add_middleware(
        CORSMiddleware,
        allow_origins=origins,
        allow_methods=("GET", "HEAD", "POST"),
        allow_headers=("*",),
        expose_headers=("retry-after", UNENFORCED_HEADER),
    )


def _get(router: APIRouter | FastAPI, path: str, include_in_schema: bool = True) -> Callable[[Callable[..., Any]], Any]:
    """A GET route that also answers HEAD, which load balancers probe with."""

    def add(answer: Callable[..., Any]) -> Any:
        router.head(path, include_in_schema=False)(answer)
        return router.get(path, include_in_schema=include_in_schema)(answer)

    return add


def _add_posts(router: APIRouter, service: Service, upload_timeout: float) -> None:
    """Bodies are read by hand, within limits and off the event loop, so their schemas are attached by hand too."""

    def add(url: str, answer: Callable[[bytes], Coroutine[Any, Any, Response]]) -> None:
        async def post(request: Request) -> Response:
            async with service.until_stopped():
                data = await read_body(request, upload_timeout)
            return await while_connected(request.receive, answer(data))

        schema = {"$ref": SCHEMA_REFERENCE.format(model=BODIES[url].__name__)}
        body = {"required": True, "content": {"application/json": {"schema": schema}}}
        router.post(url, name="post", summary=f"POST {url}", openapi_extra={"requestBody": body})(post)

    for url in URLS:
        add(url, partial(service.generate, url))
    add("/tokenize", partial(service.look_up, tokenizing.tokenize))
    add("/detokenize", partial(service.look_up, tokenizing.detokenize))

    @router.api_route(RESPONSES_URL + "/{path:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False)
    async def stored_response() -> Response:
        raise ApiError(f"{NOTHING_STORED}, and has only POST {RESPONSES_URL}; {SEND_ALL}", 404)


def _add_models(router: APIRouter, service: Service) -> None:
    length = service.steps.engine.context_length
    card = {"object": "model", "created": int(time.time()), "owned_by": "pallasite", "max_model_len": length}

    def card_of(name: str) -> dict[str, Any]:
        parent = {"parent": service.model_names[0]} if name in service.adapters else {}
        return {"id": name} | card | parent

    @_get(router, "/v1/models")
    async def models() -> Response:
        return json_response(to_json({"object": "list", "data": [card_of(name) for name in service.model_names]}))

    @_get(router, "/v1/models/{name:path}", include_in_schema=False)
    async def model(name: str) -> Response:
        found = card_of(settings.model_name(name, service.model_names))
        return json_response(to_json(found)) if name else await models()


def _key_check(api_key: str) -> Callable[[Request], Awaitable[None]]:
    expected = hashlib.sha256(api_key.encode()).digest()  # digests, so that not even the length shows in the timing

    async def check(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(hashlib.sha256(key.strip().encode()).digest(), expected)
        if not matches or scheme.lower() != "bearer":
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            raise ApiError(message, 401, code="invalid_api_key")

    return check


async def _error_response(service: Service, request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_GONE)
    if isinstance(error, HTTPException):
        path = request.scope["path"][:100]
        advice = "; a client's base URL must end in /v1" * (error.status_code == 404 and "/v1/" not in path)
        failure = ApiError(f"{request.method} {path}: {error.detail}{advice}", error.status_code)
    elif isinstance(error, PallasiteError):
        failure = as_api_error(error)
    else:
        failure = ApiError("the server failed; its log has the cause", 500)
    service.metrics.errors.labels(failure.status).inc()
    headers = getattr(error, "headers", None) or ERROR_HEADERS.get(failure.status)
    return json_response(to_json(failure.body()), failure.status, headers)
