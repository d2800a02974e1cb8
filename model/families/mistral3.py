"""Ministral 3, whose queries grow with their position, and the text of Mistral's multimodal checkpoints."""

from dataclasses import replace

from pallasite.model.config import ModelConfig
from pallasite.model.families import llama, mistral
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.edits import map_attention
from pallasite.model.families.rope import ORIGINAL_CONTEXT
from pallasite.model.layers.rotary import QueryGrowth

GROWTH = "llama_4_scaling_beta"
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, ORIGINAL_CONTEXT: 16_384}
USUAL_ROPE = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, GROWTH: 0.1}


def read_ministral3(settings: CheckpointConfig) -> ModelConfig:
    settings = settings.with_defaults(
        num_key_value_heads=8, head_dim=128, max_position_embeddings=262_144, rms_norm_eps=1e-5
    )
    name = "rope_scaling" if settings.has("rope_scaling") else "rope_parameters"
    rope = (settings if settings.has(name) else settings.with_values(**{name: USUAL_ROPE})).section(name)
    plain_rope = rope.values | {GROWTH: None, "max_position_embeddings": None}
    config = llama.read_config(settings.with_values(**{name: plain_rope}), is_windowed=lambda index: True)
    if not rope.get(GROWTH, 0.0):
        return config
    growth = QueryGrowth.of(rope.number(GROWTH), rope.size(ORIGINAL_CONTEXT), config.context_length)
    return map_attention(config, lambda attention: replace(attention, query_growth=growth))


def read_multimodal(settings: CheckpointConfig) -> ModelConfig:
    text = settings.section("text_config")
    text.require("model_type", "mistral", "ministral3")
    config = read_ministral3(text) if text.get("model_type", "") == "ministral3" else mistral.read_mistral(text)
    return replace(config, head=replace(config.head, tied=settings.get("tie_word_embeddings", True)))


MINISTRAL3 = replace(llama.LLAMA, read_config=read_ministral3)
MULTIMODAL_MISTRAL3 = replace(
    llama.LLAMA,
    read_config=read_multimodal,
    prefixes=("language_model.model.", "model.language_model.", "language_model.", ""),
    skipped_parts={"vision tower": ("vision_tower.", "multi_modal_projector.")},
)
