"""gpt-oss: windowed and full layers in turn, attention sinks, and clamped experts with biases."""

from dataclasses import replace

from pallasite.model.config import ModelConfig
from pallasite.model.families import llama
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.edits import map_attention, with_every_layer
from pallasite.model.families.family import read_experts
from pallasite.model.families.rope import ORIGINAL_CONTEXT
from pallasite.model.families.stored_rows import StoredRows, taken_in_turns
from pallasite.model.layers.experts import ClampedGate, ExpertsConfig
from pallasite.model.layers.layer import LayerConfig

ATTENTION = {"num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128, "attention_bias": True}
USUAL_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL_CONTEXT: 4096}


def read_config(settings: CheckpointConfig) -> ModelConfig:
    settings.require("hidden_act", "silu")
    settings = settings.with_defaults(**ATTENTION, max_position_embeddings=131_072, rope_theta=1.5e5, rms_norm_eps=1e-5)
    settings = settings.with_defaults(num_experts=128, num_experts_per_tok=4)
    if not settings.has("rope_parameters") and not settings.has("rope_scaling"):
        settings = settings.with_values(rope_parameters=USUAL_ROPE)
    config = llama.read_config(settings, is_windowed=lambda index: index % 2 == 0)
    config = map_attention(config, lambda attention: replace(attention, sinks=True))
    clamp = ClampedGate(settings.number("swiglu_limit", 7), settings.number("swiglu_alpha", 1.702))
    experts = replace(read_experts(settings, settings.size("intermediate_size"), True), bias=True, clamp=clamp)
    return replace(with_every_layer(config, feed_forward=experts), overflows_float16=True)


def _gate_and_up_rows(layer: LayerConfig) -> StoredRows:
    assert isinstance(layer.feed_forward, ExpertsConfig)
    size = 2 * layer.feed_forward.expert_width
    return StoredRows((size,), taken_in_turns(size, parts=2, run=1).ravel())


GPT_OSS = replace(
    llama.LLAMA,
    read_config=read_config,
    modules={**llama.LLAMA.modules, "sinks": ("layers.{}.self_attn.sinks",), "router": ("layers.{}.mlp.router",)},
    synonyms={".sinks": ".sinks.weight"},
    publishes_stacks=True,
    transposed_experts=True,
    stored_rows={"experts_in": _gate_and_up_rows},
    unused_settings=("experts_per_token",),  # OpenAI's own name for num_experts_per_tok
)
