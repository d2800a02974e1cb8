"""Patching the residual stream as a request's setting, inside the batching loop."""

import jax
import numpy as np
import pytest
import tiny
from compiles import compilations
from fixtures import cases, inspections
from situations import assert_drafts_were_accepted_and_rejected, preempted, write_draft_model

from pallasite import LLM, Patch, RequestError, SamplingParams
from pallasite.runtime.execution import memory

GREEDY = {"temperature": 0, "max_tokens": 10, "ignore_eos": True, "logprobs": 0}
PROMPT = tiny.random_prompt(70, seed=31)
VALUES = inspections.drawn("values", (80, 72)) * 5
STAGES_OF_SHARDS = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}


def result(llm, prompt=PROMPT, **settings):
    return llm.generate(prompt, SamplingParams(**GREEDY | settings))[0]


def answer(finished):
    return finished.outputs[0].token_ids, finished.outputs[0].cumulative_logprob


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param("llama3", {}, marks=pytest.mark.slow),
        pytest.param("gpt2", STAGES_OF_SHARDS, marks=pytest.mark.exhaustive),
        *(pytest.param(name, {}, marks=pytest.mark.exhaustive) for name in cases.FAMILIES if name != "llama3"),
    ],
)
def test_a_patched_prompt_in_chunks_matches_transformers(name, layout, tmp_path):
    llm = LLM(cases.write(tmp_path, name), dtype="float32", max_num_batched_tokens=8, max_num_seqs=4, **layout)
    token_ids, width = inspections.TOKEN_IDS, llm._engine.model.config.width
    values = inspections.drawn("residual", (1, len(token_ids), width))
    patch = Patch("residual", 1, values, inspections.PATCHED_POSITIONS["residual"])
    scored = result(llm, {"prompt_token_ids": token_ids}, max_tokens=0, prompt_logprobs=0, patches=patch)
    scores = [step[token].logprob for step, token in zip(scored.prompt_logprobs[1:], token_ids[1:], strict=True)]
    np.testing.assert_allclose(scores, inspections.expected(name)["residual_patched"], rtol=0, atol=1e-3)


def test_patches_of_the_prompt_and_of_generated_tokens_match_the_flax_model(llm):
    patches = [Patch("residual", 0, VALUES[:79], [3, 66, 72]), Patch("residual", 1, VALUES[0], [66, 78], add=True)]
    token_ids, logprob = answer(result(llm, patches=patches))
    logits, _ = llm.model.inspect([PROMPT["prompt_token_ids"] + token_ids[:-1]], patches=patches)
    logprobs = np.asarray(jax.nn.log_softmax(logits[0, 69:]))
    assert logprob == pytest.approx(logprobs[np.arange(10), token_ids].sum(), abs=0.02)  # a 16-bit cache
    assert token_ids != answer(result(llm))[0]


def test_patches_apply_in_order_after_steering_and_hidden_states_show_them(llm):
    probe = {"max_tokens": 0, "hidden_states": [1], "steering": {1: cases.DIRECTION}}
    expected = result(llm, **probe).outputs[0].hidden_states[1].copy()
    patches = [
        Patch("residual", 1, 7.0, [2, 5], add=True),
        Patch("residual", -2, VALUES[:70], [2, -1]),
        Patch("residual", 1, VALUES[0], np.arange(70) == 69, add=True),
    ]
    expected[5] += 7
    expected[2], expected[69] = VALUES[2], VALUES[69] + VALUES[0]
    np.testing.assert_array_equal(result(llm, **probe, patches=patches).outputs[0].hidden_states[1], expected)


def test_another_prompt_s_whole_stream_gives_that_prompt_s_next_token(llm):
    other = result(llm, tiny.random_prompt(70, seed=32), max_tokens=1, hidden_states=[1])
    patch = Patch("residual", 1, other.outputs[0].hidden_states[1])
    assert answer(result(llm, max_tokens=1, patches=patch)) == answer(other) != answer(result(llm, max_tokens=1))


