"""Granite: Llama with multipliers on the embeddings, the scores, each block's update and the logits."""

from dataclasses import replace

from pallasite.model.config import EmbeddingConfig, ModelConfig
from pallasite.model.families import llama
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.edits import map_attention, with_every_layer


def read_config(settings: CheckpointConfig) -> ModelConfig:
    return with_multipliers(llama.read_config(settings), settings)


def with_multipliers(config: ModelConfig, settings: CheckpointConfig) -> ModelConfig:
    scale = settings.number("attention_multiplier", 1)
    config = map_attention(config, lambda each: replace(each, spec=replace(each.spec, scale=scale)))
    return replace(
        with_every_layer(config, update_scale=settings.number("residual_multiplier", 1)),
        embedding=EmbeddingConfig(scale=settings.number("embedding_multiplier", 1)),
        head=replace(config.head, scale=1 / settings.number("logits_scaling", 1)),
    )


GRANITE = replace(llama.LLAMA, read_config=read_config)
