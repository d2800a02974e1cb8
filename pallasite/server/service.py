"""Answering calls: slow work goes to threads, so that the event loop only moves tokens."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import Response

from pallasite.async_llm import AsyncLLM
from pallasite.protocol import CHAT_URL, COMPLETIONS_URL, AnyCall, ApiError, prepare, read_json
from pallasite.protocol.endpoints import events_of
from pallasite.protocol.events import to_json, whole_json
from pallasite.protocol.settings import NamedAdapters
from pallasite.runtime.features.grammars.caller import Caller
from pallasite.server.metrics import Metrics
from pallasite.server.transport import EventStream
from pallasite.step_thread import Unavailable

T = TypeVar("T")

LONG_BODY_BYTES = 32 << 10
MOST_PIECES_ON_THE_LOOP = 256
UNENFORCED_HEADER = "pallasite-unenforced-keywords"


def as_api_error(error: Exception) -> ApiError:
    return ApiError(str(error), 503) if isinstance(error, Unavailable) else ApiError.of(error)


def json_response(text: str, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(text, status, headers, media_type="application/json")


class Service:
    def __init__(self, llm: AsyncLLM, model_names: Sequence[str], max_queue: int, adapters: NamedAdapters) -> None:
        """`model_names` are the base model's."""
        self._llm = llm  # which would close if it were dropped
        self.steps = llm.steps
        self.model_names = [*model_names, *adapters]
        self.adapters = adapters
        self._max_queue = max_queue
        self.metrics = Metrics(self.steps)
        self.steps.observers.append(self.metrics)
        # Each kind of slow work waits only behind its own kind.
        self._short, self._long, self._grammars, self._numbers = map(ThreadPoolExecutor, (2, 2, 4, 2))
        self._long_grammars = ThreadPoolExecutor(2)
        self._being_read = 0
        self._stop_reason: str | None = None
        self._stoppable: set[asyncio.Timeout] = set()
        self._warming = [self.steps.warm_up(), self._grammars.submit(self._rehearse)]

    @property
    def is_warm(self) -> bool:
        return all(job.done() for job in self._warming)

    def health(self) -> str:
        if self.steps.fault:
            return "failed"
        if self.steps.recovering:
            return "recovering"
        return "ready" if self.is_warm else "starting"

    async def until_warm(self) -> None:
        await asyncio.wait([asyncio.wrap_future(job) for job in self._warming])

    def stop(self, reason: str) -> None:
        """Fail every call in progress with a 503, whether it is still being read or has reached the engine."""
        self._stop_reason = reason
        self.steps.stop(reason, False)
        for timeout in self._stoppable:
            timeout.reschedule(0)

    @contextlib.asynccontextmanager
    async def until_stopped(self) -> AsyncIterator[None]:
        """For what a call waits for before it reaches the engine."""
        if self._stop_reason:
            raise ApiError(self._stop_reason, 503)
        try:
            async with asyncio.timeout(None) as timeout:
                self._stoppable.add(timeout)
                yield
        except TimeoutError:
            if not self._stop_reason:
                raise
            raise ApiError(self._stop_reason, 503) from None
        finally:
            self._stoppable.discard(timeout)

    async def generate(self, url: str, data: bytes) -> Response:
        arrival = time.perf_counter()
        self.steps.raise_if_unavailable()
        if self.steps.num_waiting + self._being_read >= self._max_queue:
            raise ApiError(f"the queue is full, at {self._max_queue:,} sequences; try again shortly", 429)
        caller = Caller()
        self._being_read += 1
        try:
            engine = self.steps.engine
            call = await self._read(
                data, lambda body: prepare(engine, url, body, self.model_names, self.adapters), caller
            )
        finally:
            caller.gone.set()  # ends a compilation that is still running
            self._being_read -= 1
        for request in call.requests:
            request.arrival_time = arrival
        response = await self._answer(call)
        if caller.unenforced_keywords:
            response.headers[UNENFORCED_HEADER] = ", ".join(sorted(caller.unenforced_keywords))
        return response

    async def _answer(self, call: AnyCall) -> Response:
        if call.streamed:
            return EventStream(self._events(call))
        try:
            await self.steps.finish(call.requests)
        except Exception as error:
            raise as_api_error(error) from None
        lane = self._numbers if call.has_many_numbers else self._short
        return json_response(await _on(lane, lambda: whole_json(call.response())))

    async def look_up(self, answer: Callable[..., dict[str, Any]], data: bytes) -> Response:
        """For the endpoints that need no step."""
        text = await self._read(data, lambda body: to_json(answer(self.steps.engine, body, self.model_names)), Caller())
        return json_response(text)

    async def _read(self, data: bytes, use: Callable[[Any], T], caller: Caller) -> T:
        async with self.until_stopped():
            if len(data) > LONG_BODY_BYTES:
                # It waits as text and is parsed again, since parsed JSON takes many times the room.
                has_grammar = await _on(self._long, lambda: _has_grammar(read_json(data)))
                lane = self._long_grammars if has_grammar else self._long
            else:
                lane = self._grammars if _has_grammar(read_json(data)) else self._short
            return await _on(lane, caller.run, lambda: use(read_json(data)))

    async def _events(self, call: AnyCall) -> AsyncGenerator[str, None]:
        events = events_of(call)
        try:
            async with contextlib.aclosing(self.steps.run(call.requests, streamed=True)) as news:
                async for pieces in news:
                    slow = events.has_slow_chunks or len(pieces) > MOST_PIECES_ON_THE_LOOP
                    yield await _on(self._numbers, events.chunks, pieces) if slow else events.chunks(pieces)
        except Exception as error:  # the status has gone out, so the stream must carry it
            failure = as_api_error(error)
            self.metrics.errors.labels(failure.status).inc()
            yield events.failure(failure)
        else:
            yield events.end()

    def _rehearse(self) -> None:
        """Build what the first template, grammar or split character would, at the cost of everyone's time."""
        engine, message = self.steps.engine, {"role": "user", "content": "\U0010fffd"}
        tokenizer = engine.tokenizer
        for token in tokenizer.encode(message["content"]):
            tokenizer.token_bytes(token)
        body = {"max_tokens": 0, "seed": 0, "response_format": {"type": "json_object"}}
        for url, prompt in (COMPLETIONS_URL, {"prompt": [0]}), (CHAT_URL, {"messages": [message]}):
            with contextlib.suppress(ApiError):  # the model may lack a template, or an end token
                prepare(engine, url, body | prompt, None)


def _has_grammar(body: Any) -> bool:
    if not isinstance(body, dict):
        return False
    text = body.get("text")
    format = text.get("format") if isinstance(text, dict) else body.get("response_format")
    # Tools get a grammar when they are strict or required, which only their own reader can tell.
    return bool(body.get("structured_outputs") or body.get("tools")) or format not in (None, {"type": "text"})


async def _on(lane: ThreadPoolExecutor, work: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(lane, work, *arguments)
