"""Serving LoRA adapters: PEFT's log probabilities, in any mix, with the engine's other features."""

import asyncio
from dataclasses import replace

import jax
import numpy as np
import pytest
import tiny
from compiles import compilations
from fixtures import adapters, cases
from situations import assert_drafts_were_accepted_and_rejected, preempted, write_draft_model

from pallasite import LLM, AsyncLLM, BeamSearchParams, CheckpointError, OptionError, RequestError, SamplingParams
from pallasite.lora.request import LoRARequest
from pallasite.runtime.execution.memory import page_bytes
from pallasite.runtime.execution.program_keys import Decode

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive

TOLERANCE = 2e-4
PROMPT = {"prompt_token_ids": adapters.TOKENS}
OPTIONS = {"dtype": "float32", "enable_lora": True, "max_loras": 2, "max_lora_rank": 7}
OPTIONS |= {"max_num_seqs": 4, "max_num_batched_tokens": 16, "max_model_len": 192}
SAMPLED = SamplingParams(max_tokens=24, seed=1, ignore_eos=True, logprobs=2)
OF_LLAMA = ("all_linear", "patterns", "tied_head")


def written(folder, name, **changes):
    return LoRARequest(name, 1, adapters.write_peft(folder / name, name, **changes))


def random_adapter(llm, target_modules=None, rank=3):
    random = np.random.default_rng(0)
    blank = llm.lora_model().new_adapter(rank, target_modules=target_modules)
    return jax.tree.map(lambda factor: random.normal(0, 0.1, factor.shape).astype(np.float32), blank)


def assert_match_peft(llm, requests):
    *adapted, plain = llm.score([PROMPT] * (len(requests) + 1), lora_request=[*requests, None])
    for request, logprobs in zip(requests, adapted, strict=True):
        np.testing.assert_allclose(logprobs, adapters.expected(request.lora_name)["logprobs"], rtol=0, atol=TOLERANCE)
    case, _ = adapters.ADAPTERS[requests[0].lora_name]
    np.testing.assert_allclose(plain, cases.expected(case)["logprobs"][: len(plain)], rtol=0, atol=TOLERANCE)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return adapters.write_base(tmp_path_factory.mktemp("base"), "all_linear")


@pytest.fixture(scope="module")
def requests(tmp_path_factory):
    """They all have the same id, which must not matter."""
    return [written(tmp_path_factory.mktemp("adapter"), name) for name in OF_LLAMA]


@pytest.fixture(scope="module")
def served(base):
    return LLM(base, **OPTIONS)


def test_more_adapters_than_slots_and_the_base_match_peft(served, requests):
    assert_match_peft(served, requests)


@slow
def test_sixteen_bit_factors_and_cache_stay_close_to_peft(base, requests):
    scores = LLM(base, **OPTIONS | {"dtype": "auto"}).score([PROMPT] * len(requests), lora_request=requests)
    for name, logprobs in zip(OF_LLAMA, scores, strict=True):
        assert np.abs(logprobs - adapters.expected(name)["logprobs"]).mean() < 2e-3


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"kernels": "xla"}, marks=exhaustive),
        pytest.param({"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, marks=slow),
        pytest.param({"tensor_parallel_size": 4}, marks=exhaustive),
    ],
    ids=str,
)
def test_other_devices_match_peft(base, requests, options):
    assert_match_peft(LLM(base, **OPTIONS | options), requests)


