"""GPT-2."""

from pallasite.model.config import EmbeddingConfig, HeadConfig, ModelConfig
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.family import Family, read_activation
from pallasite.model.layers.attention import AttentionConfig
from pallasite.model.layers.layer import LayerConfig
from pallasite.model.layers.mlp import MlpConfig
from pallasite.model.layers.norms import NormConfig
from pallasite.model.ops.attention_types import AttentionSpec


def read_config(settings: CheckpointConfig) -> ModelConfig:
    settings.require("add_cross_attention", False)
    width = settings.size("n_embd")
    attention = [_read_attention(settings, width, index) for index in range(settings.size("n_layer"))]
    activation = read_activation(settings, "activation_function", "gelu_new", gated=False)
    mlp = MlpConfig(settings.size("n_inner", 4 * width), activation, bias=True)
    norm = NormConfig(settings.number("layer_norm_epsilon", 1e-5), centered=True, bias=True)
    return ModelConfig(
        vocab_size=settings.size("vocab_size"),
        width=width,
        context_length=settings.size("n_positions"),
        embedding=EmbeddingConfig(learned_positions=True),
        layers=tuple(LayerConfig(each, mlp, norm) for each in attention),
        head=HeadConfig(norm, tied=settings.get("tie_word_embeddings", True)),
    )


def _read_attention(settings: CheckpointConfig, width: int, layer: int) -> AttentionConfig:
    heads = settings.size("n_head")
    if width % heads:
        settings.refuse("n_head", f"it must divide n_embd, which is {width}")
    scale = (width // heads) ** -0.5 if settings.get("scale_attn_weights", True) else 1.0
    if settings.get("scale_attn_by_inverse_layer_idx", False):
        scale /= layer + 1
    return AttentionConfig(AttentionSpec(heads, heads, width // heads, scale), qkv_bias=True, out_bias=True)


GPT2 = Family(
    read_config,
    prefixes=("transformer.", ""),
    transposed_layers=True,
    buffers=(".attn.bias", ".attn.masked_bias"),
    modules={
        "embedding": ("wte",),
        "positions": ("wpe",),
        "attention_norm": ("h.{}.ln_1",),
        "qkv": ("h.{}.attn.c_attn",),
        "attention_out": ("h.{}.attn.c_proj",),
        "mlp_norm": ("h.{}.ln_2",),
        "mlp_in": ("h.{}.mlp.c_fc",),
        "mlp_out": ("h.{}.mlp.c_proj",),
        "final_norm": ("ln_f",),
        "head": ("lm_head",),
    },
)
