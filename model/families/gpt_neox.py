"""GPT-NeoX and Pythia: attention and the feed-forward side by side, partial rotary, and q, k and v head by head."""

from pallasite.model.config import HeadConfig, ModelConfig
from pallasite.model.families import llama
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.family import Family, read_activation
from pallasite.model.families.stored_rows import StoredRows, taken_in_turns
from pallasite.model.layers.attention import AttentionConfig
from pallasite.model.layers.layer import LayerConfig
from pallasite.model.layers.mlp import MlpConfig
from pallasite.model.layers.norms import NormConfig


def read_config(settings: CheckpointConfig) -> ModelConfig:
    settings = settings.with_defaults(max_position_embeddings=2048, attention_bias=True)
    settings = settings.with_values(
        rope_theta=settings.number("rotary_emb_base", settings.number("rope_theta", 10_000)),
        partial_rotary_factor=settings.number("rotary_pct", settings.number("partial_rotary_factor", 0.25)),
    )
    attention = llama.read_attention(settings, "full_attention", partial_rotary=True)
    mlp = MlpConfig(
        settings.size("intermediate_size"), read_activation(settings, "hidden_act", "gelu", False), bias=True
    )
    norm = NormConfig(settings.number("layer_norm_eps", 1e-5), centered=True, bias=True)
    layer = LayerConfig(attention, mlp, norm, parallel=settings.get("use_parallel_residual", True))
    return ModelConfig(
        vocab_size=settings.size("vocab_size"),
        width=settings.size("hidden_size"),
        context_length=settings.size("max_position_embeddings"),
        layers=(layer,) * settings.size("num_hidden_layers"),
        head=HeadConfig(norm, tied=settings.get("tie_word_embeddings", False)),
        has_large_keys=True,
    )


def _qkv_rows(layer: LayerConfig) -> StoredRows:
    assert isinstance(layer.mixer, AttentionConfig)
    spec = layer.mixer.spec
    size = spec.fused_heads * spec.head_size
    return StoredRows((size,), taken_in_turns(size, parts=3, run=spec.head_size).ravel())


GPT_NEOX = Family(
    read_config,
    prefixes=("gpt_neox.", ""),
    buffers=(".attention.bias", ".attention.masked_bias"),
    synonyms={"lm_head.": "embed_out."},
    synonyms_are_new=True,
    stored_rows={"qkv": _qkv_rows},
    modules={
        "embedding": ("embed_in",),
        "attention_norm": ("layers.{}.input_layernorm",),
        "qkv": ("layers.{}.attention.query_key_value",),
        "attention_out": ("layers.{}.attention.dense",),
        "mlp_norm": ("layers.{}.post_attention_layernorm",),
        "mlp_in": ("layers.{}.mlp.dense_h_to_4h",),
        "mlp_out": ("layers.{}.mlp.dense_4h_to_h",),
        "final_norm": ("final_layer_norm",),
        "head": ("embed_out",),
    },
)