@exhaustive
@pytest.mark.parametrize(
    "names", [["stacked_experts", "one_stack"], ["conv1d"], ["multimodal"], ["each_expert"]], ids="-".join
)
def test_other_families_match_peft(names, tmp_path):
    llm = LLM(adapters.write_base(tmp_path / "base", names[0]), **OPTIONS)
    assert_match_peft(llm, [written(tmp_path, name) for name in names])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(
            pytest.param(name, {}, marks=slow if name in ("deepseek_v3", "phi3") else exhaustive)
            for name in cases.FAMILIES
        ),
        pytest.param("deepseek_v3", {"kernels": "xla"}, marks=exhaustive),
        pytest.param("deepseek_v3", {"tensor_parallel_size": 2}, marks=exhaustive),
        pytest.param("llama3", {"quantization": "int4", "kernels": "xla"}, marks=exhaustive),
    ],
    ids=str,
)
def test_any_family_answers_as_with_the_adapter_merged(name, options, tmp_path):
    llm = LLM(cases.write(tmp_path / "base", name), **OPTIONS | options)
    with LLM(tmp_path / "base", dtype="float32", max_model_len=64) as whole:  # training takes one device
        adapter = random_adapter(whole, "all-linear,experts" if whole._engine.model.config.has_experts else None)
    llm.export(tmp_path / "merged", adapter=adapter)
    [expected] = LLM(tmp_path / "merged", **OPTIONS | {"enable_lora": False}).score(PROMPT)

    adapted, plain = llm.score([PROMPT] * 2, lora_request=[adapter, None])

    np.testing.assert_allclose(adapted, expected, rtol=0, atol=2e-3)
    assert np.abs(plain - expected).max() > 0.1


def test_a_request_has_the_same_bits_alone_and_among_other_adapters(served, requests):
    choices = [*requests, None, *requests[::-1]]
    prompts = [tiny.random_prompt(5 + 3 * number, number) for number in range(len(choices))]
    together = served.generate(prompts, SAMPLED, lora_request=choices)
    for prompt, choice, result in zip(prompts, choices, together, strict=True):
        assert served.generate(prompt, SAMPLED, lora_request=choice)[0].outputs == result.outputs


@exhaustive
def test_preemption_changes_no_bit_of_a_quantized_models_answer(base, requests):
    options = OPTIONS | {"dtype": "auto", "quantization": "int4", "max_num_batched_tokens": 4}
    prompts = [tiny.random_prompt(20 + number, number) for number in range(3)]
    params = replace(SAMPLED, max_tokens=60)
    roomy = LLM(base, **options)
    expected = [result.outputs for result in roomy.generate(prompts, params, lora_request=requests)]
    assert roomy.generate(prompts[0], params)[0].outputs != expected[0]

    tight = LLM(base, **options, kv_cache_memory_bytes=4 * page_bytes(roomy._engine.model))
    results = tight.generate(prompts, params, lora_request=requests)
    assert preempted(results) and [result.outputs for result in results] == expected


@exhaustive
def test_a_draft_model_changes_no_bit(base, served, requests, tmp_path):
    prompt, params = tiny.random_prompt(20), replace(SAMPLED, max_tokens=60, temperature=3)
    drafting = LLM(base, **OPTIONS, speculative_config={"model": str(write_draft_model(tmp_path))})
    results = drafting.generate(prompt, params, lora_request=requests[0])
    assert_drafts_were_accepted_and_rejected(results)
    assert results[0].outputs == served.generate(prompt, params, lora_request=requests[0])[0].outputs


def test_prefixes_are_cached_by_an_adapters_content_and_not_by_its_name(served, tmp_path):
    prompt = tiny.random_prompt(70, seed=11)

    def run(request):
        [result] = served.generate(prompt, SAMPLED, lora_request=request)
        return result.num_cached_tokens > 0, result.outputs

    run(None)
    request = written(tmp_path, "all_linear", lora_alpha=5)
    was_cached, first = run(request)
    assert not was_cached
    assert run(written(tmp_path / "copy", "all_linear", lora_alpha=5)) == (True, first)
    assert run(served.lora_model().load_adapter(request.lora_path)) == (True, first)

    assert written(tmp_path, "all_linear", lora_alpha=9) == request  # the same name, id and folder
    was_cached, second = run(request)
    assert not was_cached and second != first


def test_an_adapter_in_memory_is_swapped_in_with_no_compilation(served, requests):
    served.warm_up()
    adapter = random_adapter(served, "q_proj,down_proj", rank=5)
    doubled = jax.tree.map(lambda factor: 2 * factor, adapter)
    with compilations() as events:
        scores = served.score([PROMPT] * 4, lora_request=[adapter, doubled, requests[2], None])
        for factor in jax.tree.leaves(adapter):
            factor *= 2
        [changed_in_place] = served.score(PROMPT, lora_request=adapter)
    assert not events
    assert len({each.tobytes() for each in scores}) == 4
    np.testing.assert_array_equal(changed_in_place, scores[1])


