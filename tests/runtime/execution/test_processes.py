"""What happens around a whole process: forks, Ctrl-C, and what an earlier process left in the compilation cache."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest


def run(script, *arguments, **environment):
    """In a process group of its own, so that no hung child outlives the test."""
    command = [sys.executable, "-c", script, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | environment, start_new_session=True, **pipes) as process:
        try:
            stdout, stderr = process.communicate(timeout=240)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


FORKS = """
import asyncio, multiprocessing, os, signal, sys
from pallasite import LLM, AsyncLLM, PallasiteError, SamplingParams

folder, params = sys.argv[1], SamplingParams(max_tokens=3, ignore_eos=True)
llm, async_llm = LLM(folder), AsyncLLM(folder)
begun = llm.stream("a", params)
next(begun)
uses = [
    lambda: llm.generate("a", params),
    lambda: llm.chat([{"role": "user", "content": "a"}], params),
    lambda: next(begun),
    lambda: llm.model,
    llm.warm_up,
    lambda: asyncio.run(async_llm.generate("a", params)),
    lambda: asyncio.run(anext(async_llm.stream("a", params))),
    lambda: asyncio.run(async_llm.warm_up()),
    lambda: LLM(folder),
    lambda: AsyncLLM(folder),
]

def child(closes):
    signal.alarm(30)  # ends a child that hangs
    refusals = 0
    for use in uses:
        try:
            use()
        except PallasiteError as error:
            refusals += "spawn" in str(error)
    print(refusals, "refusals", llm.get_tokenizer().encode("a"), flush=True)
    if closes:
        llm.close()
        async_llm.close()

for closes in (False, True):
    process = multiprocessing.get_context("fork").Process(target=child, args=[closes])
    process.start()
    process.join()
    print("exit", process.exitcode, flush=True)
    if not (pid := os.fork()):  # unlike multiprocessing's, this child goes through Python's whole shutdown
        child(closes)
        sys.exit()
    print("exit", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
print(len(list(begun)), len(asyncio.run(async_llm.generate("a", params)).outputs[0].token_ids))
"""


@pytest.mark.slow
def test_a_forked_child_is_told_to_spawn_and_exits_cleanly_and_the_parent_goes_on(tiny_folder):
    result = run(FORKS, tiny_folder)
    assert result.stdout == "10 refusals [256, 97]\nexit 0\n" * 4 + "2 3\n", result.stderr
    assert result.returncode == 0 and "Traceback" not in result.stderr


FORKS_AROUND_JAX = """
import multiprocessing, signal, sys
import jax
from pallasite import LLM, PallasiteError, SamplingParams

def child():
    signal.alarm(120)  # ends a child that hangs
    try:
        print(len(LLM(sys.argv[1]).generate("a", SamplingParams(max_tokens=1))), flush=True)
    except PallasiteError as error:
        print("spawn" in str(error), flush=True)

for _ in range(2):
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    jax.numpy.ones(1).block_until_ready()
"""


@pytest.mark.slow
def test_a_child_may_load_a_model_only_if_it_was_forked_before_jax_started(tiny_folder):
    result = run(FORKS_AROUND_JAX, tiny_folder)
    assert result.stdout == "1\nTrue\n", result.stderr


INTERRUPTED_LOAD = """
import ctypes, functools, gc, signal, sys
from pallasite import LLM

class Folder:
    def __fspath__(self):
        # A callback in C sends the signal, so Python first sees it in the next callback, which is JAX's.
        send = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.py_object, ctypes.py_object)
        gc.callbacks.insert(0, functools.partial(send(("raise", ctypes.CDLL(None))), signal.SIGINT))
        try:
            gc.collect()
        finally:
            del gc.callbacks[0]
        return sys.argv[1]

signal.signal(signal.SIGINT, signal.default_int_handler)
LLM(Folder())
print("ran on")
"""


@pytest.mark.slow
def test_ctrl_c_during_a_garbage_collection_ends_the_program(tiny_folder):
    result = run(INTERRUPTED_LOAD, tiny_folder)
    assert (result.returncode, result.stdout) == (-signal.SIGINT, ""), result.stderr
    assert "Exception ignored" not in result.stderr


INTERRUPTED_FINALIZER = """
import signal, sys
import pallasite

class Finalized:
    def __init__(self, action):
        self.action = action
    def __del__(self):
        self.action()

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    [Finalized(lambda: print("finalized")), Finalized(lambda: signal.raise_signal(signal.SIGINT))].clear()
    print("ran on")
except KeyboardInterrupt:
    print("interrupted")
Finalized(lambda: 1 / 0)
print(sys.gettrace())
"""


def test_ctrl_c_in_a_finalizer_is_raised_once_and_other_finalizers_behave_as_ever():
    result = run(INTERRUPTED_FINALIZER)
    assert (result.returncode, result.stdout) == (0, "finalized\ninterrupted\nNone\n")
    assert "ZeroDivisionError" in result.stderr and "KeyboardInterrupt" not in result.stderr


COUNTED_START = """
import sys
import jax
from pallasite import LLM, SamplingParams

events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.rpartition("/")[2]))
llm = LLM(sys.argv[1])
print(llm.generate("a", SamplingParams(max_tokens=1, temperature=0))[0].outputs[0].token_ids)
print(events.count("compile_requests_use_cache") - events.count("cache_hits"))
"""


@pytest.mark.slow
def test_cut_off_entries_in_the_compilation_cache_are_replaced(tiny_folder, tmp_path):
    def start():
        cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        result = run(COUNTED_START, tiny_folder, **cache)
        assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
        tokens, compilations = result.stdout.splitlines()
        return tokens, int(compilations)

    tokens, compilations = start()
    for index, entry in enumerate(sorted(tmp_path.iterdir())):
        os.truncate(entry, entry.stat().st_size // 2 if index else 0)
    assert compilations > 1 and start() == (tokens, compilations)
    assert start() == (tokens, 0)


LEAVES_A_THREAD = """
import atexit, sys, threading

def last_words():
    thread.join(60)
    [result] = llm.generate("a", SamplingParams(max_tokens=2, ignore_eos=True))
    print(thread.is_alive(), len(result.outputs[0].token_ids))

atexit.register(last_words)  # before the engine's own hook, so that it runs after it
from pallasite import LLM, SamplingParams

def generate_for_ever():
    while True:
        llm.generate("a", SamplingParams(max_tokens=50, ignore_eos=True), use_tqdm=False)
        has_begun.set()

llm, has_begun = LLM(sys.argv[1], max_num_batched_tokens=64, max_num_seqs=64), threading.Event()
thread = threading.Thread(target=generate_for_ever, daemon=True)
thread.start()
has_begun.wait()
"""


def test_a_daemon_thread_stops_stepping_before_python_frees_jax(tiny_folder):
    done = run(LEAVES_A_THREAD, tiny_folder)
    assert (done.returncode, done.stdout) == (0, "False 2\n")
    assert "Traceback" not in done.stderr
