"""Changing every layer of a config at once, for families that differ a little from another."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pallasite.model.config import ModelConfig
from pallasite.model.layers.attention import AttentionConfig


def with_every_layer(config: ModelConfig, **changes: Any) -> ModelConfig:
    """`changes` are fields of `LayerConfig`."""
    return replace(config, layers=tuple(replace(layer, **changes) for layer in config.layers))


def map_attention(config: ModelConfig, change: Callable[[AttentionConfig], AttentionConfig]) -> ModelConfig:
    layers = (
        replace(layer, mixer=change(layer.mixer)) if isinstance(layer.mixer, AttentionConfig) else layer
        for layer in config.layers
    )
    return replace(config, layers=tuple(layers))


def with_head_norms(config: ModelConfig) -> ModelConfig:
    """Queries and keys get RMS norms, with the same epsilon as the model's others."""
    return map_attention(config, lambda attention: replace(attention, head_norm_eps=config.head.norm.eps))
