"""Bad input to a real server process: a 4xx in OpenAI's shape, which names the cause."""

import json
import socket
import subprocess
import sys

import httpx
import pytest
from server.launch import wait_until
from typer.testing import CliRunner

from pallasite import OptionError
from pallasite.cli import app

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
VALID = {TEXT: {"prompt": "a"}, CHAT: {"messages": [{"role": "user", "content": "a"}]}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def error_of(response, status):
    assert response.status_code == status, response.text
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.json()["error"]


def schema(content):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": content}}}


@pytest.mark.parametrize(
    ("url", "change", "named"),
    [
        (CHAT, {"tools": [{"type": "function", "function": {"name": "f"}}]}, "template has no tools"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"messages": [{"role": "tool", "content": "1"}]}, "template has no tools"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}]}, "tool_calls.0.function is missing"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "'image_url'"),
        (CHAT, {"modalities": ["text", "audio"]}, "'audio'"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages.0.content is missing"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "20"),
        (CHAT, {"max_completion_tokens": -1}, "max_completion_tokens is -1"),
        (CHAT, {"messages": None, "prompt": "a"}, f"send this to {TEXT}"),
        (TEXT, {"prompt": None} | VALID[CHAT], f"send this to {CHAT}"),
        (CHAT, schema({"type": "rock"}), "rock"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "json_schema is missing"),
        (TEXT, {"suffix": "end"}, "not support 'suffix'"),
        (TEXT, {"prompt_logprobs": 0}, "not support 'prompt_logprobs'"),
        (TEXT, {"best_of": 3}, "best_of"),
        (TEXT, {"n": 129}, "128"),
        (TEXT, {"n": 128, "prompt": ["a"] * 9}, "1,024"),
        (TEXT, {"n": 128, "prompt": "a" * 99, "echo": True, "logprobs": 20}, "lower n"),
        (TEXT, {"max_tokens": 639}, "has 2 tokens and asks for 639 more"),
        (TEXT, {"max_tokens": 10**30}, "lower max_tokens"),
        (TEXT, {"temperature": "1"}, "temperature"),
        (TEXT, {"temperature": 10**400}, "temperature"),
        (TEXT, {"top_p": 2}, "top_p"),
        (TEXT, {"logit_bias": {"rock": 1}}, "logit_bias"),
        (TEXT, {"logit_bias": {"270": 1}}, "270"),
        (TEXT, {"prompt": []}, "prompt"),
        (TEXT, {"prompt": ["a", [1]]}, "prompt"),
        (TEXT, {"prompt": [[1], [True]]}, "prompt 1"),
        (TEXT, {"prompt": "\ud800"}, "surrogate"),
        (TEXT, {"\ud800": 1}, "ud800"),
        (TEXT, {"prompt": "a" * 3_000_000, "stream": True}, "shorten it"),
        (TEXT, schema(json.loads('{"items":' * 70 + "{}" + "}" * 70)), "nested more than 64"),
        ("/tokenize", {}, "prompt or messages"),
        ("/detokenize", {"tokens": [270]}, "270"),
        ("/detokenize", {"tokens": [1] * 641}, "640"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_or_unsupported_field_is_named(server, url, change, named):
    response = server.http.post(url, content=json.dumps(VALID.get(url, {}) | change))
    assert named in error_of(response, 400)["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b'{"prompt": "a", "top_p": NaN}', b"[" * 99_999], ids=len)
def test_a_body_that_is_no_json_object_is_refused(server, body):
    assert "the body" in error_of(server.http.post(TEXT, content=body), 400)["message"]


def test_a_large_body_is_refused_declared_or_not(server):
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=30) as connection:
        key = server.http.headers["authorization"]
        head = f"POST {TEXT} HTTP/1.1\r\nhost: x\r\nauthorization: {key}\r\ncontent-length: {1 << 40}\r\n\r\n"
        connection.sendall(head.encode())
        assert connection.recv(99).startswith(b"HTTP/1.1 413")
    assert "4 MiB" in error_of(server.http.post(TEXT, content=iter([b" " * (1 << 20)] * 5)), 413)["message"]
    assert "brackets" in error_of(server.http.post(TEXT, json={"prompt": [[]] * 300_000}), 413)["message"]


def test_everything_but_health_needs_the_key(server):
    key = server.http.headers["authorization"].split()[1]
    routes = [("POST", url) for url in (TEXT, CHAT, "/tokenize", "/detokenize")]
    routes += [("GET", url) for url in ("/v1/models", "/v1/models/tiny", "/metrics", "/openapi.json")]
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        assert stranger.get("/health").json() == {"status": "ready"}
        for header in (None, f"Bearer {key}x", f"Basic {key}", b"Bearer \xe9"):
            for method, url in routes:
                response = stranger.request(method, url, headers={"authorization": header} if header else {})
                assert error_of(response, 401)["code"] == "invalid_api_key"


def test_wrong_paths_and_methods_get_errors_of_the_same_shape(server):
    assert "/v1/moderations" in error_of(server.http.post("/v1/moderations"), 404)["message"]
    assert "end in /v1" in error_of(server.http.post("/chat/completions"), 404)["message"]
    assert "GET" in error_of(server.http.get(TEXT), 405)["message"]


def test_prompts_stay_out_of_the_log_and_the_default_address_is_loopback(server):
    for change in ({}, {"top_p": 9}, {"stream": True}):
        server.http.post(f"{TEXT}?note=secret", json={"prompt": "secret"} | change)
    assert "secret" not in server.log.read_text() and "Listening on http://127.0.0.1:" in server.log.read_text()


@pytest.mark.parametrize(("flag", "value"), [("--api-key", ""), ("--max-queue", "0"), ("--served-model-name", "")])
def test_a_bad_flag_is_refused_before_the_model_loads(flag, value):
    with pytest.raises(OptionError):
        CliRunner().invoke(app, ["serve", "./no-such-model", "--port", "0", flag, value], catch_exceptions=False)


def test_a_port_in_use_is_refused_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OptionError, match="choose another --host"):
        CliRunner().invoke(app, f"serve ./no-such-model --port {taken.getsockname()[1]}", catch_exceptions=False)


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(server, tmp_path):
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", "--seed", "1"]
    command += ["--header", f"Authorization: {server.http.headers['authorization']}", "--phases", "fuzzing"]
    command += ["--checks", "not_a_server_error", "--max-examples", "15"]
    before = server.metrics()
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    wait_until(server.is_idle)
    after = server.metrics()
    assert all(after[name] > before[name] for name in ("http_errors_total:400", "generation_tokens_total"))
