"""Reading bodies within limits, writing streams, and noticing when a client has gone."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Coroutine
from typing import Any, TypeVar

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from pallasite.protocol import ApiError

T = TypeVar("T")

MAX_BODY_BYTES = 4 << 20
MAX_BRACKETS = 200_000  # no other thread runs while JSON is parsed, and it is lists and objects that take the time


async def read_body(request: Request, stall_seconds: float) -> bytes:
    too_large = ApiError(f"the body is over {MAX_BODY_BYTES >> 20} MiB; shorten or split it", 413)
    declared, body = request.headers.get("content-length", ""), bytearray()
    if declared.isdecimal() and int(declared) > MAX_BODY_BYTES:
        raise too_large
    parts = request.stream()
    try:
        while True:
            async with asyncio.timeout(stall_seconds):
                part = await anext(parts, b"")
            if not part:
                break
            body += part
            if len(body) > MAX_BODY_BYTES:
                raise too_large
    except TimeoutError:
        message = f"the body stalled for {stall_seconds:g} s after {len(body):,} bytes; send it again, whole"
        raise ApiError(message, 408) from None
    if body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
        raise ApiError(f"the body has over {MAX_BRACKETS:,} opening brackets and braces; shorten or split it", 413)
    return bytes(body)


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Cancels the work and raises `ClientDisconnect` if the client goes first. The body must have been read."""

    async def departure() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(departure())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()


class EventStream(Response):
    """Starlette's own stream may see a disconnect only at its next write, which for a queued request is far off."""

    def __init__(self, events: AsyncGenerator[str, None]) -> None:
        self._events, self.status_code, self.background = events, 200, None
        self.init_headers({"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.suppress(ClientDisconnect, OSError):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await while_connected(receive, self._write(send))
            await send({"type": "http.response.body"})

    async def _write(self, send: Send) -> None:
        async with contextlib.aclosing(self._events):
            async for text in self._events:
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
