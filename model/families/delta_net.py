"""Reading Gated DeltaNet layers from config.json, and the two ways in which checkpoints store their projections."""

from dataclasses import replace

import numpy as np

from pallasite.model.config import ModelConfig
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.stored_rows import StoredRows
from pallasite.model.layers.delta_net import DeltaNetConfig
from pallasite.model.layers.layer import LayerConfig
from pallasite.model.ops.state_types import DeltaRuleSpec

LINEAR, FULL = "linear_attention", "full_attention"
MIXER = "layers.{}.linear_attn"
MODULES = {
    "delta_in": (f"{MIXER}.in_proj_qkv", f"{MIXER}.in_proj_z"),
    "delta_gates": (f"{MIXER}.in_proj_b", f"{MIXER}.in_proj_a"),
    "delta_convolution": (f"{MIXER}.conv1d",),
    "delta_decay": (MIXER,),
    "delta_scale": (f"{MIXER}.norm",),
    "delta_out": (f"{MIXER}.out_proj",),
}
FUSED_MODULES = {"delta_in": (f"{MIXER}.in_proj_qkvz",), "delta_gates": (f"{MIXER}.in_proj_ba",)}


def with_delta_nets(settings: CheckpointConfig, config: ModelConfig) -> ModelConfig:
    """In place of the attention of every layer that config.json calls linear."""
    count, interval = len(config.layers), settings.size("full_attention_interval", 4)
    layer_types = settings.get("layer_types", [LINEAR if (index + 1) % interval else FULL for index in range(count)])
    if len(layer_types) != count or any(each not in (LINEAR, FULL) for each in layer_types):
        settings.refuse("layer_types", f"each of the {count} layers must be {LINEAR} or {FULL}")
    mixer = _read_mixer(settings, config.head.norm.eps)
    pairs = zip(config.layers, layer_types, strict=True)
    return replace(config, layers=tuple(replace(each, mixer=mixer) if kind == LINEAR else each for each, kind in pairs))


def qkv_then_z(layer: LayerConfig) -> StoredRows:
    spec = _spec_of(layer)
    return StoredRows((spec.channels, spec.value_width), np.arange(spec.channels + spec.value_width))


def qkvz_by_key_head(layer: LayerConfig) -> StoredRows:
    spec = _spec_of(layer)
    return _by_key_head(spec, spec.key_width, spec.key_width, spec.value_width, spec.value_width)


def gates_by_key_head(layer: LayerConfig) -> StoredRows:
    spec = _spec_of(layer)
    return _by_key_head(spec, spec.value_heads, spec.value_heads)


def _by_key_head(spec: DeltaRuleSpec, *sizes: int) -> StoredRows:
    """One matrix holds the first key head's share of each part, then the second's, and so on."""
    rows = np.arange(sum(sizes)).reshape(spec.key_heads, -1)
    parts = np.split(rows, np.cumsum(sizes[:-1]) // spec.key_heads, axis=1)
    return StoredRows((sum(sizes),), np.concatenate([part.ravel() for part in parts]))


def _read_mixer(settings: CheckpointConfig, eps: float) -> DeltaNetConfig:
    settings.require("hidden_act", "silu", "swish")  # which the convolution shares with the feed-forward
    spec = DeltaRuleSpec(
        key_heads=settings.size("linear_num_key_heads", 16),
        value_heads=settings.size("linear_num_value_heads", 32),
        key_size=settings.size("linear_key_head_dim", 128),
        value_size=settings.size("linear_value_head_dim", 128),
        eps=eps,
    )
    if spec.value_heads % spec.key_heads:
        settings.refuse("linear_num_key_heads", f"it must divide the {spec.value_heads} value heads")
    taps = settings.size("linear_conv_kernel_dim", 4)
    if taps < 2:
        settings.refuse("linear_conv_kernel_dim", "it must be at least 2")
    return DeltaNetConfig(spec, taps)


def _spec_of(layer: LayerConfig) -> DeltaRuleSpec:
    assert isinstance(layer.mixer, DeltaNetConfig)
    return layer.mixer.spec
