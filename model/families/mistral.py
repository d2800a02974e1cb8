"""Mistral, which is Llama with a sliding window, and Mixtral, which adds experts."""

from dataclasses import replace

from pallasite.model.config import ModelConfig
from pallasite.model.families import llama
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.edits import with_every_layer
from pallasite.model.families.family import read_experts


def read_mistral(settings: CheckpointConfig) -> ModelConfig:
    settings = settings.with_defaults(num_key_value_heads=8, max_position_embeddings=131_072, sliding_window=4096)
    return llama.read_config(settings, is_windowed=lambda index: True)


def read_mixtral(settings: CheckpointConfig) -> ModelConfig:
    settings = settings.with_defaults(
        sliding_window=None, rope_theta=1e6, rms_norm_eps=1e-5, num_experts=8, num_experts_per_tok=2
    )
    config = read_mistral(settings)
    experts = read_experts(settings, settings.size("intermediate_size"), renormalized=True)
    return with_every_layer(config, feed_forward=experts)


MISTRAL = replace(llama.LLAMA, read_config=read_mistral)
MIXTRAL = replace(
    llama.LLAMA,
    read_config=read_mixtral,
    synonyms={".block_sparse_moe.": ".mlp.", ".w1.": ".gate_proj.", ".w3.": ".up_proj.", ".w2.": ".down_proj."},
)
