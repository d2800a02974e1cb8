"""Embeddings, CORS and vLLM's metric names over HTTP."""

import asyncio

import numpy as np
import openai
import pytest
from fastapi.testclient import TestClient
from fixtures.embedding_models import CASES, TEXTS, TOO_LONG, expected, write
from prometheus_client.parser import text_string_to_metric_families
from server.launch import serving

from pallasite import AsyncLLM, OptionError
from pallasite.server import create_app
from pallasite.server.options import ServerOptions

KEY, ORIGIN = "key", "http://localhost:3000"
OPTIONS = {"dtype": "float32", "max_num_batched_tokens": 16, "max_num_seqs": 4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("embedder"), **CASES["last_token"])


@pytest.fixture(scope="module")
def embedding_server(folder):
    flags = [part for name, value in OPTIONS.items() for part in ("--" + name.replace("_", "-"), value)]
    with serving(folder, *flags, "--served-model-name", "m", "--allowed-origins", ORIGIN + "/", key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def sdk(embedding_server):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{embedding_server.url}/v1", api_key=KEY, max_retries=0, http_client=direct) as client:
        yield client


@pytest.mark.slow
def test_every_form_gives_the_same_embedding_and_nothing_compiles(sdk, embedding_server):
    def embed(given, **fields):
        return [each.embedding for each in sdk.embeddings.create(model="m", input=given, **fields).data]

    compilations = embedding_server.metrics()["compilations_total"]
    from_base64 = embed(TEXTS)
    np.testing.assert_allclose(from_base64, expected("last_token")["plain"], atol=2e-5)
    np.testing.assert_allclose(embed(TEXTS, dimensions=8), expected("last_token")["eight_dimensions"], atol=2e-5)
    token_ids = [embedding_server.http.post("/tokenize", json={"prompt": text}).json()["tokens"] for text in TEXTS]
    assert embed(TEXTS, encoding_format="float") == embed(token_ids) == from_base64
    assert embed(TEXTS[0]) == embed(token_ids[0]) == from_base64[:1]
    assert sdk.embeddings.create(model="m", input=TEXTS).usage.total_tokens == sum(map(len, token_ids))
    assert embedding_server.metrics()["compilations_total"] == compilations


@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"input": ["a", TOO_LONG]}, "input", "context_length_exceeded"),
        ({"input": []}, "input", None),
        ({"input": ["a", [1]]}, "input", None),
        ({"input": [[1, "a"]]}, "input", None),
        ({"input": ["a"] * 2049}, "input", None),
        ({"input": "a", "dimensions": 99}, "dimensions", None),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format", None),
    ],
)
@pytest.mark.slow
def test_a_bad_field_is_a_400_that_names_it(sdk, fields, param, code):
    with pytest.raises(openai.BadRequestError) as refusal:
        sdk.embeddings.create(model="m", **fields)
    assert (refusal.value.param, refusal.value.code) == (param, code)


@pytest.mark.slow
def test_only_an_allowed_origin_passes_and_its_preflight_needs_no_key(embedding_server):
    def preflight(origin):
        asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        return embedding_server.http.options("/v1/embeddings", headers={"origin": origin, "authorization": "", **asked})

    allowed = preflight(ORIGIN)
    assert allowed.is_success and allowed.headers["access-control-allow-origin"] == ORIGIN
    assert "authorization" in allowed.headers["access-control-allow-headers"]
    assert "access-control-allow-origin" not in preflight("http://localhost:3001").headers
    keyless = embedding_server.http.post("/v1/embeddings", headers={"origin": ORIGIN, "authorization": ""})
    assert (keyless.status_code, keyless.headers["access-control-allow-origin"]) == (401, ORIGIN)


def test_origins_are_read_as_people_write_them():
    assert ServerOptions(allowed_origins=['["*"]']).origins == ["*"]
    assert ServerOptions(allowed_origins="https://A.test/, http://[::1]:80").origins == [
        "https://a.test",
        "http://[::1]:80",
    ]
    for mistake in "localhost:3000", "https://a.test/page", "https://*.a.test", "":
        with pytest.raises(OptionError, match="allowed_origins"):
            ServerOptions(allowed_origins=[mistake])


@pytest.mark.slow
def test_async_llm_embeds_and_its_app_allows_origins_only_when_told(folder):
    llm = AsyncLLM(folder, **OPTIONS)
    try:
        result = asyncio.run(llm.embed(TEXTS[0]))
        np.testing.assert_allclose(result.outputs.embedding, expected("last_token")["plain"][0], atol=2e-5)
        for options, header in ({}, None), ({"allowed_origins": [ORIGIN]}, ORIGIN):
            response = TestClient(create_app(llm, **options)).get("/v1/models", headers={"origin": ORIGIN})
            assert response.headers.get("access-control-allow-origin") == header
    finally:
        llm.close()


@pytest.mark.slow
def test_metrics_also_have_vllms_names_and_labels(sdk, embedding_server):
    sdk.embeddings.create(model="m", input=TEXTS)
    families = text_string_to_metric_families(embedding_server.http.get("/metrics").text)
    samples = {sample.name: sample for family in families for sample in family.samples}
    for ours, theirs in {
        "prompt_tokens_total": "prefix_cache_queries_total",
        "sequences_finished_total": "request_success_total",
        "e2e_request_latency_seconds_bucket": "e2e_request_latency_seconds_bucket",
    }.items():
        own, twin = samples[f"pallasite_{ours}"], samples[f"vllm:{theirs}"]
        assert twin.value == own.value > 0
        assert twin.labels == own.labels | {"model_name": "m", "engine": "0"}
    assert {"vllm:num_requests_waiting", "vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"} <= samples.keys()
