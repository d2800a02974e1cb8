"""Checkpoints that auto-round, compressed-tensors and bitsandbytes wrote, against those tools' own decoding."""

import numpy as np
import pytest
import tiny
from fixtures import quantized_cases as cases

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
def test_saved_copy_and_plan_have_the_same_weights_and_bytes(name, tmp_path):
    llm = load(cases.write(tmp_path / "original", name))
    llm.save(tmp_path / "saved")
    ours, theirs = load(tmp_path / "saved")._engine.model, llm._engine.model
    qkv = Name("qkv", 0)
    assert ours.plain(qkv).formats == theirs.plain(qkv).formats
    np.testing.assert_array_equal(ours.plain(qkv).dequantize(np.float32), theirs.plain(qkv).dequantize(np.float32))
    assert ours.formats.used == theirs.formats.used
    planned = Deployment(Blueprint.find(tmp_path / "original", dummy=True), None, EngineOptions())
    assert planned.weight_bytes == theirs.weight_bytes == ours.weight_bytes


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


def test_mxfp4_blocks_hold_two_weights_a_byte_lowest_first(tmp_path):
    """The layout of gpt-oss's files, with values worked out from the OCP's definition of the format."""
    blocks = np.zeros((2, 3, 2, 16), np.uint8)
    blocks[1, 2, 1, :2] = 0xF1, 0x5A  # 0.5 and -6, then -1 and 3
    packed = {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": np.full((2, 3, 2), 125, np.uint8)}
    config = tiny.LLAMA | {"quantization_config": {"quant_method": "mxfp4"}}
    source = Blueprint.find(tiny.write_checkpoint(tmp_path, config, tiny.llama_tensors(config) | packed)).source
    [stored] = [each for each in source.tensors if each.key == "experts.down_proj"]
    expected = np.zeros((2, 3, 64))
    expected[1, 2, 32:36] = np.array([0.5, -6, -1, 3]) / 4
    np.testing.assert_array_equal(stored.read().dequantize(np.float32), expected)
