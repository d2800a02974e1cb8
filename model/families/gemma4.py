"""The text of Gemma 4: two sizes of head, borrowed caches, per-layer embeddings, and experts beside the dense MLP."""

from dataclasses import replace

from pallasite.model.config import EmbeddingConfig, HeadConfig, ModelConfig
from pallasite.model.families import gemma, gemma4_names
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.family import Family, read_activation
from pallasite.model.families.gemma4_attention import read_attention_of_layers
from pallasite.model.layers.attention import AttentionConfig
from pallasite.model.layers.dense_and_experts import DenseAndExpertsConfig
from pallasite.model.layers.experts import ExpertsConfig
from pallasite.model.layers.layer import LayerConfig
from pallasite.model.layers.mlp import MlpConfig
from pallasite.model.layers.norms import NormConfig
from pallasite.model.layers.per_layer_inputs import PerLayerEmbeddingConfig, PerLayerInputConfig

SIZES = gemma.SIZES | gemma.HEADS | {"num_hidden_layers": 30, "sliding_window": 512, "vocab_size": 262_144}
EXPERT_SIZES = ("num_experts", "top_k_experts", "moe_intermediate_size", "expert_intermediate_size")


def read_config(settings: CheckpointConfig) -> ModelConfig:
    settings = settings.with_defaults(**SIZES, max_position_embeddings=131_072, hidden_size_per_layer_input=256)
    width, norm = settings.size("hidden_size"), NormConfig(settings.number("rms_norm_eps", 1e-6))
    attention = read_attention_of_layers(settings, norm.eps)
    per_layer = None
    if size := settings.get("hidden_size_per_layer_input", 0):
        vocab_size = settings.size("vocab_size_per_layer_input", 262_144)
        if vocab_size < settings.size("vocab_size"):
            settings.refuse("vocab_size_per_layer_input", "it must cover vocab_size")
        per_layer = PerLayerEmbeddingConfig(vocab_size, len(attention), size, norm.eps)
    cap = settings.optional_number("final_logit_softcapping")
    return ModelConfig(
        vocab_size=settings.size("vocab_size"),
        width=width,
        context_length=settings.size("max_position_embeddings"),
        embedding=EmbeddingConfig(scale=width**0.5, per_layer=per_layer),
        layers=tuple(_read_layer(settings, index, each, norm) for index, each in enumerate(attention)),
        head=HeadConfig(norm, tied=settings.get("tie_word_embeddings", True), soft_cap=cap),
        overflows_float16=True,
    )


def read_multimodal(settings: CheckpointConfig) -> ModelConfig:
    config = read_config(settings.section("text_config"))
    return replace(config, head=replace(config.head, tied=settings.get("tie_word_embeddings", True)))


def _read_layer(settings: CheckpointConfig, index: int, attention: AttentionConfig, norm: NormConfig) -> LayerConfig:
    activation = read_activation(settings, "hidden_activation", "gelu_pytorch_tanh", gated=True)
    is_wide = settings.get("use_double_wide_mlp", False) and attention.spec.borrows_cache
    mlp = MlpConfig(settings.size("intermediate_size") * (2 if is_wide else 1), activation)
    layer = LayerConfig(attention, mlp, norm, output_norm=norm, scales_stream=True)
    if size := settings.get("hidden_size_per_layer_input", 0):
        layer = replace(layer, per_layer_input=PerLayerInputConfig(index, size, activation, norm))
    if not settings.get("enable_moe_block", False):
        return layer
    count, active = settings.size("num_experts"), settings.size("top_k_experts")
    if active > count:
        settings.refuse("top_k_experts", f"there are only {count} experts")
    experts = ExpertsConfig(count, active, settings.size("moe_intermediate_size"), activation, scaled_shares=True)
    return replace(layer, feed_forward=DenseAndExpertsConfig(mlp, experts, norm), feed_forward_has_norms=True)


GEMMA4 = Family(
    read_config,
    gemma4_names.MODULES,
    prefixes=("model.", "model.language_model.", ""),
    stacked_experts=gemma4_names.STACKED_EXPERTS,
    publishes_stacks=True,
    synonyms={name: f"{name}.weight" for name in gemma4_names.BARE_TENSORS},
    buffers=gemma4_names.UNUSED_TENSORS,
    unused_settings=EXPERT_SIZES,
)
MULTIMODAL_GEMMA4 = replace(
    GEMMA4,
    read_config=read_multimodal,
    prefixes=("model.language_model.", "language_model.model.", "language_model.", ""),
    skipped_parts={"vision or audio tower": gemma4_names.OTHER_PARTS},
)
