"""Clients that leave or stall, a full queue, failing steps, and SIGTERM."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import uvicorn
from fastapi import FastAPI
from server.launch import Server, serving, wait_until

from pallasite import AsyncLLM
from pallasite.server import create_app

TEXT = "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 5, "seed": 1}
LONG = {"prompt": "a", "max_tokens": 600, "ignore_eos": True}
ENDLESS = LONG | {"prompt": ["a"] * 8, "n": 128}  # minutes of work


@pytest.fixture(scope="module")
def async_llm(tiny_folder):
    with contextlib.closing(AsyncLLM(tiny_folder, max_num_batched_tokens=64, max_num_seqs=64)) as llm:
        yield llm


@contextlib.contextmanager
def mounted(llm, **options):
    """In another app and in this process, where a test can hold the engine's lock or break its step."""
    outer = FastAPI()
    outer.mount("/llm", create_app(llm, **options))
    running = uvicorn.Server(uvicorn.Config(outer, log_config=None, ws="none", timeout_graceful_shutdown=5))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Server.at(f"http://127.0.0.1:{listener.getsockname()[1]}/llm")
        (thread := threading.Thread(target=running.run, args=[[listener]])).start()
        try:
            with server.http:
                yield server
        finally:
            running.should_exit = True
            thread.join()


@pytest.fixture
def server(async_llm):
    with mounted(async_llm) as server:
        wait_until(lambda: health(server) == (200, "ready"))
        yield server


def health(server):
    response = server.http.get("/health")
    return response.status_code, response.json()["status"]


def begun(server, body):
    """A connection on which the server waits for the body, and that body."""
    url, data = httpx.URL(server.url + TEXT), json.dumps(body).encode()
    connection = socket.create_connection((url.host, url.port), timeout=60)
    head = f"POST {url.path} HTTP/1.1\r\nhost: x\r\nexpect: 100-continue\r\ncontent-length: {len(data)}\r\n\r\n"
    connection.sendall(head.encode())
    assert connection.recv(999).startswith(b"HTTP/1.1 100")
    return connection, data


def sent(server, body):
    """A connection that has made a call, and reads nothing."""
    connection, data = begun(server, body)
    connection.sendall(data)
    return connection


def text(server):
    return server.http.post(TEXT, json=SHORT).raise_for_status().json()["choices"][0]["text"]


def last_error(stream):
    *_, error, done, _ = stream.split("\n\n")
    assert done == "data: [DONE]"
    return json.loads(error.removeprefix("data: "))["error"]


def fail(*_):
    raise MemoryError


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_stops_running_and_waiting_sequences_and_frees_their_pages(server, stream):
    with sent(server, ENDLESS | {"stream": stream}):
        wait_until(lambda: server.metrics()["kv_cache_usage_perc"] > 0)
        with sent(server, SHORT | {"stream": stream, "n": 3}):
            wait_until(lambda: server.metrics()["num_requests_waiting"] % 64 == 3)
        wait_until(lambda: server.metrics()["sequences_finished_total:abort"] == 3)
    wait_until(server.is_idle)
    assert server.metrics()["sequences_finished_total:abort"] > 512


def test_a_client_that_never_reads_holds_up_nobody_and_keeps_no_pages(async_llm):
    name = "x" * 30_000  # it is in every chunk, so the stream is more than the sockets' buffers hold
    with mounted(async_llm, served_model_name=name) as server, sent(server, LONG | {"stream": True}):
        wait_until(lambda: server.metrics()["sequences_finished_total:length"])
        assert server.is_idle() and text(server)


def test_slow_tokenizing_holds_up_no_short_prompt(server, async_llm, monkeypatch):
    tokenizer, release, entered = async_llm.get_tokenizer(), threading.Event(), threading.Semaphore(0)

    def slow(text, *more, encode=tokenizer.encode):
        if len(text) > 999:
            entered.release()
            release.wait()
        return encode(text, *more)

    monkeypatch.setattr(tokenizer, "encode", slow)
    with ThreadPoolExecutor(8) as threads:
        huge = [threads.submit(server.http.post, TEXT, json={"prompt": "a" * 50_000}) for _ in range(8)]
        try:
            assert entered.acquire(timeout=60) and entered.acquire(timeout=60) and text(server)
        finally:
            release.set()
    assert {call.result().status_code for call in huge} == {400}


