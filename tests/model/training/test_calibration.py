"""Calibrating and pruning, judged by `pallasite eval`, which shares no forward pass with them."""

import json

import numpy as np
import pytest
import tiny
from fixtures import cases

from pallasite import OptionError
from pallasite.evaluation import Predictor
from pallasite.model.checkpoints.loading import Blueprint
from pallasite.model.ops.reference import Ops
from pallasite.model.training.named_tensors import NamedTensors
from pallasite.model.training.ops import DifferentiableOps
from pallasite.model.weights import WeightFormats
from pallasite.sharding.mesh import DeviceGroup

SHORT = {"max_position_embeddings": 64}  # makes the windows short


def divergence(command, model, text_file, *flags):
    return json.loads(command("eval", model, "--text", text_file, "--json", *flags).stdout)["mean_kl_divergence"]


# Gemma 2 has windows, soft caps and output norms; MPT has ALiBi and layer norms.
@pytest.mark.parametrize("family", ["gemma2", pytest.param("mpt", marks=pytest.mark.exhaustive)])
def test_the_cache_free_forward_pass_is_the_engines(family, tmp_path):
    blueprint = Blueprint.find(cases.write(tmp_path, family))
    windows = np.random.RandomState(0).randint(0, 256, (2, 48)).astype(np.int32)
    weights = NamedTensors(
        blueprint.config,
        blueprint.build([DeviceGroup.first()], Ops(), WeightFormats("float32"), "float32").stages[0].tensors,
    )
    predictor = Predictor(blueprint.load([DeviceGroup.first()], "float32"), 48, 48)
    expected = np.concatenate([predictor.hidden(window) for window in windows])
    found = weights.model().run_layers(DifferentiableOps(length=48), windows)
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_calibration_brings_int4_closer_to_the_original(command, text_file, tmp_path):
    original = tiny.write_llama(tmp_path / "original", num_hidden_layers=1, **SHORT)
    flags = "--quantization", "int4", "--calibrate", text_file, "--calibration-tokens", 2048
    assert "fell from" in command("compress", original, "-o", tmp_path / "out", *flags).stderr
    plain = divergence(command, original, text_file, "--quantization", "int4")
    assert divergence(command, tmp_path / "out", text_file) < 0.5 * plain


@pytest.mark.slow
def test_pruning_drops_the_idle_layer_keeps_the_others_settings_and_distils(command, text_file, tmp_path):
    config = tiny.LLAMA | SHORT | {"model_type": "qwen2", "num_hidden_layers": 3, "sliding_window": 20}
    config |= {"use_sliding_window": True, "max_window_layers": 2}  # only the last layer has a window
    tensors = cases.tensors_of(config)
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        tensors[f"model.layers.1.{name}.weight"] *= np.array(0.25, "bfloat16")
    original = tiny.write_checkpoint(tmp_path / "original", config, tensors)
    flags = "--drop-layers", 1, "--calibrate", text_file, "--calibration-tokens", 4096
    assert "Dropped layer 1." in command("compress", original, "-o", tmp_path / "out", *flags).stderr
    assert [layer.mixer.spec.window for layer in Blueprint.find(tmp_path / "out").config.layers] == [None, 20]
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        tensors[f"model.layers.1.{name}.weight"][:] = 0
    undistilled = tiny.write_checkpoint(tmp_path / "undistilled", config, tensors)
    before = divergence(command, undistilled, text_file, "--against", original)
    assert divergence(command, tmp_path / "out", text_file) < 2 / 3 * before


@pytest.mark.exhaustive
@pytest.mark.parametrize(("family", "quantization"), [("gemma3", "int8"), ("qwen3", "fp8"), ("mpt", "int4")])
def test_other_families_and_formats_calibrate(family, quantization, command, text_file, tmp_path):
    original = cases.write(tmp_path / "original", family)
    flags = "--quantization", quantization, "--calibrate", text_file, "--calibration-tokens", 1024
    command("compress", original, "-o", tmp_path / "out", *flags)
    plain = divergence(command, original, text_file, "--quantization", quantization, "--windows", 2)
    assert divergence(command, tmp_path / "out", text_file, "--windows", 2) < plain


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "nothing to do"),
        ("--quantization int3", "quantization.*int3"),
        ("--drop-layers 1", "give one with --calibrate"),
        ("--quantization int4 --calibration-tokens 600", "give one with --calibrate"),
        ("--mlp-width 50", "give one with --calibrate"),
        ("--mlp-width 100 --calibrate {short}", "model has 100; ask for fewer"),
        ("--heads 5 --calibrate {short}", "6 heads, 3 for each of 2 KV heads"),
        ("--kv-heads 2 --calibrate {short}", "6 heads, 3 for each of 2 KV heads"),
        ("--drop-layers 2 --calibrate {short}", "has only 2"),
        ("--quantization int4 --calibrate {short}", "too few to calibrate"),
        ("--quantization int4 --calibrate {short}.absent", "cannot be read"),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_written(flags, message, command, tiny_folder, tmp_path):
    (tmp_path / "short.txt").write_text("A few words.")
    filled = [flag.format(short=tmp_path / "short.txt") for flag in flags.split()]
    with pytest.raises(OptionError, match=message):
        command("compress", tiny_folder, "-o", tmp_path / "out", *filled)
    assert not (tmp_path / "out").exists()


def test_experts_are_refused_calibration_with_the_way_out(command, text_file, tmp_path):
    model = cases.write(tmp_path / "model", "mixtral")
    with pytest.raises(OptionError, match=r"mixture of experts.*--quantization alone"):
        command("compress", model, "-o", tmp_path / "out", "--quantization", "int4", "--calibrate", text_file)
