"""Granite 4.0: Granite's multipliers, Mamba-2 in most layers, and a shared feed-forward beside any experts."""

from dataclasses import replace

from pallasite.model.config import HeadConfig, ModelConfig
from pallasite.model.families import granite, llama
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.family import read_activation, read_experts
from pallasite.model.families.hybrids import context_length, read_layer_kinds
from pallasite.model.families.mamba import MAMBA_MODULES, read_mamba
from pallasite.model.layers.layer import FeedForwardConfig, LayerConfig
from pallasite.model.layers.mlp import MlpConfig
from pallasite.model.layers.norms import NormConfig

ATTENDS = {"mamba": False, "linear_attention": False, "attention": True, "full_attention": True}


def read_config(settings: CheckpointConfig) -> ModelConfig:
    settings = settings.with_defaults(max_position_embeddings=2048, num_local_experts=8, num_experts_per_tok=2)
    settings.require("normalization_function", "rmsnorm")
    settings.require("position_embedding_type", "rope", "nope")
    attention, norm = (
        llama.read_attention(settings, "full_attention"),
        NormConfig(settings.number("rms_norm_eps", 1e-6)),
    )
    if settings.get("position_embedding_type", "nope") == "nope":
        attention = replace(attention, rotary=None)
    listed = "layers_block_type" if settings.has("layers_block_type") else "layer_types"
    attends = read_layer_kinds(settings, listed, ATTENDS, lambda index: False)
    mamba = attention if all(attends) else read_mamba(settings, norm)
    feed_forward = _read_feed_forward(settings)
    config = ModelConfig(
        vocab_size=settings.size("vocab_size"),
        width=settings.size("hidden_size"),
        context_length=context_length(settings, attention.rotary),
        layers=tuple(LayerConfig(attention if each else mamba, feed_forward, norm) for each in attends),
        head=HeadConfig(norm, tied=settings.get("tie_word_embeddings", False)),
    )
    return granite.with_multipliers(config, settings)


def _read_feed_forward(settings: CheckpointConfig) -> FeedForwardConfig:
    shared_width = settings.size("shared_intermediate_size", 1024)
    if settings.get("num_local_experts", 0) == 0:
        return MlpConfig(shared_width, read_activation(settings, "hidden_act", "silu", gated=True))
    return replace(read_experts(settings, settings.size("intermediate_size"), True), shared_width=shared_width)


GRANITE_HYBRID = replace(
    llama.LLAMA,
    read_config=read_config,
    modules={
        **llama.LLAMA.modules,
        **MAMBA_MODULES,
        **dict.fromkeys(("mlp_in", "shared_in"), ("layers.{}.shared_mlp.input_linear",)),
        **dict.fromkeys(("mlp_out", "shared_out"), ("layers.{}.shared_mlp.output_linear",)),
        "router": ("layers.{}.block_sparse_moe.router.layer",),
        "experts_in": ("layers.{}.block_sparse_moe.input_linear",),
        "experts_out": ("layers.{}.block_sparse_moe.output_linear",),
    },
    stacked_experts={
        "experts_in": "layers.{}.block_sparse_moe.input_linear.weight",
        "experts_out": "layers.{}.block_sparse_moe.output_linear.weight",
    },
    publishes_stacks=True,
    synonyms_are_new=True,
    synonyms={
        "moe.experts.gate_up_proj": "moe.input_linear.weight",
        "moe.experts.down_proj": "moe.output_linear.weight",
        "moe.router.weight": "moe.router.layer.weight",
    },
    unused_settings=("num_experts_per_tok", "mamba_conv_bias", "mamba_proj_bias", "time_step_limit"),  # in some models
)