def test_loading_copies_no_stack_of_factors(served):
    programs = served._engine._current_loop().runner.programs
    for writer in programs.lower_writers(stage=0):
        stats = writer.compile().memory_analysis()
        assert stats.temp_size_in_bytes < stats.alias_size_in_bytes / 2


@exhaustive
def test_a_lone_sequences_decoding_program_changes_no_bit(base, served, requests, monkeypatch):
    prompt = tiny.random_prompt(3)
    expected = [served.generate(prompt, SAMPLED, lora_request=choice)[0].outputs for choice in (*requests, None)]
    monkeypatch.setattr("pallasite.runtime.execution.decode.MIN_LAYERS", 0)
    llm = LLM(base, **OPTIONS)
    assert [llm.generate(prompt, SAMPLED, lora_request=choice)[0].outputs for choice in (*requests, None)] == expected
    assert llm._engine._current_loop().runner.worker.has_compiled(Decode(num_rows=1))


def test_every_call_takes_an_adapter(served, requests):
    request, chat = requests[0], [{"role": "user", "content": "Hi"}]
    [result] = served.chat(chat, SAMPLED, lora_request=request)
    prompt, token_ids = {"prompt_token_ids": result.prompt_token_ids}, result.outputs[0].token_ids
    assert served.generate(prompt, SAMPLED)[0].outputs[0].token_ids != token_ids
    assert served.generate(prompt, SAMPLED, lora_request=request)[0].outputs[0].token_ids == token_ids
    assert [id for piece in served.stream(chat, SAMPLED, lora_request=request) for id in piece.token_ids] == token_ids

    [search] = served.beam_search(prompt, BeamSearchParams(2, 5, ignore_eos=True), lora_request=request)
    for beam in search.sequences:
        [logprobs] = served.score({"prompt_token_ids": beam.tokens}, lora_request=request)
        assert beam.cum_logprob == pytest.approx(logprobs[-5:].sum(), abs=TOLERANCE)


@slow
def test_async_calls_and_embeddings_take_an_adapter(base, served, requests):
    request, prompt = requests[0], tiny.random_prompt(3)

    async def run():
        async with AsyncLLM(base, **OPTIONS, runner="pooling") as llm:
            result = await llm.generate(prompt, replace(SAMPLED, hidden_states=[-1]), lora_request=request)
            pieces = [piece async for piece in llm.stream(prompt, SAMPLED, lora_request=request)]
            return result.outputs[0], pieces, await llm.embed(prompt, lora_request=request)

    output, pieces, embedded = asyncio.run(run())

    expected = served.generate(prompt, SAMPLED, lora_request=request)[0].outputs[0].token_ids
    assert output.token_ids == [id for piece in pieces for id in piece.token_ids] == expected
    state = output.hidden_states[-1][2]
    np.testing.assert_allclose(embedded.outputs.embedding, state / np.linalg.norm(state), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("all_linear", {"use_dora": True}, "DoRA"),
        ("all_linear", {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ("conv1d", {}, "another base"),
    ],
)
def test_an_unusable_folder_is_refused_by_name(served, tmp_path, name, changes, message):
    with pytest.raises(CheckpointError, match=message):
        served.score(PROMPT, lora_request=written(tmp_path, name, **changes))


def test_bad_choices_are_refused_with_the_way_out(served, llm, requests):
    diverged = jax.tree.map(lambda factor: factor * np.nan, random_adapter(served))
    for engine, choice, message in [
        (llm, requests[0], "enable_lora=True"),
        (served, "folder", "must be a LoRARequest"),
        (served, requests, "1 prompts but 3"),
        (served, random_adapter(served, rank=8), "rank 8, but max_lora_rank is 7"),
        (served, diverged, "NaN"),
    ]:
        with pytest.raises(RequestError, match=message):
            engine.score(PROMPT, lora_request=choice)
    with pytest.raises(RequestError, match="lora_int_id"):
        LoRARequest("name", 0, "folder")


def test_slots_that_do_not_fit_are_refused(base, monkeypatch):
    monkeypatch.setattr("pallasite.runtime.execution.memory.free_host_bytes", lambda: 2**28)
    with pytest.raises(OptionError, match="lower max_loras or max_lora_rank"):
        LLM(base, enable_lora=True, max_loras=256, max_lora_rank=1024)
