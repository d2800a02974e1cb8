"""Beam search, against transformers (scripts/make_expected.py) and against scoring."""

import json
from pathlib import Path

import jax
import pytest
from tiny import random_prompt

from pallasite import LLM, BeamSearchParams, RequestError, SamplingParams
from pallasite.runtime.execution.memory import page_bytes
from pallasite.runtime.execution.model_runner import ModelRunner
from pallasite.runtime.execution.program_keys import CopyPage

PARAMS = BeamSearchParams(4, 40, ignore_eos=True)


@pytest.mark.slow
def test_it_finds_the_sequences_that_transformers_finds():
    expected = json.loads((Path(__file__).parents[2] / "expected/smollm2.json").read_text())
    llm, reasons = LLM(expected["model"], dtype="float32", max_num_batched_tokens=16), set()
    for case in expected["beams"]:
        prompt, params = case["prompt_token_ids"], BeamSearchParams(*case["params"])
        (found,) = llm.beam_search({"prompt_token_ids": prompt}, params)
        assert [sequence.tokens for sequence in found.sequences] == [prompt + tokens for tokens in case["sequences"]]
        scores = [s.cum_logprob / (len(s.tokens) - len(prompt)) ** params.length_penalty for s in found.sequences]
        assert scores == pytest.approx(case["scores"], abs=2e-3)
        reasons |= {sequence.finish_reason for sequence in found.sequences}
    assert reasons == {"stop", "length"}


def test_beams_share_pages_compute_one_token_each_and_run_beside_other_requests(llm, monkeypatch):
    other = SamplingParams(max_tokens=100, seed=0, ignore_eos=True)
    stream, plans, held, forward = llm.stream("a", other), [], [], ModelRunner.forward
    pieces, pool = [next(stream)], llm._engine._loop.scheduler.cache.pool

    def watched(runner, step):
        plans.append([len(chunk.positions) for chunk in step.plan.chunks])
        held.append(pool.num_pages - pool.num_free)
        forward(runner, step)

    monkeypatch.setattr(ModelRunner, "forward", watched)
    (found,) = llm.beam_search(random_prompt(300, seed=300), PARAMS)
    assert plans.count([1] * 5) == 39 and max(held) <= 9 + 4 * 2 + 3
    assert [token for piece in [*pieces, *stream] for token in piece.token_ids] == (
        llm.generate("a", other)[0].outputs[0].token_ids
    )
    scores = llm.score([{"prompt_token_ids": sequence.tokens} for sequence in found.sequences])
    assert [s.cum_logprob for s in found.sequences] == [sum(own[299:].tolist()) for own in scores]
    assert len({tuple(sequence.tokens) for sequence in found.sequences}) == 4


@pytest.mark.slow
def test_a_small_pool_few_slots_and_no_prefix_caching_change_nothing(llm, tiny_folder):
    pool = 4 * page_bytes(llm._engine.model)
    tight = LLM(tiny_folder, kv_cache_memory_bytes=pool, max_num_seqs=3, enable_prefix_caching=False)
    prompts = [random_prompt(length) for length in (1, 33)]
    assert tight.beam_search(prompts, PARAMS) == llm.beam_search(prompts, PARAMS)
    assert tight._engine._loop.scheduler.cache.pool.num_free == 4


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_copying_a_page_does_not_copy_the_pool(tiny_folder, kernels):
    runner = LLM(tiny_folder, kernels=kernels)._engine._loop.runner
    stats = runner.programs.lower(CopyPage()).compile().memory_analysis()
    assert stats.temp_size_in_bytes < jax.tree.leaves(runner.worker.stages[0].pool)[0].nbytes / 100


def test_bad_searches_are_refused(llm):
    with pytest.raises(RequestError, match="beam_width"):
        BeamSearchParams(17, 5)
    with pytest.raises(RequestError, match="prompt 1 has 630 tokens and asks for 40 more"):
        llm.beam_search(["a", random_prompt(630)], PARAMS)
