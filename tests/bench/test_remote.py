"""Benchmarks of a mock server on loopback, whose tokens take at least known times."""

import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from server.launch import serving
from typer.testing import CliRunner

from pallasite import OptionError
from pallasite.cli import app

FIRST, NEXT = 0.04, 0.01


class Handler(BaseHTTPRequestHandler):
    """It makes two tokens of a word, and adds five."""

    def do_GET(self):
        self.answer(200, {"data": [{"id": "first"}, {"id": "second"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], body))
        fault = self.server.fault(len(self.server.seen), body)
        if isinstance(fault, tuple):
            return self.answer(*fault)
        chat, count = "messages" in body, body["max_tokens"]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b": a comment\r\n\r\n")
        if chat:
            self.event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        for index in range(count):
            time.sleep(NEXT if index else FIRST)
            self.event({"choices": [{"delta": {"content": "\u2028"}} if chat else {"text": "\u2028" * (index % 2)}]})
            if fault == "cut":
                return None
        self.event({"choices": [{"delta": {}, "finish_reason": "length"}]})
        if fault != "no usage":
            words = len((body["messages"][0]["content"] if chat else body["prompt"]).split())
            self.event({"choices": [], "usage": {"prompt_tokens": 5 + 2 * words, "completion_tokens": count}})
        return self.wfile.write(b"data: [DONE]\n\n")

    def event(self, chunk):
        self.wfile.write(f"data:{json.dumps(chunk, ensure_ascii=False)}\r\n\r\n".encode())

    def answer(self, status, content):
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.fault, server.url = [], lambda number, body: None, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def bench(url, flags="", status=0, drawn="--input-tokens 45 --length-spread 0 --num-requests 4"):
    line = f"bench --url {url} --output-tokens 5 --concurrency 2 {drawn} --json {flags}"
    result = CliRunner().invoke(app, line, catch_exceptions=False)
    assert result.exit_code == status
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("given", "asked"),
    [
        ("", "/v1/completions"),
        ("/x/v1/", "/x/v1/completions"),
        ("/v1/chat/completions?a=1", "/v1/chat/completions?a=1"),
    ],
)
def test_a_server_is_timed_from_its_first_real_token_on_prompts_of_the_length_asked(server, given, asked):
    report = bench(server.url + given, "--api-key secret")
    [run] = report["runs"]
    assert (run["input_tokens"], run["output_tokens"]) == ([45] * 4, [5] * 4)
    assert run["time_to_first_token"]["median"] >= FIRST and run["latency"]["median"] >= FIRST + 4 * NEXT
    decoding = run["latency"]["mean"] - run["time_to_first_token"]["mean"]
    assert run["time_per_output_token"]["mean"] == pytest.approx(decoding / 4)
    assert {(path, key, body["model"]) for path, key, body in server.seen} == {(asked, "Bearer secret", "first")}
    assert report["peaks"] is None and "secret" not in json.dumps(report)


def test_no_prompt_is_sent_twice_even_from_a_file(server, tmp_path):
    (path := tmp_path / "own.txt").write_text("one\ntwo\n")
    bench(server.url, f"--workload {path} --concurrency 1", drawn="")
    tags, prompts = zip(*(body["prompt"].split() for *_, body in server.seen[2:]), strict=True)
    assert sorted(prompts) == ["one", "one", "two", "two"] and tags[0] == tags[1] != tags[2] == tags[3]


def test_utilization_and_cost_follow_from_what_the_server_is_said_to_run(server):
    report = bench(server.url, "llama-2-7b --served-model-name mine --hardware h100 --tensor-parallel-size 2 --price 3")
    [run] = report["runs"]
    read = run["bandwidth_utilization"] * 2 * 3350e9 * run["time_per_output_token"]["mean"]
    assert read == pytest.approx(13.21e9, rel=0.01) and report["peaks"]["source"] == "datasheet"
    assert report["hourly_price"] == 6 and server.seen[0][2]["model"] == "mine"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("cut", "cut short"),
        ((429, {"error": {"message": "busy\x1b[2J"}}), "HTTP 429: busy [2J"),
        ((200, {}), "not a stream"),
    ],
)
def test_a_failed_request_is_counted_and_shows_in_the_exit_status(server, fault, message):
    server.fault = lambda number, body: fault if number == 4 else None
    [run] = bench(server.url, status=3)["runs"]
    assert (run["completed"], run["failed"]) == (3, 1) and message in run["first_error"]


def test_the_runs_before_a_server_went_down_are_reported(server):
    server.fault = lambda number, body: (500, "down") if number > 6 else None
    with pytest.warns(UserWarning, match="every request failed: HTTP 500"):
        report = bench(server.url, "--rate 1000", status=3)
    assert not report["complete"] and len(report["runs"]) == 1


def test_a_server_without_ignore_eos_or_usage_is_still_measured(server):
    refusal = (400, {"error": {"message": "Unrecognized request argument supplied: ignore_eos"}})
    server.fault = lambda number, body: refusal if "ignore_eos" in body else "no usage"
    with pytest.warns(UserWarning, match="refuses ignore_eos|no usage"):
        assert bench(server.url)["runs"][0]["output_tokens"] == [5] * 4


def test_neither_a_redirect_nor_a_proxy_takes_a_request_elsewhere(server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)  # a proxy would be asked for the whole URL
    monkeypatch.setenv("no_proxy", "")
    server.fault = lambda number, body: (307, {})
    with pytest.raises(OptionError, match="HTTP 307") as refusal:
        bench(server.url.replace("//", "//me:secret@"))
    assert [path for path, *_ in server.seen] == ["/v1/completions"] and "secret" not in str(refusal.value)


def test_a_port_where_nothing_listens_is_named():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(OptionError, match=r"ConnectError.*check the URL"):
            bench(f"http://127.0.0.1:{reserved.getsockname()[1]}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batching static", "its own batching"),
        ("--quantization int8", "no effect on a server"),
        ("--hardware h100", "name the model"),
        ("--url /v1", "must begin with http"),
    ],
)
def test_what_cannot_apply_to_a_server_is_refused(server, flags, message):
    with pytest.raises(OptionError, match=message):
        bench(server.url, flags)
    assert not server.seen


@pytest.mark.slow
def test_pallasites_own_server_is_measured_over_both_endpoints(tiny_folder):
    with serving(tiny_folder, "--max-num-batched-tokens", 64, "--max-num-seqs", 64, key="secret") as server:
        for path in ("", "/v1/chat/completions"):
            [run] = bench(server.url + path, "--api-key secret --input-tokens 90")["runs"]
            assert run["input_tokens"] == pytest.approx([90] * 4, abs=2)  # here a word is four tokens
            assert (run["output_tokens"], run["cached_tokens"]) == ([5] * 4, 0)
        with pytest.raises(OptionError, match="HTTP 401"):
            bench(server.url, "--api-key wrong")
