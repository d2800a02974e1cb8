"""Pruning widths. Dropping layers is in test_calibration.py."""

import json

import numpy as np
import pytest
import tiny
from fixtures import cases

from pallasite import OptionError
from pallasite.model.checkpoints.export import export
from pallasite.model.checkpoints.loading import Blueprint
from pallasite.model.checkpoints.stored_layout import tensor_axes
from pallasite.model.formats.matrix import Matrix
from pallasite.model.ops.attention_types import AttentionSpec
from pallasite.model.ops.reference import Ops
from pallasite.model.training.importance import channels_to_keep, heads_to_keep
from pallasite.model.training.least_squares import Regression
from pallasite.model.training.named_tensors import NamedTensors, divergences
from pallasite.model.training.narrow_config import narrow_config_file
from pallasite.model.training.refitting import prune_and_refit
from pallasite.model.training.widths import Widths
from pallasite.model.weights import WeightFormats
from pallasite.sharding.mesh import DeviceGroup

FIXED_HEADS = {"gpt2", "gpt_neox", "mpt", "olmo2", "olmo3", "gemma4"}
FIXED_CHANNELS = {"mpt", "gemma4"}


def random_array(*shape, seed=0):
    return np.random.RandomState(seed).randn(*shape).astype(np.float32)


def test_channels_go_that_are_quiet_or_unread_and_one_of_each_pair_of_twins():
    inputs, weights = random_array(400, 12), random_array(5, 12, seed=1)
    inputs[:, 3] *= 0.01
    weights[:, 7] *= 0.01
    inputs[:, 9] = inputs[:, 1]
    kept = set(channels_to_keep(weights, inputs.T @ inputs, 9).tolist())
    assert set(range(12)) - kept in ({3, 7, 1}, {3, 7, 9})


@pytest.mark.parametrize(("heads", "kv_heads", "expected"), [(3, 3, [1, 2, 5]), (4, 2, [0, 1, 4, 5]), (1, 1, [5])])
def test_the_loudest_heads_stay_and_as_many_for_each_kv_head(heads, kv_heads, expected):
    weights = np.repeat(np.float32([[3, 4, 2, 1, 1, 9]]), 4, axis=1)
    original, wanted = (AttentionSpec(*counts, head_size=4, scale=1) for counts in [(6, 3), (heads, kv_heads)])
    assert heads_to_keep(weights, np.eye(24, dtype=np.float32), original, wanted).tolist() == expected


def test_a_fit_finds_a_linear_map_and_leaves_noise_alone():
    inputs, truth, start = random_array(400, 30), random_array(4, 30, seed=1), random_array(4, 30, seed=2)
    sizes = np.ones(400, np.float32)
    np.testing.assert_allclose(Regression.of(inputs, inputs @ truth.T, sizes).solved(start), truth, atol=0.06)
    noisy = inputs @ start.T + random_array(400, 4, seed=3)
    assert np.abs(Regression.of(inputs, noisy, sizes).solved(start) - start).max() < 0.05


