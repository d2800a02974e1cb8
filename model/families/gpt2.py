"""GPT-2."""

from pallasite.model.attention import AttentionSpec
from pallasite.model.config import LayerConfig, ModelConfig
from pallasite.model.families.family import Family, read_activation
from pallasite.model.settings import Settings


def read_config(settings: Settings) -> ModelConfig:
    settings.require("add_cross_attention", False)
    width, heads = settings.size("n_embd"), settings.size("n_head")
    if width % heads:
        settings.refuse("n_head", f"it must divide n_embd, which is {width}")
    scale = (width // heads) ** -0.5 if settings.get("scale_attn_weights", True) else 1.0
    by_layer = settings.get("scale_attn_by_inverse_layer_idx", False)
    return ModelConfig(
        vocab_size=settings.size("vocab_size"),
        width=width,
        mlp_width=settings.size("n_inner", 4 * width),
        context_length=settings.size("n_positions"),
        layers=tuple(
            LayerConfig(AttentionSpec(heads, heads, width // heads, scale / (index + 1 if by_layer else 1)), None)
            for index in range(settings.size("n_layer"))
        ),
        activation=read_activation(settings, "activation_function", "gelu_new", gated=False),
        norm_eps=settings.number("layer_norm_epsilon", 1e-5),
        centered_norms=True,
        learned_positions=True,
        tied_embeddings=settings.get("tie_word_embeddings", True),
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
        norm_bias=True,
    )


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
