"""MPT: layer norms without biases, and ALiBi in place of positions."""

from pallasite.model.config import HeadConfig, ModelConfig
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.family import Family
from pallasite.model.layers.attention import AttentionConfig
from pallasite.model.layers.layer import LayerConfig
from pallasite.model.layers.mlp import MlpConfig
from pallasite.model.layers.norms import NormConfig
from pallasite.model.ops.attention_types import AttentionSpec
from pallasite.model.ops.reference import Activation


def read_config(settings: CheckpointConfig) -> ModelConfig:
    _refuse_variants(settings)
    width = settings.size("d_model")
    attention = _read_attention(settings, width)
    mlp = MlpConfig(int(width * settings.number("expansion_ratio", 4)), Activation("gelu", gated=False))
    norm = NormConfig(settings.number("layer_norm_epsilon", settings.number("norm_eps", 1e-5)), centered=True)
    return ModelConfig(
        vocab_size=settings.size("vocab_size"),
        width=width,
        context_length=settings.size("max_seq_len", 2048),
        layers=(LayerConfig(attention, mlp, norm),) * settings.size("n_layers"),
        head=HeadConfig(norm, tied=settings.get("tie_word_embeddings", True)),
    )


def _read_attention(settings: CheckpointConfig, width: int) -> AttentionConfig:
    attention, heads = settings.section("attn_config"), settings.size("n_heads")
    if width % heads:
        settings.refuse("n_heads", f"it must divide d_model, which is {width}")
    scale = attention.number("softmax_scale", (width // heads) ** -0.5)
    slopes = alibi_slopes(heads, attention.number("alibi_bias_max", 8))
    limit = attention.number("clip_qkv") if attention.get("clip_qkv", 0.0) else None
    return AttentionConfig(AttentionSpec(heads, heads, width // heads, scale, alibi_slopes=slopes), qkv_limit=limit)


def alibi_slopes(heads: int, largest_exponent: float) -> tuple[float, ...]:
    """A geometric series for the next power of two. Fewer heads take its even terms first, then its odd ones."""
    count = 1 << (heads - 1).bit_length()
    series = [2 ** (-largest_exponent * term / count) for term in range(1, count + 1)]
    return tuple(series if count == heads else (series[1::2] + series[::2])[:heads])


def _refuse_variants(settings: CheckpointConfig) -> None:
    """MosaicML's training code can make many models that none of the published ones is."""
    attention, mlp = settings.section("attn_config"), settings.section("ffn_config")
    settings.require("no_bias", True)
    settings.require("norm_type", "low_precision_layernorm", "layernorm")
    for name in ("logit_scale", "final_logit_softcapping", "block_overrides"):
        settings.require(name)
    attention.require("attn_type", "multihead_attention")
    attention.require("alibi", True)
    attention.require("sliding_window_size", -1)
    attention.require("attn_logit_softcapping")
    for name in ("prefix_lm", "qk_ln", "qk_gn", "rope"):
        attention.require(name, False)
    mlp.require("ffn_type", "mptmlp")
    mlp.require("ffn_act_fn", {"name": "gelu", "approximate": "none"})


MPT = Family(
    read_config,
    prefixes=("transformer.", ""),
    modules={
        "embedding": ("wte",),
        "attention_norm": ("blocks.{}.norm_1",),
        "qkv": ("blocks.{}.attn.Wqkv",),
        "attention_out": ("blocks.{}.attn.out_proj",),
        "mlp_norm": ("blocks.{}.norm_2",),
        "mlp_in": ("blocks.{}.ffn.up_proj",),
        "mlp_out": ("blocks.{}.ffn.down_proj",),
        "final_norm": ("norm_f",),
        "head": ("lm_head",),
    },
)
