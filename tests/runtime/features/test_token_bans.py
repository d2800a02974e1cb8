"""`allowed_token_ids` and `bad_words`, alone and with the other features. The tiny model's tokens are bytes."""

import json
from dataclasses import replace

import pytest
from situations import assert_drafts_were_accepted_and_rejected

from pallasite import LLM, RequestError, SamplingParams, StructuredOutputsParams, run_batch

ABC = SamplingParams(seed=1, temperature=5, max_tokens=150, allowed_token_ids=list(b"abc"))
WORDS = ["ab", "cca"]


def text(llm, params, prompt="Iron"):
    return llm.generate(prompt, params)[0].outputs[0].text


def test_greedy_takes_the_likeliest_allowed_token(llm):
    first = SamplingParams(temperature=0, max_tokens=1, logprobs=5)
    ranked = list(llm.generate("Iron", first)[0].outputs[0].logprobs[0])
    (output,) = llm.generate("Iron", replace(first, allowed_token_ids=ranked[:1:-1]))[0].outputs
    assert output.token_ids == [ranked[2]]


def test_a_bad_word_never_appears_though_its_parts_do(llm):
    params = replace(ABC, bad_words=WORDS, prompt_logprobs=0)
    free, banned = (result.outputs[0].text for result in llm.generate(["x" * 99] * 2, [ABC, params]))
    assert set(free) == set(banned) == set("abc") and all(word in free for word in WORDS)
    assert "cc" in banned and "ca" in banned and not any(word in banned for word in WORDS)
    assert "".join(piece.text for piece in llm.stream("x" * 99, params)) == banned
    assert set(text(llm, replace(ABC, bad_words=["b"]))) == set("ac")


def test_bans_narrow_a_grammar_and_a_dead_end_fails_only_its_request(llm):
    params = SamplingParams(bad_words=["ab"], structured_outputs=StructuredOutputsParams(regex="(a[bc]){9}"))
    assert text(llm, params) == "ac" * 9
    with pytest.raises(RequestError, match="no token is allowed"):
        text(llm, replace(params, allowed_token_ids=list(b"ab")))
    assert text(llm, params) == "ac" * 9


def test_speculation_gives_the_same_tokens(llm, tiny_folder, monkeypatch):
    monkeypatch.setattr("pallasite.runtime.startup.CPU_BALANCE_ROWS", 50)
    fast = LLM(tiny_folder, speculative_config={"method": "ngram"}, max_num_batched_tokens=64, max_num_seqs=64)
    params = replace(ABC, bad_words=WORDS)
    results = fast.generate("abcca" * 9, params)
    assert_drafts_were_accepted_and_rejected(results)
    assert results[0].outputs == llm.generate("abcca" * 9, params)[0].outputs


def test_batch_lines_and_http_bodies_take_the_settings(llm, tmp_path):
    settings = {"allowed_token_ids": list(b"ab"), "bad_words": ["a"], "truncate_prompt_tokens": 2, "stop": "bbb"}
    line = {"prompt": "Iron", "include_stop_str_in_output": True, **settings}
    run_batch([line], tmp_path / "simple.jsonl", llm)
    run_batch([{"custom_id": "a", "url": "/v1/completions", "body": line}], tmp_path / "openai.jsonl", llm)
    simple, openai = (json.loads((tmp_path / name).read_text()) for name in ("simple.jsonl", "openai.jsonl"))
    body = openai["response"]["body"]
    assert simple["generated_text"] == body["choices"][0]["text"] == "bbb"
    assert simple["num_input_tokens"] == body["usage"]["prompt_tokens"] == 2


@pytest.mark.parametrize(
    "setting", [{"allowed_token_ids": []}, {"allowed_token_ids": [10**9]}, {"bad_words": "word"}, {"bad_words": [""]}]
)
def test_bad_lists_are_refused_by_name(llm, setting):
    with pytest.raises(RequestError, match=next(iter(setting))):
        llm.generate("Iron", SamplingParams(**setting))
