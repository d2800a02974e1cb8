"""Starting or joining a Ray cluster, and sharing it out among replicas."""

import contextlib
import ipaddress
import logging
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import psutil
import ray

from pallasite.cpu_kernels.machine import usable_cores
from pallasite.model.errors import OptionError
from pallasite.sharding import private_apis

LOOPBACK = "127.0.0.1"
CONNECT_SECONDS = 10
EXIT_SECONDS = 5
LOCAL_STORE_BYTES = 2**28  # the rest of the input waits on disk
MAX_TEMP_PATH = 25  # Ray's sockets lie under it, and a socket's path has at most 103 characters


@contextlib.contextmanager
def connected(address: str, replicas: int) -> Iterator[None]:
    """A program that is already connected to a cluster keeps its connection."""
    if ray.is_initialized():
        if address != (current := ray.get_runtime_context().gcs_address):
            raise OptionError(f"this program is already connected to Ray; give ray={current!r}, or call ray.shutdown()")
        yield
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"))
        own_ip = LOOPBACK if address == "local" else _own_ip_towards(address)
        if ipaddress.ip_address(own_ip).is_loopback:
            stack.enter_context(private_apis.ray_kept_on_loopback())
        folder, settings = None, {}
        if address == "local":
            stack.enter_context(private_apis.ray_without_api_server())
            folder = stack.enter_context(_temporary_folder())
            settings = _local_settings(replicas)
        settings |= private_apis.ray_init_keywords(own_ip, folder)
        stack.callback(_shut_down, folder)
        on_terminate = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address, logging_level=logging.ERROR, **settings)
        except (OSError, RuntimeError) as error:
            advice = "check its installation" if address == "local" else "run the job on one of the cluster's nodes"
            raise OptionError(f"Ray did not start ({error}); {advice}") from None
        finally:
            if on_terminate is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_terminate)  # Ray's handler exits without removing its folder
        yield


def replica_resources(replicas: int, devices: int, nodes: list[dict[str, float]]) -> dict[str, Any]:
    """`devices` GPUs if the cluster has any, else the most CPUs that lets every replica fit on some node."""

    def room(kind: str, each: int) -> int:
        return sum(int(resources.get(kind, 0)) // each for resources in nodes)

    if room("GPU", 1):
        if (fit := room("GPU", devices)) < replicas:
            raise OptionError(
                f"the cluster's GPUs hold {fit} replicas of {devices} each, not {replicas}; ask for fewer"
            )
        return {"num_cpus": 0, "num_gpus": devices}
    if (cpus := room("CPU", 1)) < replicas:
        raise OptionError(f"the cluster has {cpus} CPUs, too few for {replicas} replicas; ask for fewer")
    return {"num_cpus": next(each for each in range(cpus // replicas, 0, -1) if room("CPU", each) >= replicas)}


def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    parent = None if len(tempfile.gettempdir()) <= MAX_TEMP_PATH or not os.path.isdir("/tmp") else "/tmp"
    return tempfile.TemporaryDirectory(prefix="ray", dir=parent, ignore_cleanup_errors=True)


def _local_settings(replicas: int) -> dict[str, Any]:
    return {
        "num_cpus": max(usable_cores(), replicas),
        "object_store_memory": LOCAL_STORE_BYTES,
        "include_dashboard": False,
    }


def _shut_down(local_folder: str | None) -> None:
    """Ray does not wait for its workers to end. Its own processes are those that were given its folder."""
    started = []
    for child in psutil.Process().children() if local_folder else []:
        with contextlib.suppress(psutil.Error):
            if any(local_folder in word for word in child.cmdline()):
                started += [child, *child.children(recursive=True)]
    ray.shutdown()
    for process in started:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(started, EXIT_SECONDS)


def _own_ip_towards(address: str) -> str:
    """Also fails at once on a wrong address, where Ray would try for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise OptionError(f"ray is {address!r}, but must be local or the HOST:PORT that `ray start --head` printed")
    try:
        with socket.create_connection((host, port), CONNECT_SECONDS) as connection:
            return connection.getsockname()[0]
    except OSError as error:
        raise OptionError(f"no Ray cluster answers at {address} ({error}); start one, or give --ray local") from None
