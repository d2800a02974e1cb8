"""What the families with latent attention, short convolutions and Mamba-2 cache, skip and refuse."""

import jax
import numpy as np
import pytest
import tiny
from fixtures import cases

from pallasite import PallasiteError
from pallasite.model.checkpoints.loading import Blueprint
from pallasite.model.families import family_of
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.formats.matrix import Matrix
from pallasite.model.known_sizes import CONFIGS
from pallasite.model.ops import gpu
from pallasite.model.ops.choice import Types, choose_ops
from pallasite.model.training.calibration import round_calibrated
from pallasite.model.training.named_tensors import NamedTensors, divergence
from pallasite.model.training.pruning import keep_layers
from pallasite.model.weights import Name, WeightFormats
from pallasite.sharding.mesh import DeviceGroup


def read(config):
    settings = CheckpointConfig(config)
    return family_of(settings).read_config(settings)


def bytes_a_token(name, ops, cache_dtype):
    layers = read(CONFIGS[name]).layers
    caches = [layer.mixer.cache for layer in layers if layer.mixer.flops_per_cached_token]
    pages = jax.eval_shape(lambda: [cache.new_pages(ops, 1, cache_dtype) for cache in caches])
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(pages)) / ops.page_size


@pytest.mark.parametrize("kernels", ["auto", "xla", "gpu"])
def test_deepseek_v3_caches_one_latent_and_one_rotary_key_a_token(kernels):
    if kernels == "gpu":
        ops = gpu.for_capability((9, 0), "bfloat16")
    else:
        ops, _ = choose_ops(jax.devices("cpu")[0], kernels, Types("bfloat16", "float32", "float16"), (), ())
    # The expanded heads would take 61 * 128 * (192 + 128) * 2 bytes, which is 71 times as much.
    assert bytes_a_token("deepseek-v3", ops, "float16") == 61 * (512 + 64) * 2 == 70_272
    assert bytes_a_token("deepseek-v3", ops, "int8") == 61 * (512 + 64 + 2 * 4)  # each of the two has a scale
    assert bytes_a_token("lfm2-1.2b", ops, "float16") == 6 * 2 * 8 * 64 * 2  # six of its 16 layers attend


def test_multi_token_head_is_skipped_and_said_so(tmp_path):
    head = {"model.layers.2.eh_proj.weight": tiny.random_tensor("eh_proj", (72, 144))}
    blueprint = Blueprint.find(cases.write(tmp_path, "deepseek_v3", rename=lambda tensors: tensors | head))
    with pytest.warns(UserWarning, match="multi-token prediction head"):
        blueprint.load([DeviceGroup.first()])


@pytest.mark.slow
def test_each_heads_weights_stay_exact_beside_quantized_ones(tmp_path):
    model = Blueprint.find(cases.write(tmp_path, "glm4_moe_lite")).load([DeviceGroup.first()], quantization="int8")
    stored = cases.tensors("glm4_moe_lite")["model.layers.0.self_attn.kv_b_proj.weight"]
    np.testing.assert_array_equal(model.plain(Name("latent_up", 0)).values, stored)
    assert model.plain(Name("query_up", 0)).format.name == "int8"


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["deepseek_v3", "lfm2", "granitemoehybrid_dense"])
def test_calibration_rounds_the_matrices_of_each_mixer(name, tmp_path):
    model = Blueprint.find(cases.write(tmp_path, name)).load([DeviceGroup.first()])
    tensors = jax.device_put({tensor: model.plain(tensor) for tensor in model.names})
    original = keep_layers(NamedTensors(model.config, tensors), [0])  # which has no experts
    windows = np.random.default_rng(0).integers(0, 256, (8, 40))
    rounded = round_calibrated(original, WeightFormats("bfloat16", "int8"), windows, lambda done, total: None)
    matrices = {tensor.block: each for tensor, each in rounded.tensors.items() if isinstance(each, Matrix)}
    assert {block for block, matrix in matrices.items() if not matrix.format.is_quantized} <= {"latent_up"}
    assert 0 < divergence(original.log_probabilities(windows), rounded.log_probabilities(windows)) < 0.01


def test_lfm2_sizes_its_feed_forward_as_published():
    assert read(CONFIGS["lfm2-1.2b"]).mlp_width == 8192


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "topk_method", "greedy"),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("deepseek_v3", "index_topk", 2048),
        ("deepseek_v3", "n_group", 5),
        ("deepseek_v3", "topk_group", 5),
        ("deepseek_v3", "qk_rope_head_dim", 9),
        ("deepseek_v3", "num_key_value_heads", 2),
        ("glm4_moe_lite", "first_k_dense_replace", 2),
        ("glm4_moe_lite", "mlp_layer_types", ["dense"]),
        ("lfm2", "conv_L_cache", 1),
        ("lfm2", "block_use_swiglu", False),
        ("lfm2_moe", "layer_types", ["conv", "sliding_attention", "conv"]),
        ("granitemoehybrid", "position_embedding_type", "alibi"),
        ("granitemoehybrid", "mamba_d_head", 12),
        ("granitemoehybrid", "mamba_n_heads", 7),
        ("granitemoehybrid", "time_step_limit", [2, 1]),
        ("granitemoehybrid", "hidden_act", "gelu"),
    ],
)
def test_setting_that_cannot_be_honoured_is_refused_by_name(name, setting, value):
    with pytest.raises(PallasiteError, match=f"has {setting}="):
        read(cases.CASES[name] | {setting: value})
