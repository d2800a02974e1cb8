"""Every use of a private name of JAX, XLA, threading or Ray. Each does a job for which its owner has no public way.

Any release may move these names; tests/test_private_apis.py fails when one does. It lies in this folder because the
hosts are its lowest user. JAX and Ray are imported on first use, so importing this module costs nothing.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

# Compiler options under which XLA cuts no loop of a CPU program into parts for its threads. It ignores unknown passes.
UNSPLIT_LOOPS = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


def jax_has_started() -> bool:
    """Whether JAX has opened its devices and started its threads. Asking does not start it."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    # Another thread may be in the middle of importing it.
    return hasattr(bridge, "backends_are_initialized") and bridge.backends_are_initialized()  # type: ignore[union-attr]


def jax_thread_owners() -> list[object]:
    """The objects of a started JAX that join threads when they are freed. Imports nothing, so a fork may call it."""
    backends = sys.modules["jax._src.xla_bridge"].backends()
    return [*backends.values(), sys.modules["jax._src.interpreters.mlir"].global_thread_pool]


def bind_cpu_collectives(address: str) -> None:
    """Left alone, they listen on whatever the host's name resolves to. Call after `jax.distributed.initialize`."""
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    collectives = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=address)
    factory = functools.partial(xla_bridge.make_cpu_client, collectives=collectives)
    xla_bridge.register_backend_factory("cpu", factory, priority=0, fail_quietly=False)


def on_unreadable_compilation(discard: Callable[[str], bool]) -> None:
    """Call `discard` with the file name of each entry that JAX fails to read from its compilation cache.

    If it returns True, JAX sees a plain miss, so it compiles and stores the program. Otherwise JAX sees the failure.
    """
    from jax._src import compilation_cache, lru_cache

    read = compilation_cache.get_executable_and_time

    def read_or_discard(cache_key: str, *arguments: Any, **keywords: Any) -> Any:
        try:
            return read(cache_key, *arguments, **keywords)
        except Exception:
            if discard(cache_key + lru_cache._CACHE_SUFFIX):
                return None, None
            raise

    compilation_cache.get_executable_and_time = read_or_discard  # type: ignore[assignment]


def let_lowered_programs_go() -> None:
    """JAX 0.12 never frees a program lowered with `keep_unused`: a weak cache's entry holds its own key.

    Each takes about a hundred memory mappings, of the 65,530 that Linux allows a process.
    """
    from jax._src.interpreters import pxla

    pxla._dce_jaxpr.cache_clear()


@functools.cache
def memory_size_option() -> str:
    """The name of a compiler option that gives XLA the device's memory in bytes. JAX has no way to set that field."""
    from jax._src import compiler

    name, get_options = "pallasite_device_memory_size", compiler.get_compile_options

    def get_options_with_size(*arguments: Any, **keywords: Any) -> Any:
        overrides = dict(keywords.get("env_options_overrides") or {})
        if not (size := overrides.pop(name, None)):
            return get_options(*arguments, **keywords)
        keywords["env_options_overrides"] = overrides
        options = get_options(*arguments, **keywords)
        return type(options).ParseFromString(options.SerializeAsString() + _memory_size_message(size))

    compiler.get_compile_options = get_options_with_size
    return name


def _memory_size_message(size: int) -> bytes:
    """XLA's `CompileOptionsProto` with only that field. Protocol buffers merge when they are joined."""
    from google.protobuf import wrappers_pb2

    build_options_tag, device_memory_size_tag = bytes([3 << 3 | 2]), bytes([15 << 3])
    field = device_memory_size_tag + wrappers_pb2.Int64Value(value=size).SerializeToString()[1:]
    return build_options_tag + bytes([len(field)]) + field


def before_threads_shut_down(callback: Callable[[], object]) -> None:
    """Call it at exit, while thread pools and JAX still work. Callbacks of `atexit` run after the pools have closed."""
    threading._register_atexit(callback)  # type: ignore[attr-defined]


@contextlib.contextmanager
def ray_kept_on_loopback() -> Iterator[None]:
    """Otherwise Ray swaps a loopback address for the one that has a route to a public DNS server."""
    from unittest import mock

    from ray._private import ray_constants

    with (
        mock.patch.dict(os.environ, {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        yield


@contextlib.contextmanager
def ray_without_api_server() -> Iterator[None]:
    """Even with the dashboard and usage reporting off, this process of Ray's asks the cloud's metadata service."""
    from unittest import mock

    from ray._private import node

    with mock.patch.object(node.Node, "start_api_server", lambda *arguments, **keywords: None):
        yield


def ray_init_keywords(own_ip: str, local_folder: str | None) -> dict[str, Any]:
    """The private keywords of `ray.init`. With a `local_folder` it starts a cluster, which keeps its files there."""
    keywords: dict[str, Any] = {"_node_ip_address": own_ip}
    if local_folder:
        keywords["_temp_dir"] = local_folder
        keywords["_system_config"] = {"worker_niceness": 0}  # at Ray's 15, any busy process starves the workers
    return keywords
