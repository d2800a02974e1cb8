"""Multi-head latent attention, as config.json states it and as checkpoints name its tensors."""

from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.rope import read_rotary, yarn_score_factor
from pallasite.model.layers.latent_attention import LatentAttentionConfig
from pallasite.model.layers.norms import NormConfig
from pallasite.model.ops.latent_types import LatentSpec

LATENT_NORM = NormConfig(1e-6)  # transformers does not give these norms rms_norm_eps

LATENT_MODULES = {
    "latent_down": ("layers.{}.self_attn.kv_a_proj_with_mqa",),
    "latents_down": ("layers.{}.self_attn.kv_a_proj_with_mqa", "layers.{}.self_attn.q_a_proj"),
    "latent_norm": ("layers.{}.self_attn.kv_a_layernorm",),
    "latent_up": ("layers.{}.self_attn.kv_b_proj",),
    "query": ("layers.{}.self_attn.q_proj",),
    "query_latent_norm": ("layers.{}.self_attn.q_a_layernorm",),
    "query_up": ("layers.{}.self_attn.q_b_proj",),
}


def read_latent_attention(settings: CheckpointConfig) -> LatentAttentionConfig:
    settings.require("index_topk")  # DeepSeek-V3.2's sparse attention
    heads, key_size, rotary_size = map(settings.size, ("num_attention_heads", "qk_nope_head_dim", "qk_rope_head_dim"))
    settings.require("num_key_value_heads", heads)
    if rotary_size % 2:
        settings.refuse("qk_rope_head_dim", "rotary positions need an even size")
    scale = (key_size + rotary_size) ** -0.5 * yarn_score_factor(settings)
    rank, value_size = settings.size("kv_lora_rank"), settings.size("v_head_dim")
    spec = LatentSpec(heads, rank, key_size, rotary_size, value_size, scale, settings.get("rope_interleave", True))
    query_rank, bias = settings.optional_size("q_lora_rank"), settings.get("attention_bias", False)
    return LatentAttentionConfig(spec, read_rotary(settings, rotary_size), LATENT_NORM, query_rank, bias)
