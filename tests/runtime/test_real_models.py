"""Real checkpoints, against values that scripts/make_expected.py took from transformers."""

import json
from pathlib import Path

import numpy as np
import pytest

from pallasite import LLM, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=24)


@pytest.fixture(params=["smollm2", "gpt2", pytest.param("pythia", marks=pytest.mark.slow)])
def expected(request):
    return json.loads((Path(__file__).parents[1] / f"expected/{request.param}.json").read_text())


def logprob_errors(llm, expected):
    (scores,) = llm.score({"prompt_token_ids": expected["long"]["prompt_token_ids"]})
    assert scores.dtype == np.float32 and len(scores) > 900
    return np.abs(scores - expected["logprobs"])


def test_float32_matches_transformers(expected):
    llm = LLM(expected["model"], dtype="float32", max_num_batched_tokens=256)
    errors = logprob_errors(llm, expected)
    if "pythia" in expected["model"]:  # transformers' eager and sdpa differ by up to 6e-3 on it, 3e-4 on average
        assert errors.mean() < 1e-3 and errors.max() < 2e-2
    else:
        assert errors.max() < 2e-3
    prompts = [{"prompt_token_ids": expected["long"]["prompt_token_ids"]}, expected["short"]["prompt"]]
    results = dict(zip(["long", "short"], llm.generate(prompts, GREEDY), strict=True))
    if "chat" in expected:
        (results["chat"],) = llm.chat(expected["chat"]["messages"], GREEDY)
    for case, result in results.items():
        assert result.prompt_token_ids == expected[case]["prompt_token_ids"]
        assert result.outputs[0].token_ids == expected[case]["token_ids"]
        assert result.outputs[0].text == expected[case]["text"]


@pytest.mark.slow
def test_default_settings_stay_close_to_transformers(expected):
    assert logprob_errors(LLM(expected["model"]), expected).mean() < 0.02
