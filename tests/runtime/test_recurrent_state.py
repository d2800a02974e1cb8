"""A model with a recurrent state resumes wherever it can, and gives the bits that it gives from the start."""

from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import pytest
from fixtures import cases
from situations import assert_drafts_were_accepted_and_rejected
from tiny import random_prompt

from pallasite import LLM, BeamSearchParams, OptionError, SamplingParams
from pallasite.evaluation import Predictor
from pallasite.model.ops.state_types import StateSlots
from pallasite.plan.deployment import Deployment
from pallasite.plan.sources import found
from pallasite.runtime.cache.scores import ScoreCache
from pallasite.runtime.config.options import EngineOptions
from pallasite.runtime.execution.memory import page_bytes, state_bytes
from pallasite.runtime.scheduling.scheduler import Scheduler

SMALL = {"max_num_batched_tokens": 16, "max_num_seqs": 4, "max_model_len": 256}
SAMPLED = SamplingParams(max_tokens=40, seed=1, ignore_eos=True, logprobs=2)
STATE_BYTES = 2 * 4 * (3 * (2 * 30 + 96) + 6 * 10 * 16)  # two layers of float32: three inputs, and six matrices


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cases.write(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, **SMALL)


@pytest.fixture
def computed(monkeypatch):
    """How many tokens each step has."""
    counts, plan = [], Scheduler.plan

    def counted(*args, **kwargs):
        counts.append((made := plan(*args, **kwargs)).num_tokens)
        return made

    monkeypatch.setattr(Scheduler, "plan", counted)
    return counts


def bits(result):
    return [(output.token_ids, output.logprobs) for output in result.outputs]


def from_the_start(llm, prompt, params=SAMPLED):
    """A scored prompt takes nothing from the cache, unless its scores are there too."""
    with mock.patch.object(ScoreCache, "find", return_value=[]):
        return bits(llm.generate(prompt, replace(params, prompt_logprobs=0))[0])


def joined(*parts):
    return {"prompt_token_ids": [token for part in parts for token in part]}


def test_a_next_turn_resumes_from_the_reply_and_an_edited_one_from_the_prompt(llm):
    prompt = random_prompt(100, seed=1)["prompt_token_ids"]
    [first] = llm.generate(joined(prompt), SAMPLED)
    turns = {128: joined(prompt, first.outputs[0].token_ids, b"and then?"), 96: joined(prompt[:98], b"x" * 40)}
    for num_cached_tokens, turn in turns.items():
        [result] = llm.generate(turn, SAMPLED)
        assert result.num_cached_tokens == num_cached_tokens
        assert bits(result) == from_the_start(llm, turn)


def test_prompts_of_one_batch_resume_from_their_shared_beginning(llm):
    shared = random_prompt(100, seed=2)["prompt_token_ids"]
    prompts = [joined(shared, [ending] * 60) for ending in b"abc"]
    results = llm.generate(prompts, SAMPLED)
    assert [result.num_cached_tokens for result in results] == [0, 64, 96]
    assert [bits(result) for result in results] == [from_the_start(llm, prompt) for prompt in prompts]


def test_scored_prompts_resume_from_a_snapshot_with_the_same_scores(llm):
    shared = random_prompt(100, seed=12)["prompt_token_ids"]
    prompts, params = (
        [joined(shared, [ending] * 9) for ending in b"abc"],
        SamplingParams(max_tokens=0, prompt_logprobs=1),
    )
    results = llm.generate(prompts, params)
    assert [result.num_cached_tokens for result in results] == [0, 96, 96]
    with mock.patch.object(ScoreCache, "find", return_value=[]):
        expected = llm.generate(prompts, params)
    assert [result.prompt_logprobs for result in results] == [result.prompt_logprobs for result in expected]


@pytest.mark.slow
def test_samples_and_beams_compute_their_prompt_once(llm, computed):
    [result] = llm.generate(random_prompt(97, seed=3), replace(SAMPLED, n=3, max_tokens=5))
    assert sum(computed) == 96 + 3 * 5
    assert bits(result)[:1] == from_the_start(llm, random_prompt(97, seed=3), replace(SAMPLED, max_tokens=5))
    computed.clear()
    llm.beam_search(random_prompt(50, seed=4), BeamSearchParams(3, 20, ignore_eos=True))
    assert sum(computed) == 50 + 3 * 19


