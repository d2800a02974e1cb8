"""Windowed, mixed and expert models under the scheduler, on the CPU kernels."""

import functools
from dataclasses import replace

import pytest
import tiny
from fixtures import cases

from pallasite import LLM, SamplingParams

CHUNK, WINDOW = 16, cases.WINDOW["sliding_window"]
PARAMS = SamplingParams(max_tokens=40, seed=1, ignore_eos=True, logprobs=2)


@pytest.fixture(scope="module")
def llm_of(tmp_path_factory):
    @functools.cache
    def llm_of(name, **options):
        folder = cases.write(tmp_path_factory.mktemp(name), name)
        return LLM(folder, max_num_batched_tokens=CHUNK, max_num_seqs=4, **options)

    return llm_of


def bits(results):
    return [(result.outputs[0].token_ids, result.outputs[0].logprobs) for result in results]


@pytest.mark.parametrize(("name", "windowed_groups", "full_groups"), [("mixtral", 1, 0), ("gemma3_text", 2, 1)])
def test_windowed_layers_hold_no_more_pages_as_the_text_grows(name, windowed_groups, full_groups, llm_of):
    llm = llm_of(name)
    pool, page = llm._engine._loop.scheduler.cache.pool, llm._engine.model.ops.page_size
    params, held = SamplingParams(max_tokens=400, seed=1, ignore_eos=True, logprobs=2), []
    length = 200
    for piece in llm.stream(tiny.random_prompt(length), params):
        length += len(piece.token_ids)
        full_pages = full_groups * -(-(length + 1) // page)  # the host is a step ahead
        held.append(pool.num_pages - pool.num_free - full_pages)
    assert length == 600
    assert 0 < max(held[-100:]) <= max(held[:100]) <= windowed_groups * (-(-(WINDOW + CHUNK) // page) + 1)


@pytest.mark.parametrize("name", ["mixtral", "gemma3_text"])
@pytest.mark.slow
def test_request_has_the_same_bits_alone_batched_and_from_the_prefix_cache(name, llm_of):
    llm, prompts = llm_of(name), [tiny.random_prompt(length, seed=length) for length in (3, 70, 101, 150)]
    together = llm.generate(prompts, PARAMS, use_tqdm=False)
    cached = llm.generate(prompts[::-1], PARAMS, use_tqdm=False)[::-1]  # from the pages that another batch filled
    afresh = replace(PARAMS, prompt_logprobs=0)  # a scored prompt takes nothing from the cache
    alone = [llm.generate(prompt, afresh, use_tqdm=False)[0] for prompt in prompts]
    assert not any(result.num_cached_tokens for result in together + alone)
    assert cached[-1].num_cached_tokens > WINDOW
    assert bits(together) == bits(cached) == bits(alone)


def test_preempted_requests_of_a_mixed_model_keep_their_bits(llm_of):
    prompts = [tiny.random_prompt(60, seed) for seed in range(4)]
    params = SamplingParams(max_tokens=150, seed=1, ignore_eos=True, logprobs=2)
    crowded = llm_of("gemma3_text", kv_cache_memory_bytes=150_000).generate(prompts, params, use_tqdm=False)
    assert any(result.metrics.num_preemptions for result in crowded)
    assert bits(crowded) == bits(llm_of("gemma3_text").generate(prompts, params, use_tqdm=False))
