"""Qwen2 and 2.5, with biased queries, keys and values; Qwen3, with normed heads instead; and Qwen3-MoE."""

from dataclasses import replace

from pallasite.model.config import ModelConfig
from pallasite.model.families import llama
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.edits import map_attention, with_head_norms
from pallasite.model.families.family import read_experts
from pallasite.model.layers.experts import ExpertsConfig


def read_qwen2(settings: CheckpointConfig) -> ModelConfig:
    config = _read_shared(settings, first_windowed=settings.get("max_window_layers", 28))
    return map_attention(config, lambda attention: replace(attention, qkv_bias=True, out_bias=False))


def read_qwen3(settings: CheckpointConfig) -> ModelConfig:
    config = _read_shared(settings.with_defaults(head_dim=128), first_windowed=settings.get("max_window_layers", 28))
    return with_head_norms(config)


def read_qwen3_moe(settings: CheckpointConfig) -> ModelConfig:
    settings = settings.with_defaults(num_key_value_heads=4, num_experts=128, num_experts_per_tok=8)
    config = _read_shared(settings, first_windowed=0)
    expert_width = settings.size("moe_intermediate_size", 768)
    experts = read_experts(settings, expert_width, renormalized=settings.get("norm_topk_prob", False))
    return with_head_norms(with_experts(settings, config, experts))


def with_experts(settings: CheckpointConfig, config: ModelConfig, experts: ExpertsConfig) -> ModelConfig:
    """In every layer that config.json does not keep dense."""
    step = settings.size("decoder_sparse_step", 1)
    dense: list[int] = settings.get("mlp_only_layers", [])
    layers = tuple(
        layer if index in dense or (index + 1) % step else replace(layer, feed_forward=experts)
        for index, layer in enumerate(config.layers)
    )
    return replace(config, layers=layers)


def _read_shared(settings: CheckpointConfig, first_windowed: int) -> ModelConfig:
    settings.require("dual_chunk_attention_config")  # the models with a context of a million tokens
    settings = settings.with_defaults(num_key_value_heads=32, max_position_embeddings=32_768, sliding_window=4096)
    if not settings.get("use_sliding_window", False):  # published configs state a window that they do not use
        settings = settings.with_values(sliding_window=None)
    return llama.read_config(settings, is_windowed=lambda index: index >= first_windowed)


QWEN2 = replace(llama.LLAMA, read_config=read_qwen2)
QWEN3 = replace(llama.LLAMA, read_config=read_qwen3, unused_settings=("use_qk_norm",))
QWEN3_MOE = replace(QWEN3, read_config=read_qwen3_moe)
