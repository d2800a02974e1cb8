"""Sampling, through the engine, against distributions worked out with a sort in NumPy."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats
from tiny import EOS, random_prompt

from pallasite import SamplingParams
from pallasite.model.ops.reference.draw import gumbel_noise

PROMPT = random_prompt(5)
TOKENS = 258


def next_logprobs(llm, token_ids):
    """Of every token that the tokenizer has."""
    return np.array([s[-1] for s in llm.score([{"prompt_token_ids": [*token_ids, t]} for t in range(TOKENS)])], float)


@pytest.fixture(scope="module")
def logprobs(llm):
    return next_logprobs(llm, PROMPT["prompt_token_ids"])


def distribution(logprobs, temperature=1.0, min_p=0.0, top_k=TOKENS, top_p=1.0):
    order = np.argsort(-logprobs)
    p = special.softmax(logprobs[order] / temperature)
    p = p * (p >= min_p * p[0]) * (np.arange(TOKENS) < top_k)
    p = p * (np.cumsum(p) - p < top_p * p.sum())
    return (p / p.sum())[np.argsort(order)]


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0.6}, {"top_k": 7}, {"top_p": 0.5}, {"min_p": 0.2}, {"temperature": 3, "top_p": 0.95},
     {"temperature": 1.5, "min_p": 0.05, "top_k": 30, "top_p": 0.6}],
    ids=str,
)  # fmt: skip
def test_samples_follow_the_filtered_distribution(llm, logprobs, settings):
    results = llm.generate([PROMPT] * 3, [SamplingParams(n=1000, max_tokens=1, seed=s, **settings) for s in range(3)])
    counts = np.bincount([o.token_ids[0] for result in results for o in result.outputs], minlength=TOKENS)
    expected = distribution(logprobs, **settings) * 3000
    assert len(counts) == TOKENS and not counts[expected == 0].any()
    assert counts[expected > 10].all()
    common, rare = expected >= 5, (expected > 0) & (expected < 5)
    pooled = ([*values[common], *[values[rare].sum()] * int(rare.any())] for values in (counts, expected))
    assert stats.chisquare(*pooled).pvalue > 1e-3


def test_noise_is_gumbel_and_independent_across_tokens_positions_and_seeds():
    keys = np.array([[1, 2], [1, 2], [1, 3], [2, 2]], np.uint32)
    noise = np.asarray(gumbel_noise(keys, np.array([0, 1, 0, 0], np.int32), 100_001))
    assert stats.kstest(noise.ravel(), "gumbel_r").pvalue > 1e-3
    assert np.abs(np.corrcoef([*noise[:, 1:], noise[0, :-1]]) - np.eye(5)).max() < 0.015


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 1e-45}, {"temperature": 1e-7}, {"top_p": 0}, {"top_p": 1e-12}, {"top_k": 1}, {"min_p": 1}],
    ids=str,
)
def test_extreme_settings_leave_the_likeliest_token(llm, settings):
    params = [SamplingParams(max_tokens=12, **each) for each in (settings, {"temperature": 0})]
    extreme, greedy = llm.generate([PROMPT] * 2, params)
    assert extreme.outputs == greedy.outputs


def test_a_top_k_above_the_vocabulary_keeps_all(llm):
    results = llm.generate([PROMPT] * 3, [SamplingParams(max_tokens=20, seed=1, top_k=k) for k in (10**30, -1, 0)])
    assert results[0].outputs == results[1].outputs == results[2].outputs


def test_bias_and_penalties_follow_their_definitions(llm):
    bias = {7: 9.0, PROMPT["prompt_token_ids"][0]: 8.0, 9: 8.5}
    params = SamplingParams(temperature=0, max_tokens=8, logit_bias=bias, presence_penalty=0.7, frequency_penalty=1.5)
    tokens = llm.generate(PROMPT, params)[0].outputs[0].token_ids
    assert max(np.bincount(tokens)) > 1 and len(set(tokens)) > 2
    for step, token in enumerate(tokens):
        counts = np.bincount(tokens[:step], minlength=TOKENS)
        scores = next_logprobs(llm, PROMPT["prompt_token_ids"] + tokens[:step]) - 1.5 * counts - 0.7 * (counts > 0)
        scores[list(bias)] += list(bias.values())
        assert token == scores.argmax()


def test_repetition_penalty_divides_positive_logits_of_prompt_and_output(llm):
    bias = dict.fromkeys([1, 2, 3], 100.0) | {4: 70.0}
    params = SamplingParams(temperature=0, max_tokens=4, logit_bias=bias, repetition_penalty=2.0)
    tokens = llm.generate({"prompt_token_ids": [1]}, params)[0].outputs[0].token_ids
    assert sorted(tokens[:2]) == [2, 3] and tokens[2] == 4 and tokens[3] in (1, 2, 3)


def test_logprobs_are_taken_before_temperature_bias_and_filters(llm, logprobs):
    rare = int(logprobs.argmin())
    params = SamplingParams(max_tokens=1, top_k=1, temperature=0.3, logit_bias={rare: 100}, logprobs=20)
    output = llm.generate(PROMPT, params)[0].outputs[0]
    (step,) = output.logprobs
    assert output.token_ids == [rare] and output.cumulative_logprob == logprobs[rare] and step[rare].rank == TOKENS
    top = sorted((token for token in step if token != rare), key=lambda token: step[token].rank)
    assert [step[token].rank for token in top] == list(range(1, 21))
    assert top == np.argsort(-logprobs)[:20].tolist()
    assert [step[token].logprob for token in top] == logprobs[top].tolist()


def test_ids_that_the_tokenizer_lacks_are_never_listed_among_the_likeliest(llm):
    (result,) = llm.generate(random_prompt(30), SamplingParams(max_tokens=10, logprobs=20, prompt_logprobs=20, seed=0))
    steps = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    assert max(token for step in steps for token in step) < TOKENS
    assert all(set(range(1, 21)) <= {entry.rank for entry in step.values()} for step in steps)


def test_ids_that_the_tokenizer_lacks_are_never_sampled(llm):
    params = SamplingParams(max_tokens=200, temperature=100, logit_bias={265: 100}, ignore_eos=True, seed=0)
    assert max(llm.generate(PROMPT, params)[0].outputs[0].token_ids) < TOKENS


def test_min_tokens_holds_back_every_stop(llm):
    eager = SamplingParams(temperature=0, logit_bias={EOS: 100, 65: 90, 66: 80}, stop_token_ids=[65], stop="B")
    params = [eager, replace(eager, min_tokens=3)]
    assert [result.outputs[0].token_ids for result in llm.generate([PROMPT] * 2, params)] == [[EOS], [66, 66, 66, EOS]]


def test_samples_differ_by_index_and_by_seed_but_repeat(llm):
    params = [
        SamplingParams(max_tokens=12, n=n, seed=seed) for n, seed in [(3, 5), (2, 5), (1, 6), (1, None), (1, None)]
    ]
    three, two, *others = ([tuple(o.token_ids) for o in r.outputs] for r in llm.generate([PROMPT] * 5, params))
    assert three[:2] == two
    assert len({*three, *(other[0] for other in others)}) == 6
