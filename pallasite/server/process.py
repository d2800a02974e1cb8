"""The life of a server process: listen, say when it is ready, and drain on a signal."""

import asyncio
import contextlib
import gc
import ipaddress
import signal
import socket
import sys
import warnings

import uvicorn
from fastapi import FastAPI

from pallasite.model.errors import OptionError
from pallasite.server.service import Service

KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep an idle connection, so that they close it first
FAREWELL_SECONDS = 3  # after the drain, for the last errors to reach their clients
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise OptionError(f"cannot listen on {host}, port {port} ({error}); choose another --host or --port") from None


def run(app: FastAPI, host: str, port: int, drain_seconds: int, has_key: bool) -> None:
    listener = listen(host, port)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; else tokens wait for ACKs
    address, port = listener.getsockname()[:2]
    if not has_key and not ipaddress.ip_address(address).is_loopback:
        warnings.warn(f"anyone who can reach {address} can use this server; set --api-key", stacklevel=1)
    _allow_many_connections()
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=drain_seconds + FAREWELL_SECONDS,
    )
    url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
    server = _Server(config, app.state.service, url, drain_seconds)
    for number in STOP_SIGNALS:  # uvicorn raises them again once it has drained
        signal.signal(number, server.handle_exit)
    server.run([listener])
    for number in STOP_SIGNALS:  # closing the engine waits for its thread, which nothing else can interrupt
        signal.signal(number, signal.SIG_DFL)
    if not app.state.service.is_warm:
        _say("Waiting for the warm-up to end. Another Ctrl-C or SIGTERM quits at once.")


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service, url: str, drain_seconds: int) -> None:
        super().__init__(config)
        self._service, self._url, self._drain_seconds = service, url, drain_seconds

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        _say(f"Listening on {self._url}, and warming up.")
        self._announcing = asyncio.create_task(self._announce())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._announcing.cancel()
        _say(f"Stopping. Calls in progress have {self._drain_seconds} s to finish.")
        reason = "the server stopped before the request finished; send it again"
        asyncio.get_running_loop().call_later(self._drain_seconds, self._service.stop, reason)
        await super().shutdown(sockets)

    async def _announce(self) -> None:
        await self._service.until_warm()
        gc.collect()
        gc.freeze()  # a full collection of JAX's objects would pause every stream
        _say(self._service.steps.fault or f"Ready: {self._service.model_names[0]} at {self._url}/v1")


def _allow_many_connections() -> None:
    """The usual limit of 1,024 open files is below the length of the queue."""
    with contextlib.suppress(ImportError, OSError, ValueError):
        import resource  # not on Windows

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, hard if hard > 0 else 10_240), hard))


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
