"""Llama, and the many models that share its architecture, such as SmolLM2. Most other families build on it."""

from collections.abc import Callable

from pallasite.model.config import HeadConfig, ModelConfig
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.family import Family, read_activation
from pallasite.model.families.rope import LAYER_TYPES, read_rotary
from pallasite.model.layers.attention import AttentionConfig
from pallasite.model.layers.layer import LayerConfig
from pallasite.model.layers.mlp import MlpConfig
from pallasite.model.layers.norms import NormConfig
from pallasite.model.ops.attention_types import AttentionSpec


def read_config(
    settings: CheckpointConfig, is_windowed: Callable[[int], bool] = lambda index: False, partial_rotary: bool = False
) -> ModelConfig:
    """`is_windowed` says which layers have the sliding window, where config.json does not list their types."""
    settings = settings.with_defaults(max_position_embeddings=2048)
    layer_types = read_layer_types(settings, is_windowed)
    attention = {each: read_attention(settings, each, partial_rotary) for each in dict.fromkeys(layer_types)}
    scaled_context = min(each.rotary.scaled_context for each in attention.values() if each.rotary)
    activation = read_activation(settings, "hidden_act", "silu", gated=True)
    mlp = MlpConfig(settings.size("intermediate_size"), activation, bias=settings.get("mlp_bias", False))
    norm = NormConfig(settings.number("rms_norm_eps", 1e-6))
    return ModelConfig(
        vocab_size=settings.size("vocab_size"),
        width=settings.size("hidden_size"),
        context_length=max(settings.size("max_position_embeddings"), scaled_context),
        layers=tuple(LayerConfig(attention[each], mlp, norm) for each in layer_types),
        head=HeadConfig(norm, tied=settings.get("tie_word_embeddings", False)),
    )


def read_layer_types(settings: CheckpointConfig, is_windowed: Callable[[int], bool]) -> list[str]:
    count = settings.size("num_hidden_layers")
    layer_types = settings.get("layer_types", [LAYER_TYPES[is_windowed(index)] for index in range(count)])
    if len(layer_types) != count or any(each not in LAYER_TYPES for each in layer_types):
        settings.refuse("layer_types", f"each of the {count} layers must be {' or '.join(LAYER_TYPES)}")
    return list(layer_types)


def read_attention(settings: CheckpointConfig, layer_type: str, partial_rotary: bool = False) -> AttentionConfig:
    heads = settings.size("num_attention_heads")
    kv_heads = settings.size("num_key_value_heads", heads)
    head_size = settings.size("head_dim", settings.size("hidden_size") // heads)
    if heads % kv_heads:
        settings.refuse("num_key_value_heads", f"it must divide the {heads} heads")
    if head_size % 2:
        settings.refuse("head_dim", f"rotary positions need heads of an even size, not {head_size}")
    has_window = settings.has("sliding_window") and layer_type == "sliding_attention"
    window = settings.size("sliding_window") if has_window else None
    spec = AttentionSpec(heads, kv_heads, head_size, head_size**-0.5, window)
    bias = settings.get("attention_bias", False)
    return AttentionConfig(
        spec, read_rotary(settings, head_size, layer_type, partial_rotary), qkv_bias=bias, out_bias=bias
    )


LLAMA = Family(
    read_config,
    prefixes=("model.", ""),
    modules={
        "embedding": ("embed_tokens",),
        "attention_norm": ("layers.{}.input_layernorm",),
        "qkv": ("layers.{}.self_attn.q_proj", "layers.{}.self_attn.k_proj", "layers.{}.self_attn.v_proj"),
        "query_norm": ("layers.{}.self_attn.q_norm",),
        "key_norm": ("layers.{}.self_attn.k_norm",),
        "attention_out": ("layers.{}.self_attn.o_proj",),
        "mlp_norm": ("layers.{}.post_attention_layernorm",),
        "mlp_in": ("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
        "mlp_out": ("layers.{}.mlp.down_proj",),
        "router": ("layers.{}.mlp.gate",),
        "experts_in": ("layers.{}.mlp.experts.{expert}.gate_proj", "layers.{}.mlp.experts.{expert}.up_proj"),
        "experts_out": ("layers.{}.mlp.experts.{expert}.down_proj",),
        "final_norm": ("norm",),
        "head": ("lm_head",),
    },
    stacked_experts={
        "experts_in": "layers.{}.mlp.experts.gate_up_proj",
        "experts_out": "layers.{}.mlp.experts.down_proj",
    },
)
