"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, and experts chosen by sigmoids beside a shared one."""

from dataclasses import replace

from pallasite.model.config import HeadConfig, ModelConfig
from pallasite.model.families import llama
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.family import read_activation, read_experts
from pallasite.model.families.hybrids import context_length, read_layer_kinds
from pallasite.model.families.latent_attention import LATENT_MODULES, read_latent_attention
from pallasite.model.layers.experts import ExpertsConfig
from pallasite.model.layers.layer import LayerConfig
from pallasite.model.layers.mlp import MlpConfig
from pallasite.model.layers.norms import NormConfig
from pallasite.model.layers.routing import SigmoidRouting


def read_deepseek_v3(settings: CheckpointConfig) -> ModelConfig:
    settings = settings.with_defaults(q_lora_rank=1536, n_group=8, topk_group=4, routed_scaling_factor=2.5)
    dense_layers = settings.get("first_k_dense_replace", 3)
    return _read_shared(settings, [index >= dense_layers for index in range(settings.size("num_hidden_layers"))])


def read_glm4_moe_lite(settings: CheckpointConfig) -> ModelConfig:
    settings = settings.with_defaults(q_lora_rank=768, routed_scaling_factor=1.8, rms_norm_eps=1e-5)
    if settings.get("first_k_dense_replace", 1) != 1 and not settings.has("mlp_layer_types"):
        settings.refuse("first_k_dense_replace", "transformers ignores it; list the layers in mlp_layer_types")
    kinds = {"dense": False, "sparse": True}
    return _read_shared(settings, read_layer_kinds(settings, "mlp_layer_types", kinds, lambda index: index > 0))


def _read_shared(settings: CheckpointConfig, has_experts: list[bool]) -> ModelConfig:
    attention, norm = read_latent_attention(settings), NormConfig(settings.number("rms_norm_eps", 1e-6))
    mlp = MlpConfig(settings.size("intermediate_size"), read_activation(settings, "hidden_act", "silu", gated=True))
    experts = _read_experts(settings)
    return ModelConfig(
        vocab_size=settings.size("vocab_size"),
        width=settings.size("hidden_size"),
        context_length=context_length(settings, attention.rotary),
        layers=tuple(LayerConfig(attention, experts if is_sparse else mlp, norm) for is_sparse in has_experts),
        head=HeadConfig(norm, tied=settings.get("tie_word_embeddings", False)),
    )


def _read_experts(settings: CheckpointConfig) -> ExpertsConfig:
    for name, supported in {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}.items():
        settings.require(name, supported)
    settings = settings.with_defaults(num_local_experts=settings.size("n_routed_experts"))
    width = settings.size("moe_intermediate_size")
    experts = read_experts(settings, width, renormalized=settings.get("norm_topk_prob", True))
    groups, active_groups = settings.size("n_group", 1), settings.size("topk_group", 1)
    if experts.count % groups or experts.count < 2 * groups:
        settings.refuse("n_group", f"it must part the {experts.count} experts into equal groups of two or more")
    if not experts.active <= active_groups * experts.count // groups <= experts.count:
        settings.refuse("topk_group", f"it must be at most n_group, and leave {experts.active} experts to choose")
    routing = SigmoidRouting(groups=groups, active_groups=active_groups, scale=settings.number("routed_scaling_factor"))
    return replace(experts, sigmoid=routing, shared_width=width * settings.size("n_shared_experts", 1))


DEEPSEEK_V3 = replace(
    llama.LLAMA,
    read_config=read_deepseek_v3,
    modules={
        **llama.LLAMA.modules,
        **LATENT_MODULES,
        "choice_bias": ("layers.{}.mlp.gate",),
        "shared_in": ("layers.{}.mlp.shared_experts.gate_proj", "layers.{}.mlp.shared_experts.up_proj"),
        "shared_out": ("layers.{}.mlp.shared_experts.down_proj",),
    },
    synonyms={"mlp.gate.e_score_correction_bias": "mlp.gate.bias"},
    skipped_parts={"multi-token prediction head": ("layers.{}.",)},
    unused_settings=("qk_head_dim",),
)
GLM4_MOE_LITE = replace(DEEPSEEK_V3, read_config=read_glm4_moe_lite)
