"""Uploads that stall, schemas that are slow or cannot be enforced, and a load balancer's probes."""

import contextlib
import http.client
import json
import signal

import psutil
import pytest
from server.launch import serving, wait_until

TEXT = "/v1/completions"
WIDE = {"properties": {f"p{index}": {} for index in range(12_000)}}
SET = {"type": "array", "items": {"enum": [0, 1]}, "maxItems": 2, "uniqueItems": True}
SMALL_ENGINE = "--max-num-batched-tokens", 16, "--max-num-seqs", 1


def shaped(schema, **more):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, **more}}
    return {"prompt": "a", "response_format": form}


@contextlib.contextmanager
def sending(server, body, missing_bytes=0):
    data = json.dumps(body).encode()
    headers = dict(server.http.headers) | {"content-length": len(data) + missing_bytes}
    with contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)) as connection:
        connection.request("POST", TEXT, data, headers)
        yield connection


def busy_compilers(server):
    busy = []
    for child in psutil.Process(server.process.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if any(thread.user_time > 0.3 for thread in child.threads()[1:]):
                busy.append(child)
    return busy


@pytest.mark.parametrize("path", ["/health", "/v1/models", "/v1/models/tiny", "/metrics", "/openapi.json"])
def test_head_answers_as_get_does(server, path):
    head, get = server.http.head(path), server.http.get(path)
    assert (head.status_code, head.content, head.headers["content-type"]) == (200, b"", get.headers["content-type"])
    keyless = server.http.head(path, headers={"authorization": ""})
    assert keyless.status_code == (200 if path == "/health" else 401)


@pytest.mark.parametrize("stream", [False, True])
def test_an_unenforced_keyword_is_named_in_a_header(server, stream):
    response = server.http.post(TEXT, json=shaped(SET) | {"stream": stream})
    assert response.status_code == 200 and response.headers["pallasite-unenforced-keywords"] == "uniqueItems"


@pytest.mark.parametrize(
    "body", [shaped(SET, strict=True), {"prompt": "a", "structured_outputs": {"json": SET, "strict": True}}]
)
def test_strict_refuses_an_unenforced_keyword(server, body):
    response = server.http.post(TEXT, json=body)
    assert response.status_code == 400 and "cannot enforce uniqueItems" in response.text


def test_slow_schemas_hold_up_no_long_body_and_end_with_their_clients(server):
    with sending(server, shaped(WIDE)), sending(server, shaped(WIDE)):
        compilers = wait_until(lambda: len(busy := busy_compilers(server)) == 2 and busy)
        assert server.http.post(TEXT, json={"prompt": "a", "max_tokens": 0, "user": "x" * 40_000}).status_code == 200
        assert all(compiler.is_running() for compiler in compilers)
    most_seconds = 0
    for compiler in compilers:
        with contextlib.suppress(psutil.NoSuchProcess):
            while True:
                most_seconds = max(most_seconds, compiler.cpu_times().user)
                with contextlib.suppress(psutil.TimeoutExpired):
                    compiler.wait(0.02)
    assert most_seconds < 1.8  # of processor time; left alone, each would use up its 2 s


@pytest.mark.slow
def test_a_huge_schema_is_refused_with_the_limit(server):
    response = server.http.post(TEXT, json=shaped(WIDE))
    assert response.status_code == 400 and "over 2 s to compile" in response.text


@pytest.mark.slow
def test_a_stalled_upload_times_out(tiny_folder):
    with serving(tiny_folder, *SMALL_ENGINE, "--upload-timeout", 0.5) as server, sending(server, {}, 10) as upload:
        response = upload.getresponse()
        assert (response.status, response.will_close) == (408, True)
        assert "after 2 bytes" in json.load(response)["error"]["message"]


@pytest.mark.slow
def test_the_end_of_the_drain_gives_uploads_and_compilations_a_503(tiny_folder):
    with (
        serving(tiny_folder, *SMALL_ENGINE, "--drain-seconds", 0) as server,
        sending(server, {}, 10) as upload,
        sending(server, shaped(WIDE)) as compilation,
    ):
        server.http.get("/health")  # by its answer, the server has taken up the calls before it
        server.process.send_signal(signal.SIGTERM)
        assert [call.getresponse().status for call in (upload, compilation)] == [503, 503]
        assert server.process.wait(60) == 0 and "Traceback" not in server.log.read_text()
