"""LFM2 and LFM2-MoE: gated short convolutions, with attention in some of the layers."""

from dataclasses import replace

from pallasite.model.config import HeadConfig, ModelConfig
from pallasite.model.families import llama
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.edits import with_head_norms
from pallasite.model.families.family import Family, read_experts
from pallasite.model.families.hybrids import context_length, read_layer_kinds, read_taps
from pallasite.model.layers.layer import LayerConfig
from pallasite.model.layers.mlp import MlpConfig
from pallasite.model.layers.norms import NormConfig
from pallasite.model.layers.routing import SigmoidRouting
from pallasite.model.layers.short_convolution import ShortConvolutionConfig
from pallasite.model.ops.reference import Activation

ASSUMED = {"block_use_swiglu": True, "use_pos_enc": True, "hidden_act": "silu", "attention_bias": False}


def read_lfm2(settings: CheckpointConfig) -> ModelConfig:
    settings = settings.with_defaults(block_ffn_dim_multiplier=1.0)
    hidden = settings.size("block_ff_dim", settings.optional_size("intermediate_size"))
    if settings.get("block_auto_adjust_ff_dim", True):
        hidden = 2 * hidden // 3
        if multiplier := settings.optional_number("block_ffn_dim_multiplier"):
            hidden = int(multiplier * hidden)
            hidden += -hidden % settings.size("block_multiple_of", 256)
    return _read_dense(settings, hidden)


def read_lfm2_moe(settings: CheckpointConfig) -> ModelConfig:
    config = _read_dense(settings, settings.size("intermediate_size"))
    experts = read_experts(settings, settings.size("moe_intermediate_size"), settings.get("norm_topk_prob", True))
    scale = settings.number("routed_scaling_factor", 1.0)
    experts = replace(experts, sigmoid=SigmoidRouting(settings.get("use_expert_bias", True), scale=scale, eps=1e-6))
    dense_layers = max(settings.get("num_dense_layers", 2), 0)
    sparse = (replace(layer, feed_forward=experts) for layer in config.layers[dense_layers:])
    return replace(config, layers=(*config.layers[:dense_layers], *sparse))


def _read_dense(settings: CheckpointConfig, hidden: int) -> ModelConfig:
    settings = settings.with_defaults(rope_theta=1e6, max_position_embeddings=128_000, num_key_value_heads=8)
    for name, supported in ASSUMED.items():
        settings.require(name, supported)
    width, taps = settings.size("hidden_size"), read_taps(settings, "conv_L_cache", 3)
    attention = llama.read_attention(settings, "full_attention")
    convolution = ShortConvolutionConfig(width, taps, settings.get("conv_bias", False))
    listed = settings.get("full_attn_idxs", list(range(settings.size("num_hidden_layers"))))
    attends = read_layer_kinds(settings, "layer_types", {"conv": False, "full_attention": True}, listed.__contains__)
    mlp, norm = MlpConfig(hidden, Activation("silu", gated=True)), NormConfig(settings.number("norm_eps", 1e-5))
    config = ModelConfig(
        vocab_size=settings.size("vocab_size"),
        width=width,
        context_length=context_length(settings, attention.rotary),
        layers=tuple(LayerConfig(attention if each else convolution, mlp, norm) for each in attends),
        head=HeadConfig(norm, tied=settings.get("tie_embedding", settings.get("tie_word_embeddings", True))),
    )
    return with_head_norms(config)


LFM2 = Family(
    read_lfm2,
    prefixes=("model.", ""),
    modules={
        **llama.LLAMA.modules,
        "attention_norm": ("layers.{}.operator_norm",),
        "query_norm": ("layers.{}.self_attn.q_layernorm",),
        "key_norm": ("layers.{}.self_attn.k_layernorm",),
        "attention_out": ("layers.{}.self_attn.out_proj",),
        "convolution_in": ("layers.{}.conv.in_proj",),
        "convolution": ("layers.{}.conv.conv",),
        "convolution_out": ("layers.{}.conv.out_proj",),
        "mlp_norm": ("layers.{}.ffn_norm",),
        "mlp_in": ("layers.{}.feed_forward.w1", "layers.{}.feed_forward.w3"),
        "mlp_out": ("layers.{}.feed_forward.w2",),
        "router": ("layers.{}.feed_forward.gate",),
        "choice_bias": ("layers.{}.feed_forward",),
        "experts_in": ("layers.{}.feed_forward.experts.{expert}.w1", "layers.{}.feed_forward.experts.{expert}.w3"),
        "experts_out": ("layers.{}.feed_forward.experts.{expert}.w2",),
        "final_norm": ("embedding_norm",),
    },
    stacked_experts={
        "experts_in": "layers.{}.feed_forward.experts.gate_up_proj",
        "experts_out": "layers.{}.feed_forward.experts.down_proj",
    },
    synonyms={"feed_forward.expert_bias": "feed_forward.bias"},
    unused_settings=("block_norm_eps", "block_ffn_dim_multiplier"),
)
LFM2_MOE = replace(LFM2, read_config=read_lfm2_moe)
