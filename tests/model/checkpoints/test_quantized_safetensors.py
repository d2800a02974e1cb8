"""Checkpoints that auto-round, compressed-tensors and bitsandbytes wrote, against those tools' own decoding."""

import ml_dtypes
import numpy as np
import pytest
import tiny
from fixtures import gguf_cases
from fixtures import quantized_cases as cases
from safetensors.numpy import load_file

from pallasite import LLM
from pallasite.model.checkpoints.loading import Blueprint
from pallasite.model.errors import CheckpointError, OptionError
from pallasite.model.weights import Name
from pallasite.plan.deployment import Deployment
from pallasite.runtime.config.options import EngineOptions

DOWN = "model.layers.0.mlp.down_proj"
SMALL = {"max_model_len": 64, "max_num_seqs": 2}


def load(folder):
    return LLM(folder, **SMALL)


@pytest.mark.parametrize("name", cases.NAMES)
def test_weights_are_the_makers_own_in_the_format_that_was_foreseen(name, tmp_path):
    stored = {each.key: each for each in Blueprint.find(cases.write(tmp_path, name)).source.tensors}
    products = cases.expected(name)["products"]
    assert {key for key, each in stored.items() if each.is_quantized} == set(products)
    for key, product in products.items():
        matrix = stored[key].read()
        assert matrix.formats == (stored[key].format,) and matrix.shape == stored[key].shape
        weights = np.asarray(matrix.dequantize(np.float32), np.float64)
        np.testing.assert_allclose(weights @ cases.direction(weights.shape[1]), product, rtol=0, atol=3e-6)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "gptq_desc_act" else pytest.mark.exhaustive) for name in cases.NAMES],
)
def test_logprobs_are_those_of_transformers_on_the_decoded_weights(name, tmp_path):
    llm = LLM(cases.write(tmp_path, name), dtype="float32", kernels="xla", **SMALL)
    np.testing.assert_allclose(llm.score(cases.PROMPT)[0], cases.expected(name)["logprobs"], rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", ["w4a16", pytest.param("gptq_desc_act", marks=pytest.mark.slow)])
def test_saved_copy_has_the_same_weights_and_formats(name, tmp_path):
    llm = load(cases.write(tmp_path / "original", name))
    llm.save(tmp_path / "saved")
    ours, theirs = load(tmp_path / "saved")._engine.model, llm._engine.model
    qkv = Name("qkv", 0)
    assert ours.plain(qkv).formats == theirs.plain(qkv).formats
    np.testing.assert_array_equal(ours.plain(qkv).dequantize(np.float32), theirs.plain(qkv).dequantize(np.float32))
    assert ours.formats.used == theirs.formats.used
    assert ours.weight_bytes == theirs.weight_bytes


def test_plan_counts_the_bytes_that_are_loaded(tmp_path):
    planned = Deployment(Blueprint.find(cases.write(tmp_path, "w4a16"), dummy=True), None, EngineOptions())
    assert planned.weight_bytes == load(tmp_path)._engine.model.weight_bytes


def test_module_that_the_file_leaves_unquantized_stays_so(tmp_path):
    source = Blueprint.find(cases.write(tmp_path, "w4a16")).source
    query, key, value = source.read(Name("qkv", 0), (64, 32, 32), 64).formats
    assert (query.code_bits, key.name, value.code_bits) == (4, "bfloat16", 4)


def test_config_alone_gives_a_plan_the_size_of_the_real_thing(tmp_path):
    real = Deployment(Blueprint.find(cases.write(tmp_path, "awq")), None, EngineOptions()).weight_bytes
    (tmp_path / "quantized.safetensors").unlink()
    assert Deployment(Blueprint.find(tmp_path, dummy=True), None, EngineOptions()).weight_bytes == real


def test_second_rounding_is_refused(tmp_path):
    with pytest.raises(OptionError, match=r"saved in int4_g32.*leave quantization out"):
        LLM(cases.write(tmp_path, "awq"), quantization="int8")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"quant_method": "hqq"}, r"quant_method='hqq'; Pallasite reads .*gptq"),
        ("awq", {"version": "gemv"}, "version='gemv'"),
        ("gptq4", {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ("gptq4", {"bits": 5}, "5 bits"),
        ("gptq4", {"group_size": 24}, "groups have 24 inputs"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format"),
        ("w4a16", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("nf4", {"bnb_4bit_quant_type": "fp4"}, "only nf4"),
        ("fp8_block", {"quant_method": "gptq"}, r"q_proj.weight is stored as F8_E4M3"),
    ],
    ids=str,
)
def test_scheme_that_cannot_be_held_is_refused_by_name(name, changes, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        load(cases.write(tmp_path, name, **changes))


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("awq", "qzeros", None, rf"{DOWN}.weight cannot be held: the files lack {DOWN}.qzeros"),
        ("awq", "scales", lambda scales: scales[:, :-1].copy(), rf"{DOWN}.scales has the shape \(4, 63\)"),
        ("gptq_desc_act", "g_idx", lambda groups: groups // 2, rf"{DOWN}.weight cannot be held: its g_idx"),
        ("w4a16", "weight_shape", lambda shape: shape * 10**6, rf"{DOWN}.weight_packed has the shape"),
        ("nf4", "weight.quant_map", lambda levels: -levels, rf"{DOWN}.weight cannot be held: its quant_map"),
        ("awq", "extra_scale", lambda _: np.ones(3, np.float32), rf"holds {DOWN}.extra_scale, for which"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_damaged_or_unknown_part_is_named(name, part, change, message, tmp_path):
    def edit(tensors):
        old = tensors.pop(f"{DOWN}.{part}", None)
        if change:
            tensors[f"{DOWN}.{part}"] = change(old)

    cases.edit_tensors(cases.write(tmp_path, name), edit)
    with pytest.raises(CheckpointError, match=message):
        load(tmp_path)


def test_scales_of_activations_are_mentioned(tmp_path):
    scale = {f"{DOWN}.input_scale": np.ones(1, np.float32)}
    cases.edit_tensors(cases.write(tmp_path, "w8a8"), lambda tensors: tensors.update(scale))
    with pytest.warns(UserWarning, match="fixed scales for activations"):
        Blueprint.find(tmp_path)


def test_gpt_oss_experts_in_mxfp4_are_those_of_their_float_twin(tmp_path):
    """A byte holds two weights, lowest first. The float checkpoint has each expert transposed."""
    floats = load_file(gguf_cases.write_original(tmp_path / "template", "gpt_oss") / "model.safetensors")
    config = gguf_cases.config_of("gpt_oss") | {"hidden_size": 64, "intermediate_size": 32}
    packed, random = dict(floats), np.random.RandomState(0)
    for key in [key for key in floats if key.endswith(("gate_up_proj", "down_proj"))]:
        groups = 2 if key.endswith("gate_up_proj") else 1
        codes = random.randint(0, 16, (5, 64, groups, 32), np.uint8)
        exponents = random.randint(120, 130, (5, 64, groups), np.uint8)
        weights = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * 2.0 ** (exponents[..., None] - 127.0)
        floats[key] = weights.reshape(5, 64, -1).swapaxes(1, 2).astype(np.float32, order="C")
        del packed[key]
        packed |= {f"{key}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{key}_scales": exponents}
    mxfp4 = {"quantization_config": {"quant_method": "mxfp4"}}
    ours = Blueprint.find(tiny.write_checkpoint(tmp_path / "packed", config | mxfp4, packed)).source
    theirs = Blueprint.find(tiny.write_checkpoint(tmp_path / "floats", config, floats)).source
    for block, outputs, inputs in (("experts_in", (32, 32), 64), ("experts_out", (64,), 32)):
        name = Name(block, 1, experts=5)
        matrix = ours.read(name, outputs, inputs)
        assert matrix.format.name == "mxfp4"
        np.testing.assert_array_equal(matrix.dequantize(np.float32), theirs.read(name, outputs, inputs).values)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gptq_desc_act", "awq"])
def test_experts_that_are_all_one_quantized_feed_forward_give_its_logprobs(name, tmp_path):
    def copy_to_experts(tensors):
        for key in [key for key in tensors if ".mlp." in key]:
            tensor = tensors.pop(key)
            tensors.update({key.replace(".mlp.", f".mlp.experts.{expert}."): tensor for expert in range(3)})
        tensors["model.layers.0.mlp.gate.weight"] = tiny.random_tensor("router", (3, 64))

    cases.edit_tensors(cases.write(tmp_path, name), copy_to_experts)
    tiny.edit_json(
        tmp_path / "config.json", model_type="mixtral", num_local_experts=3, rope_theta=1e4, rms_norm_eps=1e-6
    )
    llm = LLM(tmp_path, dtype="float32", kernels="xla", tensor_parallel_size=2, **SMALL)
    np.testing.assert_allclose(llm.score(cases.PROMPT)[0], cases.expected(name)["logprobs"], rtol=0, atol=2e-4)
