"""A few sequences' steps run in one program that the host feeds, and give the bits of the two usual programs."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures import cases
from hlo_graph import most_kernels_ready
from jax import lax
from jax.experimental import io_callback
from tiny import random_prompt

from pallasite import LLM, SamplingParams
from pallasite.cpu_kernels.calls.feed import Feed, exchange
from pallasite.llm import engine_of
from pallasite.runtime.driver import Driver
from pallasite.runtime.execution import decode
from pallasite.runtime.execution.program_keys import Decode
from pallasite.runtime.sampling.results import ROW

SIZES = {"max_num_batched_tokens": 64, "max_num_seqs": 64}  # those of `llm`, whose programs are then in the cache
SAMPLED = SamplingParams(max_tokens=70, seed=1, ignore_eos=True, logprobs=2, top_p=0.9, frequency_penalty=0.5)
LETTERS = replace(SAMPLED, logit_bias=dict.fromkeys(b"abcdefghijklmnop", 60.0))


def slow_exchange(library, address, result, input_shape):
    """A tiny model's step would end before the host had planned the next."""
    never_three = lax.fori_loop(0, 2_000_000, lambda _, x: x * x + 1, result[0, 0])
    return exchange(library, address, jnp.where(never_three == 3, 0, result), input_shape)


def looping_llm(folder, buckets=(1,), **options):
    with mock.patch.object(decode, "MIN_LAYERS", 0), mock.patch.object(decode, "exchange", slow_exchange):
        with mock.patch.object(decode, "MAX_ROWS", max(buckets)):
            llm = LLM(folder, **SIZES | options)
        worker_of(llm).compile([Decode(num_rows) for num_rows in buckets])
    return llm


def worker_of(llm):
    return engine_of(llm)._current_loop().runner.worker


@pytest.fixture(scope="module")
def looping(tiny_folder):
    return looping_llm(tiny_folder)


@pytest.fixture(scope="module")
def batching(tiny_folder):
    return looping_llm(tiny_folder, buckets=(1, 4, 16))


@pytest.fixture
def calls():
    """Of the program."""
    with mock.patch.object(decode, "Feed", side_effect=Feed) as feeds:
        yield feeds


def outputs(llm, prompts, params=SAMPLED):
    return [result.outputs for result in llm.generate(prompts, params, use_tqdm=False)]


@contextlib.contextmanager
def withdrawals_of(llm):
    """Whether each try to take back a step succeeded."""
    runner, outcomes = engine_of(llm)._current_loop().runner, []

    def withdraw(step):
        outcomes.append(type(runner).withdraw(runner, step))
        return outcomes[-1]

    with mock.patch.object(runner, "withdraw", withdraw):
        yield outcomes


def test_steps_share_calls_and_no_bit_changes(llm, looping, calls):
    expected = outputs(llm, random_prompt(4))
    assert calls.call_count == 0
    assert outputs(looping, random_prompt(4)) == expected
    assert 0 < calls.call_count < SAMPLED.max_tokens - 1


def test_a_call_that_is_past_its_time_takes_no_more_steps(llm, looping, calls):
    with mock.patch.object(decode, "MAX_SECONDS", 0):
        assert outputs(looping, random_prompt(4)) == outputs(llm, random_prompt(4))
    assert calls.call_count == SAMPLED.max_tokens - 1


