"""Gemma 2 and the text of Gemma 3: windowed and full layers in turn, and a norm on both sides of each block."""

from dataclasses import replace

from pallasite.model.config import EmbeddingConfig, ModelConfig
from pallasite.model.families import llama
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.edits import map_attention, with_every_layer, with_head_norms
from pallasite.model.families.family import read_activation
from pallasite.model.families.rope import read_rotary
from pallasite.model.layers.mlp import MlpConfig

# The multimodal checkpoints state only what differs from these.
SIZES = {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "sliding_window": 4096}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}


def read_gemma2(settings: CheckpointConfig) -> ModelConfig:
    settings = settings.with_defaults(
        vocab_size=256_000, max_position_embeddings=8192, attn_logit_softcapping=50, final_logit_softcapping=30
    )
    return _read_shared(settings, period=2)


def read_gemma3(settings: CheckpointConfig) -> ModelConfig:
    settings = settings.with_defaults(vocab_size=262_208, max_position_embeddings=131_072, rope_theta=1e6)
    settings.require("attn_logit_softcapping")  # no Gemma 3 has one, and transformers would not apply it
    config = _read_shared(settings, period=settings.size("sliding_window_pattern", 6))
    # Windowed layers have a base of their own, and `rope_scaling` is not for them.
    local = {"rope_theta": settings.number("rope_local_base_freq", 10_000), "rope_scaling": None}
    head_size = config.attention_specs[0].head_size  # every layer has the same
    rotary = read_rotary(settings.with_values(**local), head_size, "sliding_attention")
    if "sliding_window" in settings.values:
        settings.size("sliding_window")  # with a null, the layers below could not be told apart
    config = map_attention(config, lambda each: replace(each, rotary=rotary) if each.spec.window else each)
    return with_head_norms(config)


def read_multimodal_gemma3(settings: CheckpointConfig) -> ModelConfig:
    config = read_gemma3(settings.section("text_config"))
    tied = settings.get("tie_word_embeddings", config.head.tied)
    return replace(config, head=replace(config.head, tied=tied))


def _read_shared(settings: CheckpointConfig, period: int) -> ModelConfig:
    settings.require("use_bidirectional_attention", False)
    settings = settings.with_defaults(**SIZES, **HEADS, tie_word_embeddings=True)
    config = llama.read_config(settings, is_windowed=lambda index: (index + 1) % period > 0)
    scale = settings.number("query_pre_attn_scalar", 256) ** -0.5
    cap = settings.optional_number("attn_logit_softcapping")
    config = map_attention(config, lambda each: replace(each, spec=replace(each.spec, scale=scale, soft_cap=cap)))
    activation = read_activation(settings, "hidden_activation", "gelu_pytorch_tanh", gated=True)
    mlp = MlpConfig(config.mlp_width, activation, bias=settings.get("mlp_bias", False))
    return replace(
        with_every_layer(config, feed_forward=mlp, output_norm=config.head.norm),
        embedding=EmbeddingConfig(scale=config.width**0.5),
        head=replace(config.head, soft_cap=settings.optional_number("final_logit_softcapping")),
        overflows_float16=True,
    )


GEMMA2 = replace(
    llama.LLAMA,
    read_config=read_gemma2,
    norm_offset=1.0,
    unused_settings=("sliding_window_size",),
    modules={
        **llama.LLAMA.modules,
        "attention_out_norm": ("layers.{}.post_attention_layernorm",),
        "mlp_norm": ("layers.{}.pre_feedforward_layernorm",),
        "mlp_out_norm": ("layers.{}.post_feedforward_layernorm",),
    },
)
GEMMA3 = replace(GEMMA2, read_config=read_gemma3)
MULTIMODAL_GEMMA3 = replace(
    GEMMA2,
    read_config=read_multimodal_gemma3,
    prefixes=("language_model.model.", "model.language_model.", "language_model.", ""),
    skipped_parts={"vision tower": ("vision_tower.", "multi_modal_projector.")},
)
