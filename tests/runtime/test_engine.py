"""The engine as its callers meet it: limits, mistakes, interruptions, and what it compiles."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import numpy as np
import pytest
import tiny
from compiles import compilations
from tiny import random_prompt

from pallasite import LLM, OptionError, PallasiteError, RequestError, SamplingParams
from pallasite.runtime.execution import memory
from pallasite.runtime.execution.model_runner import ModelRunner
from pallasite.runtime.execution.program_keys import Forward

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
ENDLESS = SamplingParams(temperature=0, ignore_eos=True)


def scheduler_of(llm):
    return llm._engine._loop.scheduler


def assert_idle_and_usable(llm):
    assert len(llm.generate("still here", GREEDY)[0].outputs[0].token_ids) == 8
    scheduler = scheduler_of(llm)
    assert not scheduler.running and not scheduler.waiting
    assert scheduler.cache.pool.num_free == scheduler.cache.pool.num_pages


@pytest.fixture(scope="module")
def cramped(tiny_folder, llm):
    return LLM(tiny_folder, kv_cache_memory_bytes=4 * memory.page_bytes(llm._engine.model), max_num_batched_tokens=16)


def test_results_come_in_order_with_their_timings(llm):
    params = [SamplingParams(max_tokens=count, ignore_eos=True) for count in (9, 1)]
    long, short = llm.generate(prompts=["a", "b"], sampling_params=params, use_tqdm=False)
    assert [(r.prompt, len(r.outputs[0].token_ids)) for r in (long, short)] == [("a", 9), ("b", 1)]
    timings = long.metrics
    assert timings.latency == pytest.approx(timings.time_to_first_token + 8 * timings.time_per_output_token)
    assert timings.time_to_first_token > 0 and short.metrics.time_per_output_token is None
    assert llm.generate([]) == []


def test_streamed_pieces_join_to_the_unstreamed_answer(llm):
    params = SamplingParams(max_tokens=60, seed=3, n=2, logprobs=0)
    pieces = list(llm.stream("a", params))
    for whole in llm.generate("a", params)[0].outputs:
        own = [piece for piece in pieces if piece.index == whole.index]
        assert "".join(piece.text for piece in own) == whole.text
        assert [step for piece in own for step in piece.logprobs] == whole.logprobs
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + [whole.finish_reason]


def test_chat_takes_one_conversation_or_several(llm):
    conversations = [[{"role": "user", "content": text}] for text in "ab"]
    singly = [llm.chat(conversation, GREEDY)[0].outputs for conversation in conversations]
    assert [result.outputs for result in llm.chat(conversations, GREEDY)] == singly


@pytest.mark.parametrize(
    "settings",
    [{"temperature": -1}, {"temperature": float("nan")}, {"temperature": float("inf")}, {"temperature": "hot"},
     {"top_p": 1.5}, {"top_k": -2}, {"top_k": 2.5}, {"min_p": -0.1}, {"n": 0}, {"n": 10**9}, {"n": True}, {"n": None},
     {"max_tokens": -1}, {"min_tokens": 5, "max_tokens": 4}, {"seed": 2**70}, {"stop": ""}, {"stop": [1]},
     {"stop_token_ids": [270]}, {"stop_token_ids": 3}, {"logit_bias": {-1: 1}}, {"logit_bias": {1: float("nan")}},
     {"logit_bias": {"1": 1}}, {"logprobs": 21}, {"prompt_logprobs": -1}, {"repetition_penalty": 0},
     {"presence_penalty": 1e39}, {"ignore_eos": "no"}],
    ids=str,
)  # fmt: skip
def test_a_bad_setting_is_refused_by_name(llm, settings):
    with pytest.raises(RequestError, match=next(iter(settings))):
        llm.generate("a", SamplingParams(**settings))


def test_a_setting_spoiled_after_it_was_made_is_refused_too(llm):
    for name in ("temperature", "max_tokens", "stop_token_ids"):
        params = SamplingParams()
        setattr(params, name, 0.5j)
        with pytest.raises(RequestError, match=name):
            llm.generate("a", params)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({"prompt_token_ids": []}, "prompt 2 has no tokens"),
        ({"prompt_token_ids": [1, 270]}, "token id 270"),
        ({"prompt_token_ids": [1.5]}, "token id 1.5"),
        ({"prompt_token_ids": "abc"}, "give a string or"),
        (None, "prompt 2 is None"),
        ("\ud83d", "surrogate"),
        ("x" * 700, "701 tokens, but the context is 640"),
        ("x" * 639, "640 tokens and asks for 1 more, but the context is 640"),
        ("x" * 10**7, "10,000,000 characters"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_if_the_third_of_four_prompts_is_invalid_none_is_admitted(llm, prompt, message):
    with pytest.raises(RequestError, match=message):
        llm.generate(["a", "b", prompt, "d"], ENDLESS if prompt is None else GREEDY)
    assert_idle_and_usable(llm)


@pytest.mark.parametrize("messages", [[], "Hi", [{"role": "user"}], [{"role": "user", "content": 3}], None], ids=repr)
def test_a_malformed_conversation_is_refused(llm, messages):
    with pytest.raises(RequestError, match="message"):
        llm.chat(messages)


@pytest.mark.parametrize(
    "options",
    [{"dtype": "int3"}, {"max_model_len": 641}, {"max_num_seqs": 0}, {"kv_cache_memory_bytes": 10},
     {"kernels": "triton"}, {"kv_cache_memory_bytes": 10**15}, {"gpu_memory_utilization": 0}, {"eager": True}],
    ids=str,
)  # fmt: skip
def test_a_bad_option_is_refused_by_name(tiny_folder, options):
    with pytest.raises(OptionError, match=next(iter(options))):
        LLM(tiny_folder, **options)


def test_with_no_max_tokens_generation_runs_to_the_limit(llm, cramped):
    assert len(llm.generate(random_prompt(600), ENDLESS)[0].outputs[0].token_ids) == 40
    assert len(cramped.generate(random_prompt(100), ENDLESS)[0].outputs[0].token_ids) == 28


def test_a_full_pool_preempts_and_refuses_only_what_could_never_fit(llm, cramped):
    prompts = [random_prompt(20, seed) for seed in range(5)]
    params = SamplingParams(max_tokens=70, seed=0, ignore_eos=True, prompt_logprobs=1)
    tight, roomy = cramped.generate(prompts, params), llm.generate(prompts, params)
    assert sum(result.metrics.num_preemptions for result in tight) > 0
    assert [(r.outputs, r.prompt_logprobs) for r in tight] == [(r.outputs, r.prompt_logprobs) for r in roomy]
    with pytest.raises(RequestError, match=r"KV cache holds 128; raise kv_cache_memory_bytes"):
        cramped.generate(random_prompt(125), GREEDY)
    assert_idle_and_usable(cramped)


def test_a_wholly_cached_prompt_still_computes_its_last_token_and_scores_the_same(llm):
    prompt = random_prompt(64, seed=64)
    first, second = (llm.generate(prompt, GREEDY)[0] for _ in range(2))
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 32) and first.outputs == second.outputs
    once, again = llm.score([prompt, prompt])
    assert len(once) == 63 and once.tolist() == again.tolist()
    assert [len(scores) for scores in llm.score([random_prompt(1), random_prompt(640)])] == [0, 639]


@pytest.mark.parametrize("caching", [True, False])
def test_samples_share_the_pages_of_their_prompt(tiny_folder, caching):
    llm = LLM(tiny_folder, enable_prefix_caching=caching, max_num_batched_tokens=64, max_num_seqs=64)
    stream = llm.stream(random_prompt(330), SamplingParams(n=8, max_tokens=20, ignore_eos=True))
    next(piece for piece in stream if piece.index == 7)
    pool = scheduler_of(llm).cache.pool
    assert pool.num_pages - pool.num_free == 10 + 8


def test_a_stream_dropped_half_read_frees_its_pages(llm):
    stream = llm.stream("a", ENDLESS)
    next(stream)
    assert len(llm.generate("meanwhile", GREEDY)) == 1 and len(scheduler_of(llm).running) == 1
    del stream
    assert_idle_and_usable(llm)


def test_ctrl_c_in_the_middle_of_a_step_leaves_the_engine_usable(cramped, monkeypatch):
    before = cramped.generate(random_prompt(40), GREEDY)[0].outputs
    bystander = cramped.stream("a", ENDLESS)
    next(bystander)

    def interrupt(runner, step):
        for part in jax.tree.leaves(runner.worker.stages[0].pool):
            part.delete()  # as donation does
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ModelRunner, "forward", interrupt)
        cramped.generate(random_prompt(40), GREEDY)
    assert cramped.generate(random_prompt(40), GREEDY)[0].outputs == before
    with pytest.raises(RuntimeError, match="interrupted"):
        list(bystander)
    assert_idle_and_usable(cramped)


def test_threads_share_one_engine(llm):
    prompts = [random_prompt(30, seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda prompt: llm.generate(prompt, GREEDY)[0], prompts))
    assert [result.outputs for result in results] == [result.outputs for result in llm.generate(prompts, GREEDY)]


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_a_request_that_overflows_fails_alone_and_its_pages_poison_nobody(tmp_path, kernels):
    tensors = tiny.llama_tensors(tiny.LLAMA)
    tensors["model.embed_tokens.weight"][255] = np.inf
    llm = LLM(tiny.write_checkpoint(tmp_path, tiny.LLAMA, tensors), kernels=kernels, max_num_batched_tokens=2)
    params = SamplingParams(temperature=0, max_tokens=40, logit_bias={255: -100}, ignore_eos=True)
    before = llm.generate("a", params)[0].outputs[0]
    bystander = llm.stream("a", params)
    tokens = next(bystander).token_ids
    with pytest.raises(FloatingPointError, match="float32"):
        llm.generate({"prompt_token_ids": [255] * 20}, GREEDY)
    assert tokens + [token for piece in bystander for token in piece.token_ids] == before.token_ids
    assert llm.generate("a", params)[0].outputs[0] == before


def test_jax_in_64_bits_changes_no_result(llm, tiny_folder):
    params = SamplingParams(max_tokens=5, seed=1, top_p=0.9, logprobs=2, prompt_logprobs=1, frequency_penalty=0.5)

    def outputs(llm):
        evens = jax.numpy.arange(0, 256, 2)
        processed = replace(params, logits_processor=lambda logits, *_: logits.at[evens].set(-np.inf))
        return [result.outputs for result in llm.generate(["ab", "ab"], [params, processed])]

    with jax.enable_x64(True), LLM(tiny_folder, max_num_batched_tokens=64, max_num_seqs=64) as wide:
        in_64_bits = outputs(wide)
    assert in_64_bits == outputs(llm)


def test_nothing_compiles_after_the_warm_up(tiny_folder):
    llm = LLM(tiny_folder, max_num_batched_tokens=64, max_num_seqs=64)
    with compilations() as events:
        llm.warm_up()
        assert events
        events.clear()
        varied = [{"temperature": 0}, {}, {"top_k": 3}, {"top_p": 0.5, "min_p": 0.1}, {"logprobs": 5}, {"n": 40},
                  {"prompt_logprobs": 2}, {"logit_bias": {1: 2}, "min_tokens": 2},
                  {"repetition_penalty": 1.2}]  # fmt: skip
        for index, settings in enumerate(varied):
            llm.generate([random_prompt(3**index % 200)] * (index + 1), SamplingParams(max_tokens=3, **settings))
        assert not events


@pytest.mark.parametrize("kernels", ["auto", "xla"])
@pytest.mark.parametrize("options", [{}, {"kv_cache_dtype": "int8"}, {"kv_cache_dtype": "fp8"}], ids=str)
def test_no_step_copies_the_pool(tmp_path, kernels, options):
    folder = tiny.write_llama(tmp_path, num_key_value_heads=1, num_hidden_layers=1)
    runner = LLM(folder, kernels=kernels, kv_cache_memory_bytes=64 << 20, **options)._engine._loop.runner
    for tokens in (1, 32):
        stats = runner.programs.lower(Forward(tokens)).compile().memory_analysis()
        assert stats.alias_size_in_bytes >= sum(part.nbytes for part in jax.tree.leaves(runner.worker.stages[0].pool))
        assert stats.temp_size_in_bytes < min(part.nbytes for part in jax.tree.leaves(runner.worker.stages[0].pool))


def test_scoring_never_holds_more_than_a_chunk_of_logits(tiny_folder, monkeypatch):
    llm = LLM(tiny_folder, max_num_batched_tokens=640, enable_prefix_caching=False)
    sizes, collect = [], ModelRunner.collect
    monkeypatch.setattr(
        ModelRunner, "collect", lambda *args: sizes.extend(len(a) for a, _ in args[1].results) or collect(*args)
    )
    (scores,) = llm.score(random_prompt(600))
    assert sizes == [256, 256, 256]
    assert (
        scores[:99].tolist()
        == llm.score({"prompt_token_ids": random_prompt(600)["prompt_token_ids"][:100]})[0].tolist()
    )


def test_a_closed_llm_leaves_neither_its_programs_nor_its_packed_weights_in_jaxs_caches(tiny_folder):
    def num_programs():
        gc.collect()
        names = [program.hlo_modules()[0].name for program in jax.devices()[0].client.live_executables()]
        return names.count("jit_forward")

    before = num_programs()
    with LLM(tiny_folder, max_num_batched_tokens=1) as llm:
        llm.generate("a", GREEDY)
        assert num_programs() == before + 1
        arena = llm._engine.model.ops.arena
        memory = weakref.ref(arena.take((1,)).base)
        assert memory() is not None
    assert num_programs() == before
    assert memory() is None


@pytest.mark.parametrize("closing", [True, False])
def test_a_closed_or_dropped_llm_gives_its_memory_back_at_once(tiny_folder, closing):
    llm = LLM(tiny_folder, max_num_batched_tokens=1)
    llm.generate("a", GREEDY)
    runner = llm._engine._loop.runner
    arrays = [
        weakref.ref(array) for array in (runner.worker.stages[0].pool[0].keys, runner.worker.stages[0].weights[0])
    ]
    gc.disable()
    try:
        del runner
        if closing:
            llm.close()
            with pytest.raises(PallasiteError, match="closed"):
                llm.generate("a")
        else:
            del llm
        assert [array() for array in arrays] == [None, None]
    finally:
        gc.enable()


def test_the_default_pool_is_a_quarter_of_free_memory(tiny_folder, monkeypatch):
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 8 << 20)
    pool = LLM(tiny_folder)._engine._loop.runner.worker.stages[0].pool
    assert 0.98 * (2 << 20) < sum(part.nbytes for part in jax.tree.leaves(pool)) <= 2 << 20


def test_numpy_numbers_serve_as_plain_ones(llm, tiny_folder):
    params = [SamplingParams(max_tokens=kind(5), min_tokens=kind(2), seed=kind(1)) for kind in (int, np.int8)]
    plain, narrow = llm.generate([random_prompt(200)] * 2, params)
    assert plain.outputs == narrow.outputs
    assert type(LLM(tiny_folder, seed=np.int64(1))._engine.options.seed) is int


def test_steps_seldom_bring_on_a_garbage_collection(llm):
    prompts, usual = [random_prompt(3, seed) for seed in range(64)], gc.get_threshold()
    llm.generate(prompts, GREEDY)

    def collections_in(max_tokens):
        gc.collect()
        before = gc.get_stats()[0]["collections"]
        llm.generate(prompts, replace(GREEDY, max_tokens=max_tokens))
        return gc.get_stats()[0]["collections"] - before

    gc.set_threshold(100, *usual[1:])  # so that a step of only 64 sequences passes it
    try:
        assert collections_in(108) - collections_in(8) < 10
        assert gc.get_threshold()[0] == 100
    finally:
        gc.set_threshold(*usual)