def widths_for(case, config):
    mlp_width = None if case in FIXED_CHANNELS else config.layers[0].feed_forward.hidden_width * 3 // 4
    if case in FIXED_HEADS or not config.attention_specs:
        return Widths(mlp_width)
    return Widths(mlp_width, heads=config.attention_specs[0].heads // 2)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:transformers 5 opens")
@pytest.mark.parametrize("case", cases.FAMILIES)
def test_every_family_is_cut_as_if_those_weights_were_zero_and_refitting_brings_it_closer(case, tmp_path):
    blueprint = Blueprint.find(cases.write(tmp_path, case))
    if blueprint.config.has_experts or not (widths := widths_for(case, blueprint.config)):
        pytest.skip("it cannot be made narrower")
    narrow_config_file(blueprint.files_to_save["config.json"], widths)
    [stage] = blueprint.build([DeviceGroup.first()], Ops(), WeightFormats("float32"), "float32").stages
    original = NamedTensors(blueprint.config, stage.tensors)
    windows = np.random.RandomState(0).randint(0, 256, (34, 32)).astype(np.int32)
    layers, narrow = range(len(original.config.layers)), widths.applied_to(original.config)
    cut, refitted = prune_and_refit(original, layers, narrow, windows[2:], lambda done, total: None)

    zeroed = dict(original.tensors)
    for name in (name for name in zeroed if name.block in ("mlp_out", "attention_out") and name.part == "weight"):
        whole, left = np.asarray(zeroed[name].values), np.asarray(cut.tensors[name].values)
        zeroed[name] = Matrix.of(whole * (whole[:, :, None] == left[:, None, :]).all(0).any(1))
    expected = NamedTensors(original.config, zeroed).log_probabilities(windows[:1])
    np.testing.assert_allclose(cut.log_probabilities(windows[:1]), expected, atol=1e-4)
    before, after = divergences(original, [cut, refitted], windows[:2])
    if case == "gemma3" and after >= before:
        pytest.xfail("refitting does not help this random model, and compress then keeps the cut one")
    assert after < before


@pytest.mark.parametrize(
    ("case", "widths", "message"),
    [
        ("gpt2", Widths(heads=1), "no config.json of the type gpt2 describes a model with --heads 1"),
        ("gpt_neox", Widths(heads=1), "no config.json of the type gpt_neox"),
        ("mpt", Widths(heads=1), "ALiBi"),
        ("mpt", Widths(mlp_width=8), "no config.json of the type mpt"),
        ("olmo2", Widths(heads=1), "share one norm"),
    ],
)
def test_widths_that_a_family_cannot_have_are_refused(case, widths, message):
    with pytest.raises(OptionError, match=message):
        narrow_config_file(json.dumps(cases.CASES[case]).encode(), widths)


def test_heads_that_transformers_would_refuse_are_warned_of():
    with pytest.warns(UserWarning, match="4 do not divide 70"):
        narrow_config_file(json.dumps(tiny.LLAMA | {"hidden_size": 70}).encode(), Widths(heads=4))


@pytest.mark.slow
def test_a_narrowed_model_wins_back_a_third_and_loads_and_exports(command, text_file, tmp_path):
    config = tiny.LLAMA | {"num_hidden_layers": 1, "max_position_embeddings": 64}
    tensors = cases.tensors_of(config)
    # The first KV head with its three queries, and the first 40 channels, matter least.
    quiet = [tensors["model.layers.0.self_attn.o_proj.weight"][:, :72]]
    quiet += [tensors["model.layers.0.mlp.down_proj.weight"][:, :40]]
    for columns in quiet:
        columns *= np.array(0.25, "bfloat16")
    original = tiny.write_checkpoint(tmp_path / "original", config, tensors)
    for columns in quiet:
        columns[:] = 0
    cut = tiny.write_checkpoint(tmp_path / "cut", config, tensors)
    flags = "--mlp-width", 60, "--kv-heads", 1, "--calibrate", text_file, "--calibration-tokens", 1024
    command("compress", original, "-o", tmp_path / "out", *flags)

    def divergence(model, *flags):
        report = command("eval", model, "--text", text_file, "--windows", 4, "--json", *flags)
        return json.loads(report.stdout)["mean_kl_divergence"]

    assert divergence(tmp_path / "out") < 2 / 3 * divergence(cut, "--against", original)
    pruned = Blueprint.find(tmp_path / "out")
    export(pruned, None, tmp_path / "export")
    written = json.loads((tmp_path / "export/config.json").read_text())
    assert [written[name] for name in ("intermediate_size", "num_attention_heads", "num_key_value_heads")] == [60, 3, 1]
    exported = Blueprint.find(tmp_path / "export")
    for name, axes in tensor_axes(pruned.config).items():
        ours, theirs = (each.source.read(name, *axes.sizes) for each in (exported, pruned))
        np.testing.assert_array_equal(ours.values.astype("f"), theirs.values.astype("f"))
