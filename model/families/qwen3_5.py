"""Qwen3-Next and Qwen3.5: Gated DeltaNet, with gated attention in every fourth layer, and perhaps a shared expert."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pallasite.model.config import ModelConfig
from pallasite.model.families import delta_net, llama, qwen
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.edits import map_attention, with_every_layer, with_head_norms
from pallasite.model.families.family import Family, read_experts
from pallasite.model.families.stored_rows import StoredRows, taken_in_turns
from pallasite.model.layers.attention import AttentionConfig
from pallasite.model.layers.experts import ExpertsConfig
from pallasite.model.layers.layer import LayerConfig

DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25, "max_position_embeddings": 32_768}


def read_qwen3_5(settings: CheckpointConfig) -> ModelConfig:
    settings = _without_image_positions(settings.with_defaults(**DEFAULTS, num_key_value_heads=4))
    settings.require("attn_output_gate", True)
    settings.require("output_gate_type", "silu", "swish")
    config = llama.read_config(settings.with_values(layer_types=None), partial_rotary=True)
    config = with_head_norms(map_attention(config, lambda attention: replace(attention, output_gate=True)))
    return delta_net.with_delta_nets(settings, config)


def read_qwen3_5_moe(settings: CheckpointConfig) -> ModelConfig:
    settings = settings.with_defaults(num_key_value_heads=2, num_experts=256, num_experts_per_tok=8)
    experts = _read_experts(settings, renormalized=True)
    config = read_qwen3_5(settings.with_values(intermediate_size=experts.expert_width))
    return with_every_layer(config, feed_forward=experts)


def read_qwen3_next(settings: CheckpointConfig) -> ModelConfig:
    settings = settings.with_defaults(num_key_value_heads=2, num_experts=512, num_experts_per_tok=10)
    experts = _read_experts(settings, renormalized=settings.get("norm_topk_prob", True))
    return qwen.with_experts(settings, read_qwen3_5(settings.with_defaults(intermediate_size=5632)), experts)


def _read_experts(settings: CheckpointConfig, renormalized: bool) -> ExpertsConfig:
    experts = read_experts(settings, settings.size("moe_intermediate_size", 512), renormalized)
    return replace(experts, shared_width=settings.size("shared_expert_intermediate_size", 512), shared_gate=True)


def _without_image_positions(settings: CheckpointConfig) -> CheckpointConfig:
    """An image's tokens have positions on three axes. For text the three are the same, and so is any mix of them."""
    for name in ("rope_parameters", "rope_scaling"):
        rope = {key: value for key, value in settings.section(name).values.items() if not key.startswith("mrope_")}
        settings = settings.with_values(**{name: rope})
    return settings


def _gated_qkv(layer: LayerConfig) -> StoredRows:
    """Each query head is stored with its gate after it."""
    assert isinstance(layer.mixer, AttentionConfig)
    spec = layer.mixer.spec
    gated_queries, keys = 2 * spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    queries, gates = taken_in_turns(gated_queries, 2, spec.head_size)
    return StoredRows(
        (gated_queries, keys, keys), np.concatenate([queries, gated_queries + np.arange(2 * keys), gates])
    )


def _multimodal(read_text: Callable[[CheckpointConfig], ModelConfig]) -> Family:
    def read_config(settings: CheckpointConfig) -> ModelConfig:
        config = read_text(settings.section("text_config"))
        return replace(config, head=replace(config.head, tied=settings.get("tie_word_embeddings", config.head.tied)))

    prefixes = ("model.language_model.", *QWEN3_5.prefixes)  # an export has the first
    return replace(QWEN3_5, read_config=read_config, prefixes=prefixes)


SHARED = "layers.{}.mlp.shared_expert"
QWEN3_5 = replace(
    llama.LLAMA,
    read_config=read_qwen3_5,
    prefixes=("model.", "model.language_model.", "language_model.model.", "language_model.", ""),
    norm_offset=1.0,
    modules={
        **llama.LLAMA.modules,
        **delta_net.MODULES,
        "router": ("layers.{}.mlp.gate", f"{SHARED}_gate"),
        "shared_in": (f"{SHARED}.gate_proj", f"{SHARED}.up_proj"),
        "shared_out": (f"{SHARED}.down_proj",),
    },
    stored_rows={"qkv": _gated_qkv, "delta_in": delta_net.qkv_then_z},
    skipped_parts={"vision tower": ("visual.",), "multi-token head": ("mtp.",)},
)
QWEN3_5_MOE = replace(QWEN3_5, read_config=read_qwen3_5_moe)
MULTIMODAL_QWEN3_5 = _multimodal(read_qwen3_5)
MULTIMODAL_QWEN3_5_MOE = _multimodal(read_qwen3_5_moe)
QWEN3_NEXT = replace(
    QWEN3_5,
    read_config=read_qwen3_next,
    modules={**QWEN3_5.modules, **delta_net.FUSED_MODULES},
    stored_rows={"qkv": _gated_qkv, "delta_in": delta_net.qkvz_by_key_head, "delta_gates": delta_net.gates_by_key_head},
)