@pytest.mark.parametrize("name", [None, pytest.param("lfm2", marks=pytest.mark.exhaustive)])
def test_the_prefix_cache_serves_only_up_to_a_patch_that_differs(name, llm, tmp_path):
    if name:
        llm = LLM(cases.write(tmp_path, name), max_num_batched_tokens=64, max_num_seqs=8)
    prompt = tiny.random_prompt(70, seed=33)
    each = [
        None,
        Patch("residual", 0, VALUES[0], 40),
        Patch("residual", 0, VALUES[1], 40),
        Patch("residual", 0, VALUES[0], 41),
        Patch("residual", 1, VALUES[0], 40),
        Patch("residual", 0, VALUES[0], 40, add=True),
        Patch("residual", 0, VALUES[0], 31),
    ]
    first = [result(llm, prompt, patches=patch) for patch in each]
    assert [own.num_cached_tokens for own in first] == [0, 32, 32, 32, 32, 32, 0]
    again = llm.generate([prompt] * len(each), [SamplingParams(**GREEDY, patches=patch) for patch in each])
    assert [own.num_cached_tokens for own in again] == [64] * len(each)
    uncached = [answer(result(llm, prompt, patches=patch, hidden_states=[0])) for patch in each]
    assert list(map(answer, first)) == list(map(answer, again)) == uncached
    assert len({logprob for _, logprob in uncached}) == len(each)


@pytest.mark.parametrize(
    "drafter", [pytest.param("ngram", marks=pytest.mark.slow), pytest.param("model", marks=pytest.mark.exhaustive)]
)
def test_patches_survive_drafts_and_preemption(drafter, llm, tiny_folder, tmp_path):
    if drafter == "ngram":
        speculation, sampling = {"method": "ngram"}, {"logit_bias": {5: 8.0, 9: 8.0}}
    else:
        speculation, sampling = {"model": str(write_draft_model(tmp_path))}, {"temperature": 3, "seed": 1}
    pool = int(4.9 * memory.page_bytes(llm._engine.model))
    tight = LLM(tiny_folder, speculative_config=speculation, kv_cache_memory_bytes=pool, max_num_batched_tokens=16)
    patch = Patch("residual", 1, VALUES / 20, range(10, 69, 3), add=True)
    prompts = [tiny.random_prompt(30, seed) for seed in range(2)]
    settings = GREEDY | sampling | {"max_tokens": 40}
    results = tight.generate(prompts, SamplingParams(**settings, patches=patch))
    assert_drafts_were_accepted_and_rejected(preempted(results))
    for prompt, own in zip(prompts, results, strict=True):
        assert answer(own) == answer(result(llm, prompt, **settings, patches=patch))
        assert answer(own) != answer(result(llm, prompt, **settings))


def test_a_sweep_over_layers_and_positions_compiles_only_once(llm):
    prompt = tiny.random_prompt(20, seed=34)
    result(llm, prompt, patches=Patch("residual", 0, VALUES[0], 0))
    with compilations() as events:
        for layer, position in [(1, 0), (0, 5), (1, [7, -1])]:
            result(llm, prompt, patches=Patch("residual", layer, VALUES[layer], position, add=bool(layer)))
    assert not events


@pytest.mark.parametrize(
    ("patches", "message"),
    [
        ({1: VALUES}, "a pallasite.Patch, or a list of them"),
        (Patch("mixer", 0, 0.0), "patches only 'residual'; use llm.model.inspect"),
        (Patch("residual", 2, 0.0), "have had the final norm"),
        (Patch("residual", 3, 0.0), "from 0 .the embeddings. to 1"),
        (Patch("residual", 1, 0.0, 79), "the prompt has 70 tokens, and the model reads at most 79"),
        (Patch("residual", 1, 0.0, [1.5]), "whole numbers as positions"),
        (Patch("residual", 1, 0.0, [True, False]), "a mask of the prompt's 70 tokens"),
        (Patch("residual", 1, VALUES[:, :71]), r"give \[72\], or \[tokens, 72\]"),
        (Patch("residual", 1, VALUES[:2], [4, 9]), "row p is for position p; give 70"),
        (Patch("residual", 1, VALUES, -1), "80 rows of values for a prompt of 70 tokens"),
        (Patch("residual", 1, np.nan), "NaN or infinity"),
        (Patch("residual", 1, "zero"), "not numbers"),
    ],
)
def test_a_mistaken_patch_is_refused_on_admission(llm, patches, message):
    with pytest.raises(RequestError, match=message):
        result(llm, patches=patches)
