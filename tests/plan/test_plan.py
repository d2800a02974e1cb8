"""Plans, against known values and against what the engine really loads."""

import json
import os
import subprocess
import sys

import jax
import pytest
import tiny
from fixtures import cases
from typer.testing import CliRunner

from pallasite import LLM, CheckpointError, OptionError, SamplingParams
from pallasite.cli import app
from pallasite.model.known_sizes import CONFIGS
from pallasite.plan.deployment import Deployment
from pallasite.plan.hardware import CARDS
from pallasite.plan.roofline import Interconnect, Peaks, Work, cost_per_million
from pallasite.plan.sources import found
from pallasite.runtime.config.options import EngineOptions

GIB = 2**30


def run(line):
    result = CliRunner().invoke(app, ["plan", *line.split()], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def plan(line):
    return json.loads(run(f"{line} --json"))


def deployed(model, hardware=None, **options):
    with found(str(model)) as blueprint:
        return Deployment(blueprint, hardware and CARDS[hardware], EngineOptions(**options))


def test_llama_2_70b_has_a_cache_of_5_gib_at_batch_16_and_1024_tokens_and_does_not_fit_one_h100():
    line = "llama-2-70b --hardware h100 --batch-size 16 --context 1024"
    answer = plan(line)
    assert answer["kv_cache_bytes"] == 5 * GIB
    assert (answer["fits"], answer["max_batch_size"]) == (False, 0)
    assert [(setup["devices"], setup["quantization"]) for setup in answer["smallest_setups"]] == [
        (2, None),
        (1, "int4"),
    ]
    assert "does not fit: the weights alone" in (text := run(line)) and "--tensor-parallel-size 2" in text


def test_14_gb_at_14_ms_a_token_on_2_tb_a_second_is_half_the_bandwidth():
    assert Peaks(2e12, 1e15, "datasheet").bandwidth_utilization(Work(bytes=14e9), 0.014) == pytest.approx(0.5)


def test_1000_tokens_a_second_at_3_60_an_hour_cost_1_a_million():
    assert cost_per_million(3.6, 1000) == pytest.approx(1)


@pytest.mark.parametrize(
    ("model", "parameters", "in_norms"),
    [  # the counts that transformers gives for the published configs
        ("llama-2-7b", 6_738_415_616, 65 * 4096),
        ("llama-2-70b", 68_976_648_192, 161 * 8192),
        ("llama-3.1-8b", 8_030_261_248, 65 * 4096),
        ("mistral-7b", 7_241_732_096, 65 * 4096),
        ("mixtral-8x7b", 46_702_792_704, 65 * 4096),
        ("mpt-7b", 6_649_286_656, 65 * 4096),
    ],
)
def test_built_in_sizes_have_two_bytes_a_parameter_and_four_in_norms(model, parameters, in_norms):
    assert deployed(model, "h100").weight_bytes == 2 * parameters + 2 * in_norms


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama3", {"quantization": "int4", "kv_cache_dtype": "int8"}),
        ("qwen3_moe", {"quantization": "int8"}),
        ("gemma3", {}),
        ("gpt2", {"dtype": "float32"}),
        *(pytest.param(name, {"quantization": "fp8"}, marks=pytest.mark.exhaustive) for name in cases.FAMILIES),
    ],
)
def test_planned_bytes_are_those_of_the_loaded_weights_and_pool(tmp_path, family, options):
    folder, options = cases.write(tmp_path, family), options | {"max_num_batched_tokens": 16}
    deployment = deployed(folder, **options)
    with LLM(folder, max_num_seqs=3, max_model_len=200, **options) as llm:
        assert deployment.weight_bytes == llm._engine.model.weight_bytes
        pages = llm._engine._loop.scheduler.cache.pool.num_free  # a pool is no larger than its sequences can fill
        pool = llm._engine.model.new_pool(pages)
        assert deployment.cache_bytes(3, 200) == sum(array.nbytes for array in jax.tree.leaves(pool))


def test_the_planned_cache_has_the_type_that_the_kernels_choose(tmp_path):
    folder = tiny.write_llama(tmp_path, num_attention_heads=10, num_key_value_heads=2, head_dim=64)  # wide enough
    with LLM(folder) as llm:
        assert deployed(folder).whole.cache_dtype == llm._engine.model.cache_dtype


