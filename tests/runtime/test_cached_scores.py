"""Prompts that begin alike share their scores, and get the very bits that they would have computed."""

import pytest
import tiny

from pallasite import LLM, SamplingParams
from pallasite.llm import engine_of
from pallasite.runtime.cache.paged_sequence import PagedSequence
from pallasite.runtime.cache.scores import ScoreCache
from pallasite.runtime.driver import Driver

PAGE = 32


@pytest.fixture(scope="module")
def uncached(tiny_folder):
    return LLM(tiny_folder, max_num_batched_tokens=64, max_num_seqs=64, enable_prefix_caching=False)


def choices(context_length, seed, count=4):
    context = tiny.random_prompt(context_length, seed)["prompt_token_ids"]
    return [{"prompt_token_ids": [*context, *[choice] * (3 + choice)]} for choice in range(count)]


def scored(llm, prompts, num_top=2, max_tokens=0):
    params = SamplingParams(max_tokens=max_tokens, prompt_logprobs=num_top, temperature=0)
    results = llm.generate(prompts, params, use_tqdm=False)
    answers = [(each.prompt_logprobs, each.outputs[0].token_ids) for each in results]
    return answers, [each.num_cached_tokens for each in results]


# The choices' first tokens differ, and the page before such a token scores it.
@pytest.mark.parametrize(("context_length", "num_shared"), [(40, 32), (96, 64), (97, 96), (150, 128)])
def test_choices_in_one_call_read_their_context_once(llm, uncached, context_length, num_shared):
    prompts = choices(context_length, seed=7000 + context_length)
    expected, none_cached = scored(uncached, prompts, max_tokens=2)
    assert scored(llm, prompts, max_tokens=2) == (expected, [0, *[num_shared] * 3])
    assert none_cached == [0] * 4


def test_a_later_call_shares_scores_that_have_enough_of_the_likeliest_tokens(llm, uncached):
    for prompt, num_top, num_cached in zip(choices(100, seed=7001), (1, 3, 0, 3), (0, 0, 96, 96), strict=True):
        assert scored(llm, [prompt], num_top) == (scored(uncached, [prompt], num_top)[0], [num_cached])


def test_pages_that_were_never_scored_are_scored(llm, uncached):
    prompts = choices(100, seed=7002, count=1)
    llm.generate(prompts, SamplingParams(max_tokens=1), use_tqdm=False)
    assert scored(llm, prompts) == scored(uncached, prompts)


@pytest.mark.parametrize("context_length", [40, 150])
def test_scores_arrive_though_the_prompt_that_computes_them_is_aborted(llm, uncached, context_length):
    prompts, engine = choices(context_length, seed=8000 + context_length, count=2), engine_of(llm)
    first, second = (engine.make_request(each, SamplingParams(max_tokens=0, prompt_logprobs=2)) for each in prompts)
    driver = Driver(engine)
    driver.add([first, second])
    driver.step()
    driver.abort([first])
    list(driver.steps())
    [(expected, _)], _ = scored(uncached, prompts[1:])
    assert second.prompt_logprobs == expected and second.num_cached_tokens >= PAGE


def test_scores_outlive_their_pages_but_not_the_weights(tiny_folder, uncached):
    small = LLM(tiny_folder, max_num_batched_tokens=64, max_model_len=128, kv_cache_memory_bytes=80_000)
    prompts = choices(100, seed=7003, count=1)
    [before] = small.score(prompts)
    for seed in range(2):
        small.generate(tiny.random_prompt(120, seed), SamplingParams(max_tokens=1), use_tqdm=False)
    assert scored(small, prompts, num_top=0) == scored(uncached, prompts, num_top=0)
    model = small.model
    model.decoder.final_norm.scale[...] *= 2
    small.update_weights(model)
    assert (small.score(prompts)[0] != before).all()


def test_the_least_recently_used_scores_make_room():
    cache = ScoreCache(page_size=4, max_logprobs=16)
    first, second, third = (PagedSequence(token_ids=[token] * 9) for token in range(3))
    for sequence in (first, second):
        cache.promise(sequence, 9, 0, range(9))
    cache.find(first, 9, 0)
    cache.promise(third, 9, 0, range(9))
    assert [len(cache.find(sequence, 9, 0)) for sequence in (first, second, third)] == [2, 0, 2]