def test_health_waits_for_the_warm_up_and_a_full_queue_gets_429(async_llm):
    with contextlib.ExitStack() as stack, async_llm.steps.engine._lock:  # no step can run
        server, threads = stack.enter_context(mounted(async_llm, max_queue=3)), ThreadPoolExecutor(1)
        assert health(server) == (503, "starting")
        queued = threads.submit(server.http.post, TEXT, json=SHORT | {"n": 3})
        wait_until(lambda: server.metrics()["num_requests_waiting"] == 3)
        refused = server.http.post(TEXT, json=SHORT)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert refused.json()["error"]["type"] == "rate_limit_error"
        later = stack.pop_all()
    with later:
        assert queued.result().json()["choices"][0]["text"] == text(server)
        wait_until(lambda: health(server) == (200, "ready"))


def test_a_failed_step_fails_its_calls_and_the_engine_recovers(server, async_llm):
    expected = text(server)
    with ThreadPoolExecutor(2) as threads:
        whole, streamed = (threads.submit(server.http.post, TEXT, json=ENDLESS | {"stream": s}) for s in (False, True))
        wait_until(lambda: server.metrics()["num_requests_waiting"] > 1024)
        async_llm.steps.engine._loop.step = fail
    assert whole.result().status_code == 500 and "MemoryError" in whole.result().json()["error"]["message"]
    assert last_error(streamed.result().text)["type"] == "server_error"
    assert text(server) == expected and health(server) == (200, "ready")
    wait_until(server.is_idle)


def test_health_says_so_when_the_engine_cannot_recover(tiny_folder):
    llm = AsyncLLM(tiny_folder, max_num_batched_tokens=1, max_num_seqs=1)
    with contextlib.closing(llm), mounted(llm) as server:
        wait_until(lambda: health(server) == (200, "ready"))
        llm.steps.engine.step = fail
        assert server.http.post(TEXT, json=SHORT).status_code == 500
        wait_until(lambda: health(server) == (503, "failed"))
        refused = server.http.post(TEXT, json=SHORT)
        assert refused.status_code == 503 and "restart it" in refused.json()["error"]["message"]


@pytest.mark.slow
def test_a_second_ctrl_c_does_not_wait_for_the_warm_up(tiny_folder):
    slow = "import time, pallasite.runtime.engine as e; e.Engine.warm_up = lambda self: time.sleep(120)"
    command = [sys.executable, "-Pc", f"{slow}; from pallasite.cli import main; main()", "serve", tiny_folder]
    with subprocess.Popen([*command, "--port", "0"], stderr=subprocess.PIPE, text=True) as process:
        try:
            for cue in ("warming up", "Another Ctrl-C"):
                assert any(cue in line for line in process.stderr)
                process.send_signal(signal.SIGINT)
            assert process.wait(60) == -signal.SIGINT
        finally:
            process.kill()


def test_sigterm_lets_calls_finish_then_fails_the_rest_and_exits_cleanly(tiny_folder):
    with serving(tiny_folder, "--max-num-batched-tokens", 64, "--max-num-seqs", 64, "--drain-seconds", 2) as server:
        calls = [begun(server, SHORT | {"stream": True}), begun(server, ENDLESS)]
        server.process.terminate()
        wait_until(lambda: "Stopping" in server.log.read_text())
        answers = []
        for connection, body in calls:
            with connection, connection.makefile() as reader:
                connection.sendall(body)
                answers.append(reader.read())
        assert '"finish_reason":"length"' in answers[0] and "data: [DONE]" in answers[0]
        assert answers[1].startswith("HTTP/1.1 503") and "stopped before" in answers[1]
        assert server.process.wait(60) == 0 and "Traceback" not in server.log.read_text()