def test_nan_in_every_slot_reaches_no_request(llm):
    expected = from_the_start(llm, random_prompt(70, seed=5))
    loop = llm._engine._loop
    loop.scheduler.reset_cache()
    stage = loop.runner.worker.stages[0]
    stage.pool = [
        jax.tree.map(lambda slots: slots * np.nan, array) if isinstance(array, StateSlots) else array
        for array in stage.pool
    ]
    assert bits(llm.generate(random_prompt(70, seed=5), SAMPLED)[0]) == expected


def test_memory_sizing_and_plan_count_the_state(llm, folder):
    model = llm._engine.model
    assert state_bytes(model) == STATE_BYTES
    with found(str(folder)) as blueprint:
        deployment = Deployment(blueprint, None, EngineOptions())
        for pages in (1, 8):
            assert deployment.cache_bytes(3, 32 * pages) == 3 * (STATE_BYTES + pages * page_bytes(model))
    with pytest.raises(OptionError, match=f"needs at least {2 * STATE_BYTES + page_bytes(model):,}"):
        LLM(folder, kv_cache_memory_bytes=2 * STATE_BYTES, **SMALL)


@pytest.mark.slow
def test_sequences_take_turns_where_memory_holds_few_states(llm, folder):
    memory = 2 * STATE_BYTES + 8 * page_bytes(llm._engine.model)
    crowded = LLM(folder, kv_cache_memory_bytes=memory, **SMALL)
    assert sum(part.nbytes for part in jax.tree.leaves(crowded._engine._loop.runner.worker.stages[0].pool)) == memory
    prompts = [random_prompt(40, seed) for seed in range(3)]
    assert [bits(result) for result in crowded.generate(prompts, SAMPLED)] == [from_the_start(llm, p) for p in prompts]
    pieces = crowded.stream(prompts[0], SAMPLED)
    next(pieces)
    assert crowded._engine.stats.kv_cache_usage == 1
    list(pieces)
    assert crowded._engine.stats.kv_cache_usage == 0


@pytest.mark.slow
@pytest.mark.parametrize("num_state_slots", [6, pytest.param(24, marks=pytest.mark.exhaustive)])
def test_a_draft_model_with_a_state_changes_no_bits(llm, folder, monkeypatch, num_state_slots):
    monkeypatch.setattr("pallasite.runtime.startup.DRAFT_OVERHEAD", 0.01)  # or so large a draft would never run
    monkeypatch.setattr("pallasite.runtime.startup.CPU_BALANCE_ROWS", 50)
    memory = 2 * (num_state_slots * STATE_BYTES + 8 * page_bytes(llm._engine.model))
    draft = {"model": folder, "quantization": "int4"}
    drafting = LLM(folder, speculative_config=draft, kv_cache_memory_bytes=memory, **SMALL)
    prompts, params = [random_prompt(40, seed) for seed in range(3)], replace(SAMPLED, max_tokens=90)
    results = drafting.generate(prompts, params)
    assert_drafts_were_accepted_and_rejected(results)
    assert [bits(result) for result in results] == [from_the_start(llm, prompt, params) for prompt in prompts]
    loop = drafting._engine._loop
    for scheduler in (loop.scheduler, loop.features[-1].drafter.scheduler):
        assert scheduler.cache.states.pool.num_free == scheduler.cache.states.pool.num_pages


@pytest.mark.slow
def test_evaluation_carries_the_state_between_chunks_and_not_between_windows(llm):
    predictor = Predictor(llm._engine.model, length=50, chunk=16)
    for seed in range(2):
        window = np.array(random_prompt(50, seed)["prompt_token_ids"], np.int32)
        logprobs = jax.nn.log_softmax(predictor.logits(predictor.hidden(window))[:49])[np.arange(49), window[1:]]
        np.testing.assert_allclose(logprobs, llm.score(random_prompt(50, seed))[0], atol=1e-4)


@pytest.mark.slow
def test_a_model_with_no_attention_at_all_runs_and_resumes(tmp_path):
    config = cases.CASES["qwen3_5_text"] | {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}

    def first_layer(tensors):
        return {name: tensor for name, tensor in tensors.items() if "layers." not in name or "layers.0." in name}

    llm = LLM(cases.write(tmp_path, "qwen3_5_text", first_layer, config), **SMALL)
    first, again = (llm.generate(random_prompt(70), SAMPLED)[0] for _ in range(2))
    assert again.num_cached_tokens == 64 and bits(again) == bits(first)