@pytest.mark.exhaustive
def test_a_batch_runs_unpreempted_in_just_the_planned_cache(tiny_folder):
    size, limits = deployed(tiny_folder).cache_bytes(3, 96), {"max_num_batched_tokens": 4, "max_num_seqs": 3}

    def preemptions(size):
        with LLM(tiny_folder, kv_cache_memory_bytes=size, **limits) as llm:
            prompts = [tiny.random_prompt(8, seed) for seed in range(3)]
            results = llm.generate(prompts, SamplingParams(max_tokens=88, ignore_eos=True))
            return sum(result.metrics.num_preemptions for result in results)

    assert preemptions(size) == 0 and preemptions(size - 1) > 0


def test_the_largest_batch_fits_and_one_more_does_not():
    largest = plan("llama-2-7b --hardware a100-40gb --context 4096")["max_batch_size"]
    assert largest == 10  # 35.5 GiB, less 12.6 of weights and about 1.5 of working space, at 2 GiB a sequence
    fits = [plan(f"llama-2-7b --hardware a100-40gb --context 4096 --batch-size {n}")["fits"] for n in (10, 11)]
    assert fits == [True, False]


def test_the_largest_batch_is_not_held_to_the_default_count_of_sequences():
    assert 1600 < deployed("llama-3.1-8b", "h100").max_batch_size(256) < 1800  # 56 GiB at 32 MiB each
    assert deployed("smollm2-135m", "h100").max_batch_size(64) == 4096
    assert "at most 4,096 sequences" in plan("llama-2-7b --hardware a100-40gb --batch-size 4097")["why_not"]


def test_decoding_turns_compute_bound_at_the_ratio_of_the_peaks():
    assert deployed("llama-2-7b", "h100").critical_batch_size() == 296  # 989e12 / 3.35e12, at 1 FLOP a byte
    assert deployed("llama-2-7b", "h100", quantization="int8").critical_batch_size() == 148
    assert deployed("mixtral-8x7b", "h100").critical_batch_size() == pytest.approx(296 * 46.6 / 12.75, rel=0.01)


def test_bounds_on_time_are_bytes_over_bandwidth_and_flops_over_the_peak():
    answer = plan("llama-2-7b --hardware a100-80gb --batch-size 4 --context 2048 --price 2")
    head, layers = 32000 * 4096, 6_738_415_616 - 2 * 32000 * 4096
    assert answer["time_per_output_token"] == pytest.approx((2 * (layers + head) + 4 * GIB) / 2039e9, rel=1e-3)
    attention = 32 * 4 * 4096 * 2048 * 2049 / 2
    assert answer["time_to_first_token"] == pytest.approx((2 * layers * 2048 + attention) / 312e12, rel=1e-3)
    assert answer["cost_per_million_output_tokens"] == pytest.approx(2e6 / 3600 * answer["time_per_output_token"] / 4)


def test_one_token_reads_two_of_eight_experts_and_a_large_batch_all():
    model = deployed("mixtral-8x7b", "h100").whole
    assert model.products(1, 1).bytes == pytest.approx(2 * (12_879_925_248 - 32000 * 4096), rel=1e-4)
    assert model.products(500, 500).bytes == pytest.approx(2 * (46_702_792_704 - 32000 * 4096), rel=1e-4)


def test_a_window_bounds_the_cache_that_is_held_and_read():
    mistral = deployed("mistral-7b", "h100")
    assert mistral.cache_bytes(1, 32768) == mistral.cache_bytes(1, 8192) < mistral.cache_bytes(1, 2048) * 4
    assert mistral.whole.attention(30000, 1).bytes == 4096 * 128 * 1024


def test_tensor_parallelism_halves_the_reading_and_adds_two_all_reduces_a_layer():
    one, two = (deployed("llama-2-70b", "h100", tensor_parallel_size=size) for size in (1, 2))
    seconds, talking = two.decode_seconds(16, 1024)
    assert talking == pytest.approx(160 * (6.6e-6 + 2 * 0.6e-6 + 16 * 8192 * 4 / 450e9))
    assert seconds - talking == pytest.approx(one.decode_seconds(16, 1024)[0] / 2, rel=1e-3)
    assert Interconnect("", 1e9, 0).all_reduce_seconds(4e9, 4) == pytest.approx(6, rel=1e-4)


def test_kv_heads_are_repeated_on_more_devices_than_there_are_heads():
    sizes = [deployed("llama-2-70b", "h100", tensor_parallel_size=size).cache_bytes(16, 1024) for size in (8, 16)]
    assert sizes == [5 * GIB, 10 * GIB]


