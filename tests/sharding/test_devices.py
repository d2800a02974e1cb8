"""Tensor and pipeline parallelism on virtual devices, against one device and against transformers."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import tiny
from fixtures import cases
from interpreted import interpreted_llm
from situations import assert_drafts_were_accepted_and_rejected, preempted, write_draft_model

from pallasite import LLM, BeamSearchParams, OptionError, SamplingParams, StructuredOutputsParams
from pallasite.runtime.driver import Driver
from pallasite.runtime.execution import memory
from pallasite.runtime.execution.program_keys import Forward, Sample

SMALL = {"max_num_batched_tokens": 16, "max_num_seqs": 4, "max_model_len": 192}
PROMPTS = [tiny.random_prompt(length, seed=length) for length in (3, 40, 17, 70, 33, 9)]
GREEDY = SamplingParams(max_tokens=24, temperature=0, frequency_penalty=1, ignore_eos=True, logprobs=0)
exhaustive = pytest.mark.exhaustive


def sizes(tensor, pipeline):
    return {"tensor_parallel_size": tensor, "pipeline_parallel_size": pipeline}


def answers(llm, params=GREEDY):
    outputs = [result.outputs[0] for result in llm.generate(PROMPTS, params)]
    logprobs = [step[token].logprob for o in outputs for step, token in zip(o.logprobs, o.token_ids, strict=True)]
    return [output.token_ids for output in outputs], logprobs


def assert_same(ours, theirs):
    assert ours[0] == theirs[0]
    np.testing.assert_allclose(ours[1], theirs[1], rtol=0, atol=1e-3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_llama(tmp_path_factory.mktemp("deep"), num_hidden_layers=4, head_dim=32)


@pytest.fixture(scope="module")
def alone(folder):
    return LLM(folder, dtype="float32", **SMALL)


@pytest.fixture(scope="module")
def combined(folder):
    return LLM(folder, dtype="float32", **SMALL, **sizes(2, 2))


def family_runs():
    usual = {("qwen3_moe", 2, 2), ("gemma3", 1, 2), ("mpt", 3, 1), ("gpt2", 2, 2)}
    for name in cases.CASES:
        for layout in ((3, 1), (4, 1), (1, 2), (2, 2)):
            yield pytest.param(name, *layout, marks=() if (name, *layout) in usual else exhaustive)


@pytest.mark.parametrize(("name", "tensor", "pipeline"), list(family_runs()))
@pytest.mark.slow
def test_families_match_transformers_on_several_devices(name, tensor, pipeline, tmp_path):
    llm = LLM(cases.write(tmp_path, name), dtype="float32", **SMALL, **sizes(tensor, pipeline))
    expected = cases.expected(name)
    [scores] = llm.score({"prompt_token_ids": cases.PROMPT["prompt_token_ids"] + expected["new_tokens"]})
    np.testing.assert_allclose(scores, expected["logprobs"], rtol=0, atol=1e-3)


@pytest.mark.parametrize("layout", [(4, 1), (1, 3), pytest.param((3, 1), marks=exhaustive)])
@pytest.mark.slow
def test_a_batch_matches_one_device(folder, alone, layout):
    assert_same(answers(LLM(folder, dtype="float32", **SMALL, **sizes(*layout))), answers(alone))


def test_stages_of_shards_match_one_device_in_every_kind_of_decoding(combined, alone):
    assert_same(answers(combined), answers(alone))
    shaped = SamplingParams(
        max_tokens=9, seed=1, logprobs=0, structured_outputs=StructuredOutputsParams(regex="[a-f]+!")
    )
    assert_same(answers(combined, shaped), answers(alone, shaped))
    beams = [llm.beam_search(PROMPTS[1], BeamSearchParams(3, 6))[0].sequences for llm in (combined, alone)]
    assert [beam.tokens for beam in beams[0]] == [beam.tokens for beam in beams[1]]


@pytest.mark.slow
def test_speculation_and_preemption_match_one_device(folder, alone, tmp_path):
    draft = {"model": str(write_draft_model(tmp_path))}
    options = {"speculative_config": draft, **SMALL, **sizes(2, 2)}
    page = memory.page_bytes(alone._engine.model) * 5 // 16  # a quarter for the model, and a little for its draft
    llm = LLM(folder, dtype="float32", kv_cache_memory_bytes=5 * page, **options)
    growing = [tiny.random_prompt(30, seed) for seed in range(4)]  # each needs a second page, and there are too few
    noisy = SamplingParams(max_tokens=24, temperature=3, seed=1, ignore_eos=True)
    ours, theirs = (each.generate(growing, noisy) for each in (llm, alone))
    assert [result.outputs[0].token_ids for result in ours] == [result.outputs[0].token_ids for result in theirs]
    assert preempted(ours)
    assert_drafts_were_accepted_and_rejected(ours)


def test_lookup_drafts_are_accepted_on_several_devices(folder, alone):
    llm = LLM(folder, dtype="float32", speculative_config={"method": "ngram"}, **SMALL, **sizes(2, 2))
    looping = SamplingParams(max_tokens=60, temperature=0, ignore_eos=True, logit_bias={5: 3.0, 9: 3.0})
    ours, theirs = (each.generate(PROMPTS[0], looping)[0] for each in (llm, alone))
    assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids
    assert_drafts_were_accepted_and_rejected([ours])


def test_a_pipeline_has_a_batch_in_flight_for_each_stage(combined):
    engine, flights = combined._engine, []
    requests = [engine.make_request(tiny.random_prompt(2, seed), GREEDY) for seed in range(4)]
    driver = Driver(engine)
    driver.add(requests)
    before = set()
    for _ in driver.steps():
        newest = {chunk.sequence for chunk in engine._loop.queued[-1].step.plan.chunks}
        flights.append((len(before), len(newest), len(before & newest)))
        before = newest
    assert flights.count((2, 2, 0)) > 0.8 * len(flights)


@pytest.mark.parametrize(
    ("quantization", "tensor"), [("int4", 4), ("int8", 3), pytest.param("fp8", 2, marks=exhaustive)]
)
def test_quantized_shards_hold_the_very_same_codes(tiny_folder, tmp_path, quantization, tensor):
    one, several = (LLM(tiny_folder, quantization=quantization, **SMALL, **sizes(n, 1)) for n in (1, tensor))
    assert np.abs(several.score(PROMPTS[3])[0] - one.score(PROMPTS[3])[0]).mean() < 0.02
    several.save(tmp_path / "saved")
    np.testing.assert_array_equal(LLM(tmp_path / "saved", **SMALL).score(PROMPTS[3]), one.score(PROMPTS[3]))


@pytest.mark.parametrize("kernels", ["xla", "pallas"])
@pytest.mark.slow
def test_other_kernels_run_on_their_own_shards(kernels, tmp_path):
    make = interpreted_llm if kernels == "pallas" else LLM
    options = {"kernels": "xla", "max_num_batched_tokens": 8, "max_num_seqs": 1, **sizes(2, 1)}
    llm = make(cases.write(tmp_path, "mpt"), dtype="float32", **options)
    [scores] = llm.score({"prompt_token_ids": cases.PROMPT["prompt_token_ids"][:16]})
    np.testing.assert_allclose(scores, cases.expected("mpt")["logprobs"][:15], rtol=0, atol=1e-3)


def test_the_step_has_two_all_reduces_a_layer_and_gathers_only_logits(folder):
    programs = LLM(folder, **SMALL, **sizes(2, 1))._engine._loop.runner.programs

    def collectives(lowered):
        kinds = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
        return re.findall(rf"= (\w+\[[\d,]*\])\S* ({kinds})(?:-start)?\(", lowered.compile().as_text())

    assert collectives(programs.lower(Forward(16))) == [("f32[16,72]", "all-reduce")] * (
        2 * 4 + 1
    )  # one is the embedding's
    assert collectives(programs.lower(Sample(4))) == [("f32[4,512]", "all-gather")]


@pytest.mark.parametrize("layout", [(2, 1), (4, 1), (1, 4), (2, 2)])
@pytest.mark.slow
def test_each_device_holds_its_share_of_weights_and_cache(tmp_path, layout):
    shape = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 32, "vocab_size": 512, "num_hidden_layers": 16}
    config = tiny.LLAMA | shape | {"num_attention_heads": 8, "num_key_value_heads": 4}
    tiny.write_json(tmp_path / "config.json", config)
    tiny.write_tokenizer(tmp_path)

    def held(*layout):
        stages = LLM(tmp_path, load_format="dummy", **SMALL, **sizes(*layout))._engine._loop.runner.worker.stages
        found = np.zeros((4, 2))
        for state in stages.values():
            for kind, arrays in enumerate((state.weights, jax.tree.leaves(state.pool))):
                for shard in (shard for array in arrays for shard in array.addressable_shards):
                    found[shard.device.id, kind] += shard.data.nbytes
        return found.max(0)

    np.testing.assert_allclose(held(*layout) * np.prod(layout), held(1, 1), rtol=0.03)


@pytest.mark.parametrize("tensor", [2, pytest.param(3, marks=exhaustive), pytest.param(4, marks=exhaustive)])
@pytest.mark.slow
def test_smollm_runs_on_devices_that_its_heads_do_not_divide(tensor):
    expected = json.loads((Path(__file__).parents[1] / "expected/smollm2.json").read_text())
    llm = LLM(tiny.SMOLLM, dtype="float32", max_num_batched_tokens=64, max_num_seqs=1, **sizes(tensor, 1))
    [scores] = llm.score({"prompt_token_ids": expected["long"]["prompt_token_ids"][:64]})
    np.testing.assert_allclose(scores, expected["logprobs"][:63], rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (sizes(4, 2), "need 8 devices, but this machine has 4.*JAX_NUM_CPU_DEVICES=8"),
        (sizes(1, 3), "the model has 2 layers"),
        ({"num_processes": 2, **sizes(2, 1)}, "need both coordinator_address"),
        ({"num_processes": 2, "coordinator_address": "127.0.0.1:1", **sizes(3, 1)}, "a multiple of num_processes"),
        ({"coordinator_address": "127.0.0.1"}, "HOST:PORT"),
        ({"process_id": 1}, "ranks begin at 0"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_reason(tiny_folder, options, message):
    with pytest.raises(OptionError, match=message):
        LLM(tiny_folder, **options)
