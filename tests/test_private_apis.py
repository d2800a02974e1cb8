"""The private names of JAX, XLA, threading and Ray that Pallasite uses are still there, and one module has all."""

import ast
import inspect
import re
import threading
from pathlib import Path

import jax
import pytest

from pallasite.cpu_kernels.machine import usable_cores
from pallasite.sharding import private_apis

SOURCE_FOLDERS = ("pallasite", "runtime", "model", "sharding", "pallas_kernels", "cpu_kernels")
PRIVATE_NAME = re.compile(r"\b(jax|jaxlib|ray|threading)(\.\w+)*\._(?!_)")


def test_jax_says_that_it_has_started_and_which_objects_own_its_threads():
    client = jax.devices()[0].client
    *backends, compiler_threads = private_apis.jax_thread_owners()
    assert private_apis.jax_has_started() and client in backends
    assert type(compiler_threads).__name__ == "ThreadPool"


def test_the_cpu_collectives_can_be_bound_to_an_address(monkeypatch):
    from jax._src import xla_bridge
    from jax._src.lib import _jax

    assert "hostname" in _jax.make_gloo_tcp_collectives.__doc__
    register, registered = inspect.signature(xla_bridge.register_backend_factory), []
    monkeypatch.setattr(_jax, "make_gloo_tcp_collectives", lambda client, hostname: hostname)
    monkeypatch.setattr(
        xla_bridge, "register_backend_factory", lambda *a, **k: registered.append(register.bind(*a, **k))
    )
    private_apis.bind_cpu_collectives("127.0.0.1")
    factory = registered[0].arguments["factory"]
    assert inspect.signature(factory.func).bind(**factory.keywords).arguments == {"collectives": "127.0.0.1"}


def test_jax_reads_its_compilation_cache_through_the_function_that_is_wrapped(monkeypatch, tmp_path):
    from jax._src import compilation_cache, lru_cache

    keys, discarded = [], []

    def unreadable(key, *arguments):
        keys.append(key)
        raise EOFError

    monkeypatch.setattr(compilation_cache, "get_executable_and_time", unreadable)
    monkeypatch.setattr(compilation_cache, "is_cache_used", lambda backend: True)
    private_apis.on_unreadable_compilation(lambda name: discarded.append(name) or True)
    jax.jit(lambda x: x + 1).lower(1).compile()
    lru_cache.LRUCache(str(tmp_path), max_size=-1).put(keys[0], b"entry")
    assert discarded == [entry.name for entry in tmp_path.iterdir()]


def test_xla_can_be_told_the_size_of_a_devices_memory(monkeypatch):
    from jax._src import compiler

    name, compile_module, serialized = private_apis.memory_size_option(), compiler.compile_or_get_cached, []

    def compile_and_note(backend, module, devices, options, *arguments):
        serialized.append(options.SerializeAsString())  # XLA writes back only the fields that it knows
        return compile_module(backend, module, devices, options, *arguments)

    monkeypatch.setattr(compiler, "compile_or_get_cached", compile_and_note)
    for options in ({name: 1 << 49}, None):
        assert jax.jit(lambda x: x + 1, compiler_options=options).lower(1).compile()(1).item() == 2
    assert [b"\x78" + b"\x80" * 7 + b"\x01" in each for each in serialized] == [True, False]


@pytest.mark.skipif(usable_cores() < 2, reason="XLA has one thread")
def test_xla_can_be_told_to_split_no_loop():
    def is_split(options):
        lowered = jax.jit(jax.numpy.exp, compiler_options=options).lower(jax.ShapeDtypeStruct((64, 1 << 16), "float32"))
        return bool(re.search(r'outer_dimension_partitions":\["', lowered.compile().as_text()))

    assert is_split(None)
    assert not is_split(private_apis.UNSPLIT_LOOPS)


def test_a_callback_can_run_before_threads_shut_down(monkeypatch):
    monkeypatch.setattr(threading, "_threading_atexits", callbacks := [])
    calls = []
    private_apis.before_threads_shut_down(lambda: calls.append("called"))
    callbacks[0]()
    assert calls == ["called"]


@pytest.mark.slow
def test_ray_still_has_and_reads_the_names_that_keep_it_local():
    ray = pytest.importorskip("ray")
    from ray._private import node, ray_constants, services

    with private_apis.ray_kept_on_loopback(), private_apis.ray_without_api_server():  # these fail on a missing name
        assert not ray_constants.ENABLE_RAY_CLUSTER
    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(services)
    assert "self.start_api_server(" in inspect.getsource(node.Node)
    keywords = private_apis.ray_init_keywords("127.0.0.1", "folder")
    assert [name for name in keywords if f'"{name}"' not in inspect.getsource(ray.init)] == []


def test_no_other_module_uses_their_private_names():
    root, users = Path(__file__).parents[1], set()
    for path in (path for folder in SOURCE_FOLDERS for path in (root / folder).rglob("*.py")):
        text = path.read_text()
        imports = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom)]
        imported = [f"{node.module}.{alias.name}" for node in imports for alias in node.names]
        if PRIVATE_NAME.search(" ".join([text, *imported])):
            users.add(path.name)
    assert users == {"private_apis.py"}