def test_a_pipeline_holds_a_tied_matrix_twice_and_is_no_faster_for_one_sequence():
    one, four = (deployed("mpt-7b", "l4", pipeline_parallel_size=size) for size in (1, 4))
    assert four.weight_bytes - one.weight_bytes == 50432 * 4096 * 2
    assert four.cache_bytes(2, 2048) == one.cache_bytes(2, 2048)
    assert 1 < four.decode_seconds(1, 2048)[0] / one.decode_seconds(1, 2048)[0] < 1.01
    assert one.prefill_seconds(2048, True) / four.prefill_seconds(2048, True) == pytest.approx(4, rel=0.02)


def test_a_t4_takes_float16_and_a_context_past_the_models_is_an_answer():
    answer = plan("llama-3.1-8b --hardware T4 --context 200000")
    assert answer["weight_formats"] == ["float16"] and "context is 131,072" in answer["why_not"]


def test_a_folder_needs_only_its_config(tmp_path):
    tiny.write_json(tmp_path / "config.json", CONFIGS["llama-2-7b"])
    assert plan(f"{tmp_path} --hardware l4") == plan("llama-2-7b --hardware l4") | {"model": str(tmp_path)}


def test_a_saved_model_is_planned_in_its_own_format(tiny_folder, tmp_path):
    with LLM(tiny_folder, quantization="int8") as llm:
        llm.save(tmp_path / "saved")
        assert deployed(tmp_path / "saved").weight_bytes == llm._engine.model.weight_bytes
    with pytest.raises(OptionError, match="saved in int8"):
        run(f"{tmp_path / 'saved'} --hardware t4 --quantization int4")


@pytest.mark.slow
def test_a_local_plan_stands_beside_a_measurement_even_with_no_weights_or_tokenizer(tmp_path):
    tiny.write_json(tmp_path / "config.json", tiny.LLAMA)
    line = f"{tmp_path} --hardware local --batch-size 3 --context 70 --max-num-batched-tokens 3"
    answer = plan(line)
    assert answer["peaks"]["source"] == "measured" and answer["fits"]
    assert answer["measured"]["output_tokens_per_second"] == 3 / answer["measured"]["time_per_output_token"] > 0
    assert plan(f"{line} --no-measure")["measured"] is None
    assert "Nothing was measured, since it does not fit" in run(f"{tmp_path} --hardware local --context 641")


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        ("llama-2-7b --hardware v100", OptionError, "one of t4, l4"),
        ("llama-2-7b --hardware t4 --price nan", OptionError, "price is nan"),
        ("llama-2-7b --hardware t4 --measure", OptionError, "only this machine"),
        ("llama-2-7b --hardware t4 --revision main", OptionError, "built-in size"),
        ("llama-2-7b --hardware t4 --pipeline-parallel-size 33", OptionError, "32 layers"),
        ("llama--2 --hardware t4", CheckpointError, "built-in sizes are llama-2-7b"),
    ],
)
def test_mistakes_are_named(line, error, message):
    with pytest.raises(error, match=message):
        run(line)


def test_options_that_change_no_plan_are_not_offered():
    assert "--kv-cache-dtype" in (help := run("--help")) and "--seed" not in help and "--kernels" not in help


SHARDED = """
import json, sys
from pallasite import LLM
from pallasite.bench import benchmark
llm = LLM(sys.argv[1], quantization="int4", tensor_parallel_size=2, pipeline_parallel_size=2, max_num_batched_tokens=1)
[run] = benchmark(llm, input_tokens=1, output_tokens=1, concurrency=2)["runs"] if sys.argv[2:] else [{}]
print(json.dumps([llm._engine.model.weight_bytes, run.get("output_tokens")]))
"""


@pytest.mark.parametrize("with_benchmark", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
@pytest.mark.slow
def test_planned_bytes_are_those_of_a_model_loaded_on_four_devices(tmp_path, with_benchmark):
    folder = cases.write(tmp_path, "llama3")
    command = [sys.executable, "-c", SHARDED, folder, *["benchmark"] * with_benchmark]
    printed = subprocess.check_output(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"}, cwd=folder, timeout=300)
    planned = deployed(folder, quantization="int4", tensor_parallel_size=2, pipeline_parallel_size=2)
    assert json.loads(printed) == [planned.weight_bytes, [1] * 8 if with_benchmark else None]
