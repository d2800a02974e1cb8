"""DeepSeek-V3 and GLM-4.7-Flash, which the converter both calls deepseek2."""

import numpy as np

from pallasite.model.checkpoints.gguf.architectures import llama
from pallasite.model.checkpoints.gguf.architectures.architecture import Architecture, Settings, stated
from pallasite.model.checkpoints.gguf.metadata import Metadata
from pallasite.model.checkpoints.gguf.rearranging import Config, Tensors, fuse_experts, named, with_values
from pallasite.model.checkpoints.stored import Stored

SIGMOID = 2  # of expert_gating_func


def read_config(metadata: Metadata) -> Settings:
    if metadata.get("expert_gating_func", SIGMOID) != SIGMOID or not metadata.has_tensor("exp_probs_b.bias"):
        metadata.refuse("expert_gating_func", "Pallasite runs DeepSeek-V3's routing, but not DeepSeek-V2's")
    config = llama.read_shared(metadata, "deepseek_v3") | llama.read_experts(metadata, "n_routed_experts")
    config |= stated(
        metadata, first_k_dense_replace="leading_dense_block_count", n_shared_experts="expert_shared_count"
    )
    # Later files state the sizes of the cached latents first, and those of the heads under other keys.
    key_size = metadata.size("attention.key_length_mla", config.pop("head_dim"))
    rotary_size = metadata.size("rope.dimension_count")
    if growth := metadata.get("rope.scaling.yarn_log_multiplier", 0.0):
        config["rope_parameters"] |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * growth, 6))
    has_groups = metadata.find("expert_group_count") is not None
    usual_groups = (8, 4) if config["n_routed_experts"] == 256 and not has_groups else (1, 1)  # early DeepSeek-V3 files
    return config | {
        "num_key_value_heads": config["num_attention_heads"],
        "q_lora_rank": metadata.get("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": metadata.size("attention.kv_lora_rank"),
        "qk_nope_head_dim": key_size - rotary_size,
        "qk_rope_head_dim": rotary_size,
        "v_head_dim": metadata.size("attention.value_length_mla", metadata.size("attention.value_length")),
        "attention_bias": metadata.has_tensor("attn_kv_a_mqa.bias"),
        "n_group": metadata.size("expert_group_count", usual_groups[0]),
        "topk_group": metadata.size("expert_group_used_count", usual_groups[1]),
        "routed_scaling_factor": metadata.get("expert_weights_scale", 1.0),
        "norm_topk_prob": metadata.get("expert_weights_norm", False),
    }


def _join_keys_and_values(tensors: Tensors, config: Config) -> None:
    """The keys' half is stored transposed, so its groups run the other way, and only float32 holds it exactly."""
    heads, rank = config["num_attention_heads"], config["kv_lora_rank"]
    key_size, value_size = config["qk_nope_head_dim"], config["v_head_dim"]

    def joined(keys: Stored, values: Stored) -> Stored:
        def join(_: np.ndarray) -> np.ndarray:
            of_keys = keys.load((heads, rank, key_size)).dequantize(np.float32).swapaxes(1, 2)
            of_values = values.load((heads, value_size, rank)).dequantize(np.float32)
            return np.concatenate([of_keys, of_values], 1).reshape(-1, rank)

        return with_values(keys, join, (heads * (key_size + value_size), rank))

    for name in named(tensors, "attn_k_b"):
        if (other := name.replace("attn_k_b", "attn_v_b")) in tensors:
            keys, values = tensors.pop(name), tensors.pop(other)
            # Some files have the whole matrix as well.
            tensors.setdefault(name.replace("attn_k_b", "attn_kv_b"), joined(keys, values))


DEEPSEEK2 = Architecture(
    read_config,
    llama.TOP_NAMES,
    layer_names=llama.LAYER_NAMES
    | {
        "attn_q_a": "self_attn.q_a_proj",
        "attn_q_a_norm": "self_attn.q_a_layernorm",
        "attn_q_b": "self_attn.q_b_proj",
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        "attn_kv_a_norm": "self_attn.kv_a_layernorm",
        "attn_kv_b": "self_attn.kv_b_proj",
        "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
        **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")},
    },
    steps=(fuse_experts, _join_keys_and_values),
)
