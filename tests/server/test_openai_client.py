"""A real server process through the official client. `LLM` on the same model gives the expected values."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest
from tiny import BOS, EOS

from pallasite import SamplingParams

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on the completions endpoint

HELLO = [{"role": "user", "content": "Hello"}]
ONLY_ABC = dict.fromkeys(b"abc", 100)


def offline(llm, prompt, **settings):
    return llm.generate(prompt, SamplingParams(**settings))[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 0.7, "top_p": 0.6, "n": 3},
        {"presence_penalty": 2, "logit_bias": ONLY_ABC},
        {"frequency_penalty": 2, "logit_bias": ONLY_ABC},
        {"repetition_penalty": 3, "temperature": 0},
        {"top_k": 3},
        {"min_p": 0.5},
        {"stop": ["bc", "cc", "aaa", "v", "w"], "logit_bias": ONLY_ABC},
        {"stop_token_ids": [97, 98], "logit_bias": ONLY_ABC},
        {"min_tokens": 5, "logit_bias": {EOS: 100}},
        {"ignore_eos": True, "skip_special_tokens": False, "logit_bias": {EOS: 100}},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_each_setting_acts_as_it_does_offline_whole_and_streamed(client, llm, settings):
    expected = [(o.text, o.finish_reason) for o in offline(llm, "Once", seed=3, max_tokens=40, **settings).outputs]
    call = {"model": "tiny", "prompt": "Once", "seed": 3, "max_tokens": 40, "extra_body": settings}
    assert [(c.text, c.finish_reason) for c in client.completions.create(**call).choices] == expected
    pieces = [chunk.choices[0] for chunk in client.completions.create(**call, stream=True)]
    for index, (text, reason) in enumerate(expected):
        own = [piece for piece in pieces if piece.index == index]
        assert "".join(piece.text for piece in own) == text
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + [reason]


def test_a_prompt_has_four_forms_and_choices_count_through_the_prompts(client, llm):
    def texts(prompt, **extra):
        answer = client.completions.create(model="org/alias", prompt=prompt, n=2, seed=1, extra_body=extra)
        assert [choice.index for choice in answer.choices] == list(range(len(answer.choices)))
        return [choice.text for choice in answer.choices]

    a, b = ([o.text for o in offline(llm, text, n=2, seed=1, max_tokens=16).outputs] for text in "ab")
    assert texts("a") == texts([BOS, 97]) == a
    assert texts(["a", "b"]) == texts([[BOS, 97], [BOS, 98]]) == a + b
    assert texts("a", add_special_tokens=False) == texts([97], use_beam_search=False) != a


def test_chat_streams_the_role_with_the_first_token_and_the_usage_last(client, llm):
    settings = {"seed": 1, "max_tokens": 12, "logit_bias": ONLY_ABC}
    expected = llm.chat(HELLO, SamplingParams(**settings))[0]
    whole = client.chat.completions.create(model="tiny", messages=HELLO, **settings)
    assert (whole.choices[0].message.role, whole.choices[0].message.content) == ("assistant", expected.outputs[0].text)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(expected.prompt_token_ids), 12)
    *chunks, last = client.chat.completions.create(
        model="tiny", messages=HELLO, stream=True, stream_options={"include_usage": True}, **settings
    )
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * 11
    assert [delta.content for delta in deltas] == list(expected.outputs[0].text)
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    assert {chunk.id for chunk in chunks} == {last.id}


def test_the_wire_format_is_events_that_end_with_done(server):
    options = {"continuous_usage_stats": True}
    body = {"prompt": "a", "max_tokens": 2, "ignore_eos": True, "stream": True, "stream_options": options}
    response = server.http.post("/v1/completions", json=body)
    *events, done, after = response.text.split("\n\n")
    assert response.headers["content-type"] == "text/event-stream" and (done, after) == ("data: [DONE]", "")
    assert [json.loads(event.removeprefix("data: "))["usage"]["completion_tokens"] for event in events] == [1, 2]


def test_nulls_text_parts_and_the_developer_role_read_like_the_plain_forms(client, llm):
    plain = [{"role": "system", "content": "Be\nbrief"}, {"role": "assistant", "content": "Yes"}, *HELLO]
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]
    echoed = {"role": "assistant", "content": "Yes", "refusal": None, "tool_calls": [], "annotations": []}
    nulls = dict.fromkeys(["n", "stop", "top_p", "logprobs", "stream_options", "response_format", "tools", "user"])
    messages = [{"role": "developer", "content": parts}, echoed, *HELLO]
    answer = client.chat.completions.create(model="tiny", messages=messages, seed=2, max_completion_tokens=9, **nulls)
    assert answer.choices[0].message.content == llm.chat(plain, SamplingParams(seed=2, max_tokens=9))[0].outputs[0].text


def test_echo_scores_every_prompt_token_and_one_more_as_the_harness_expects(client, llm):
    ids = [BOS, *"né là".encode()]
    call = {"model": "tiny", "echo": True, "logprobs": 1, "temperature": 0}
    for bias in ({EOS: 100}, {}):
        scores = client.completions.create(prompt=[ids], max_tokens=1, logit_bias=bias, **call).choices[0].logprobs
        assert scores.token_logprobs[:-1] == [None, *llm.score({"prompt_token_ids": ids})[0].tolist()]
    assert scores.token_logprobs[-1] == max(scores.top_logprobs[-1].values())
    whole = client.completions.create(prompt="né là", max_tokens=0, **call).choices[0]
    assert whole.text == "né là" and whole.logprobs.tokens[:5] == ["<s>", "n", r"bytes:\xc3", r"bytes:\xa9", " "]
    assert whole.logprobs.text_offset == [0, 0, 1, 2, 2, 3, 4, 5]
    call |= {"prompt": "né", "max_tokens": 2, "n": 2, "logit_bias": ONLY_ABC, "stream": True}
    second = [chunk.choices[0] for chunk in client.completions.create(**call) if chunk.choices[0].index == 1]
    assert [piece.logprobs.text_offset for piece in second] == [[0, 0, 1, 2, 2], [3]] and second[0].text[:2] == "né"


def test_chat_logprobs_have_the_bytes_of_split_characters(client, llm):
    expected = llm.chat(HELLO, SamplingParams(seed=4, max_tokens=9, logprobs=3, logit_bias={0xC3: 9}))[0].outputs[0]
    call = {"seed": 4, "max_tokens": 9, "logprobs": True, "top_logprobs": 3, "logit_bias": {0xC3: 9}}
    entries = client.chat.completions.create(model="tiny", messages=HELLO, **call).choices[0].logprobs.content
    assert 0xC3 in expected.token_ids and [entry.bytes for entry in entries] == [[t] for t in expected.token_ids]
    for entry, token, step in zip(entries, expected.token_ids, expected.logprobs, strict=True):
        assert entry.logprob == step[token].logprob
        assert [top.logprob for top in entry.top_logprobs] == sorted((s.logprob for s in step.values()), reverse=True)[
            :3
        ]
    chunks = client.chat.completions.create(model="tiny", messages=HELLO, stream=True, **call)
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == entries


def test_response_formats_shape_the_output(client):
    class Rock(pydantic.BaseModel):
        kind: Literal["iron", "stone"]
        fell: bool

    call = {"model": "tiny", "messages": HELLO, "seed": 0}
    assert isinstance(client.chat.completions.parse(response_format=Rock, **call).choices[0].message.parsed, Rock)
    closing = dict.fromkeys(b'"}', 20)
    free = client.chat.completions.create(response_format={"type": "json_object"}, logit_bias=closing, **call)
    assert isinstance(json.loads(free.choices[0].message.content), dict)
    chosen = client.chat.completions.create(extra_body={"structured_outputs": {"choice": ["yes", "no"]}}, **call)
    assert chosen.choices[0].message.content in ("yes", "no")


def test_concurrent_calls_each_get_their_answer_alone_with_no_compilation(client, server, llm):
    def text(seed):
        chunks = client.completions.create(model="tiny", prompt="x" * seed * 9, seed=seed, max_tokens=30, stream=True)
        return "".join(chunk.choices[0].text for chunk in chunks)

    compiled = server.metrics()["compilations_total"]
    with ThreadPoolExecutor(16) as threads:
        texts = list(threads.map(text, range(1, 17)))
    assert texts == [offline(llm, "x" * seed * 9, seed=seed, max_tokens=30).outputs[0].text for seed in range(1, 17)]
    assert server.metrics()["compilations_total"] == compiled > 0


def test_models_are_listed_and_an_unknown_one_is_not_found(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("tiny", 640), ("org/alias", 640)]
    assert client.models.retrieve("org/alias").id == "org/alias"
    with pytest.raises(openai.NotFoundError, match="'other' is not served here; ask for tiny") as caught:
        client.completions.create(model="other", prompt="a")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


def test_tokenize_and_detokenize(server):
    def post(url, **body):
        return server.http.post(url, json=body).raise_for_status().json()

    assert post("/tokenize", prompt="hé") == {"count": 4, "max_model_len": 640, "tokens": [BOS, *"hé".encode()]}
    assert post("/tokenize", prompt="h", add_special_tokens=False)["tokens"] == [104]
    assert post("/tokenize", messages=HELLO)["tokens"] == [BOS, *b"[user] Hello\n[assistant] "]
    assert post("/tokenize", messages=HELLO, chat_template_kwargs={"self": 1, "bos_token": "x"})["tokens"][0] == 120
    still_open = post("/tokenize", messages=HELLO, continue_final_message=True, add_generation_prompt=False)
    assert post("/detokenize", tokens=still_open["tokens"]) == {"prompt": "<s>[user] Hello"}


def test_metrics_count_what_was_served(client, server):
    before = server.metrics()
    for _ in range(2):
        answer = client.completions.create(model="tiny", prompt="m" * 99, n=2, max_tokens=5, logit_bias=ONLY_ABC)
    after, cached = server.metrics(), answer.usage.prompt_tokens_details.cached_tokens
    expected = {
        "prompt_tokens_total": 200,
        "prefix_cache_hits_total": cached,
        "generation_tokens_total": 20,
        "time_to_first_token_seconds_count": 4,
        "inter_token_latency_seconds_count": 16,
        "e2e_request_latency_seconds_count": 2,
        "request_prompt_tokens_sum": 200,
        "request_generation_tokens_sum": 20,
        "sequences_finished_total:length": 4,
    }
    assert {name: after[name] - before[name] for name in expected} == expected and cached > 0


def test_the_example_runs(client, server):
    command = [sys.executable, Path(__file__).parents[2] / "examples/http_client.py", f"{server.url}/v1"]
    output = subprocess.check_output(command, env=os.environ | {"PALLASITE_API_KEY": client.api_key}, timeout=120)
    assert b"\nMineral(colour=" in output