def test_a_batch_that_shrinks_shares_calls_in_each_bucket_and_no_bit_changes(llm, batching, calls):
    lengths = [4, 4, 9, 12, 13, 13, *[14] * 8, 25, 30, 40, 55]
    prompts = [random_prompt(3, seed) for seed in range(len(lengths))]
    params = [replace(SAMPLED, max_tokens=length, seed=seed) for seed, length in enumerate(lengths)]
    assert outputs(batching, prompts, params) == outputs(llm, prompts, params)
    assert {call.args[1] // ROW.size for call in calls.call_args_list} == {1, 4, 16}
    assert calls.call_count < max(lengths) - min(lengths)


@pytest.mark.parametrize("num_rows", [1, 4, 16])
def test_a_step_never_has_so_many_kernels_ready_that_xla_wakes_a_thread(batching, num_rows):
    assert 1 < most_kernels_ready(worker_of(batching)._compiled[Decode(num_rows)]) <= 9


def test_stops_in_a_batch_leave_the_other_sequences_right(llm, batching):
    prompts = [random_prompt(4, seed) for seed in range(5)]
    wholes = [whole for [whole] in outputs(llm, prompts, LETTERS)]
    params = [replace(LETTERS, stop=[whole.text[5 * place + 4 :][:4]]) for place, whole in enumerate(wholes)]
    params[2] = replace(LETTERS, stop_token_ids=[wholes[2].token_ids[9]])
    assert outputs(batching, prompts, params) == outputs(llm, prompts, params)
    assert engine_of(batching).stats.kv_cache_usage == 0


@pytest.mark.slow
def test_a_preempted_batch_keeps_its_bits(llm, tiny_folder, calls):
    pool = worker_of(llm).stages[0].pool
    page_bytes = sum(array[0].nbytes for array in jax.tree.leaves(pool))
    crowded = looping_llm(tiny_folder, buckets=(1, 4), kv_cache_memory_bytes=6 * page_bytes)
    prompts = [random_prompt(4, seed) for seed in range(4)]
    results = crowded.generate(prompts, SAMPLED, use_tqdm=False)
    assert [result.outputs for result in results] == outputs(llm, prompts)
    assert any(result.metrics.num_preemptions for result in results) and calls.called


@pytest.mark.slow
def test_a_draft_model_guesses_right_in_the_program(llm, tiny_folder, calls, cheap_drafts):
    drafting = looping_llm(tiny_folder, speculative_config={"model": str(tiny_folder), "num_speculative_tokens": 4})
    [result] = drafting.generate(random_prompt(4), SAMPLED, use_tqdm=False)
    assert [result.outputs] == outputs(llm, random_prompt(4))
    assert result.metrics.num_accepted_tokens == result.metrics.num_draft_tokens > 0
    assert calls.call_count > SAMPLED.max_tokens / 10


@pytest.mark.parametrize("fixture", ["looping", "batching"])
def test_no_step_overtakes_those_of_a_request_that_comes_and_goes(llm, request, fixture):
    engine, brief = engine_of(request.getfixturevalue(fixture)), replace(SAMPLED, max_tokens=3)
    lone, driver = engine.make_request(random_prompt(4), SAMPLED), Driver(engine)
    driver.add([lone])
    visitors = [engine.make_request(random_prompt(length, length), brief) for length in (1, 9, 2)]
    for visitor in visitors:
        for _ in range(12):
            driver.step()
        driver.add([visitor])
    list(driver.steps())
    assert [lone.output().outputs] == outputs(llm, random_prompt(4))
    prompts = [{"prompt_token_ids": visitor.prompt_token_ids} for visitor in visitors]
    assert [visitor.output().outputs for visitor in visitors] == outputs(llm, prompts, brief)


def test_a_mask_takes_the_usual_programs(llm, looping, calls):
    masked = replace(SAMPLED, max_tokens=5, allowed_token_ids=[7, 8])
    assert outputs(looping, random_prompt(4), masked) == outputs(llm, random_prompt(4), masked)
    assert calls.call_count == 0


@pytest.mark.parametrize(
    ("settings", "streamed", "wakes_for_each"), [({}, False, False), ({}, True, True), ({"stop": ["?!"]}, False, True)]
)
def test_steps_are_queued_a_few_at_once_and_collected_singly(looping, calls, settings, streamed, wakes_for_each):
    engine, queue_lengths = engine_of(looping), []
    with Driver(engine) as driver:
        driver.add([engine.make_request(random_prompt(4), replace(SAMPLED, **settings))], streamed)
        for updates in driver.steps():
            assert sum(update.num_new_tokens for update in updates) <= 1
            queue_lengths.append(len(engine._current_loop().queued))
    assert max(queue_lengths) == decode.MAX_STEPS_AT_ONCE
    assert queue_lengths.count(1) > 5
    assert {not call.args[2] for call in calls.call_args_list} == {wakes_for_each}


def test_a_stop_string_takes_back_the_steps_past_it(llm, looping):
    [[whole]] = outputs(llm, random_prompt(4), LETTERS)
    with withdrawals_of(looping) as withdrawals:
        for end in range(8, 14):
            stopping = replace(LETTERS, stop=[whole.text[end - 4 : end]])
            assert outputs(looping, random_prompt(4), stopping) == outputs(llm, random_prompt(4), stopping)
    assert any(withdrawals)


def test_a_new_request_goes_before_the_queued_steps_and_changes_no_bit(llm, looping):
    engine, brief = engine_of(looping), replace(SAMPLED, max_tokens=2)
    prompt = random_prompt(engine.model.ops.page_size - 6)  # so that some steps give back a new page
    with withdrawals_of(looping) as withdrawals:
        for num_steps in range(2, 10):
            lone, driver = engine.make_request(prompt, SAMPLED), Driver(engine)
            driver.add([lone], streamed=True)
            for _ in range(num_steps):
                driver.step()
            driver.add([engine.make_request(random_prompt(3), brief)])
            list(driver.steps())
            assert [lone.output().outputs] == outputs(llm, prompt)
            assert engine.stats.kv_cache_usage == 0
    assert any(withdrawals)  # nothing else takes steps back here, since none is queued past the last token


def test_a_large_model_queues_one_step_at_a_time():
    assert [decode.steps_at_once(megabytes * 10**6) for megabytes in (100, 700, 3000)] == [6, 2, 1]


def test_steps_past_a_stop_are_taken_back_and_leave_the_prefix_cache_right(llm, looping):
    page_size, brief = engine_of(looping).model.ops.page_size, replace(SAMPLED, max_tokens=2)
    with withdrawals_of(looping) as withdrawals:
        for length in range(2 * page_size - 6, 2 * page_size + 2):  # of the whole text, around the end of a page
            prompt = random_prompt(page_size, seed=length)
            [[unstopped]] = outputs(llm, prompt)
            stopping = replace(SAMPLED, stop_token_ids=[unstopped.token_ids[length - page_size - 1]])
            [[stopped]] = outputs(looping, prompt, stopping)
            assert [[stopped]] == outputs(llm, prompt, stopping)
            next_turn = {"prompt_token_ids": [*prompt["prompt_token_ids"], *unstopped.token_ids]}
            assert outputs(looping, next_turn, brief) == outputs(llm, next_turn, brief)
    assert any(withdrawals)


@pytest.mark.parametrize(("count", "bucket"), [(1, 1), (3, 4)])
def test_first_tokens_do_not_wait_for_the_program_to_compile(batching, calls, count, bucket):
    engine = engine_of(batching)
    with mock.patch.dict(worker_of(batching)._compiled), Driver(engine) as driver:
        del worker_of(batching)._compiled[Decode(bucket)]
        requests = [engine.make_request(random_prompt(4, seed), SAMPLED) for seed in range(count)]
        driver.add(requests)
        while not driver.step():
            pass
    assert [request.num_generated_tokens for request in requests] == [1] * count
    assert not calls.called


def test_a_feed_keeps_its_order_and_ends_with_its_program(llm):
    library = engine_of(llm).model.ops.library

    @jax.jit
    def double_each(address, first):
        return lax.while_loop(lambda c: c[0], lambda c: exchange(library, address, 2 * c[1], (2,)), (True, first))

    feed, inputs = Feed(library, result_bytes=8), np.arange(8, dtype=np.int32).reshape(4, 2)
    assert all(map(feed.offer, inputs[1:])) and feed.take_result(0) is None
    assert feed.offer(inputs[0]) and feed.withdraw_last()
    jax.block_until_ready(double_each(feed.address, inputs[0]))
    assert not feed.offer(inputs[0]) and not feed.withdraw_last()
    ended_at = time.perf_counter()
    time.sleep(0.01)
    results = [feed.take_result(0) for _ in inputs]
    assert [result.values for result in results] == [row.tobytes() for row in 2 * inputs]
    assert min(result.time for result in results) < ended_at  # when it was left, and not when it was taken
    assert feed.take_result(0) is None


@pytest.mark.parametrize("urgent", [[], [3, 7]])
def test_an_urgent_result_wakes_the_host_though_inputs_are_left(llm, urgent):
    library, seven, host_woke = engine_of(llm).model.ops.library, np.int32([7]), threading.Event()
    feed, waits = Feed(library, result_bytes=4, urgent=urgent), []

    def go_on_once_the_host_has_woken(value):
        waits.append(host_woke.wait(timeout=20))
        return value

    def step(carried):
        goes_on, value = exchange(library, feed.address, carried[1], (1,))
        return goes_on, io_callback(go_on_once_the_host_has_woken, seven, value)

    program = jax.jit(lambda: lax.while_loop(lambda carried: carried[0], step, (True, seven))).lower().compile()
    assert feed.offer(seven) and feed.offer(seven)
    with ThreadPoolExecutor(1) as host:
        host.submit(feed.take_result, 60_000).add_done_callback(lambda _: host_woke.set())
        time.sleep(0.05)  # so that it sleeps before the result comes
        jax.block_until_ready(program())
    assert waits == [True] * 3


def test_the_host_does_not_wait_forever_for_a_program_that_has_ended(llm):
    call = decode.DecodeCall(engine_of(llm).model.ops.library, lambda address: jnp.array(False), 1, set())
    with pytest.raises(RuntimeError, match="ended without a step's results"):
        call.next_results()


def tier(family):
    return pytest.mark.slow if family == "qwen3_5_text" else pytest.mark.exhaustive


@pytest.mark.parametrize("name", [pytest.param(name, marks=tier(name)) for name in cases.FAMILIES])
def test_every_family_gives_the_same_bits_and_the_loop_copies_no_cache(tmp_path, name):
    folder = cases.write(tmp_path, name)
    llm = looping_llm(folder, buckets=(1, 4))
    prompts = [random_prompt(4, seed) for seed in range(5)]  # too many for the program
    expected = outputs(llm, prompts)
    assert outputs(llm, prompts[0]) == expected[:1]
    assert outputs(llm, prompts[:3]) == expected[:3]
    worker = worker_of(llm)
    temporary_bytes = worker._compiled[Decode(num_rows=4)].memory_analysis().temp_size_in_bytes
    assert temporary_bytes < max(array.nbytes for array in jax.tree.leaves(worker.stages[0].pool)) / 2
