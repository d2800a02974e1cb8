"""LFM2, with its short convolutions, and Granite 4.0, with Mamba-2."""

from pallasite.model.checkpoints.gguf.architectures import llama
from pallasite.model.checkpoints.gguf.architectures.architecture import Architecture, Settings, sizes, stated
from pallasite.model.checkpoints.gguf.metadata import Metadata
from pallasite.model.checkpoints.gguf.rearranging import (
    fuse_experts,
    fuse_modules,
    part_rotary_pairs,
    restore_decay_logs,
)


def read_lfm2(metadata: Metadata) -> Settings:
    config = llama.read_shared(metadata, "lfm2") | sizes(metadata, conv_L_cache="shortconv.l_cache")
    config["norm_eps"] = config.pop("rms_norm_eps")
    config["conv_bias"] = metadata.has_tensor("shortconv.conv.bias")
    config["layer_types"] = ["full_attention" if has else "conv" for has in metadata.layers_with("attn_q")]
    if not metadata.get("expert_count", 0):
        return config | {"block_auto_adjust_ff_dim": False}
    config |= llama.read_experts(metadata) | stated(metadata, routed_scaling_factor="expert_weights_scale")
    return config | {
        "model_type": "lfm2_moe",
        "num_dense_layers": metadata.get("leading_dense_block_count", 0),
        "use_expert_bias": metadata.has_tensor("exp_probs_b.bias"),
    }


def read_granite_hybrid(metadata: Metadata) -> Settings:
    config = llama.read_granite(metadata, "granitemoehybrid")
    config["num_local_experts"] = 0
    config |= sizes(metadata, shared_intermediate_size="expert_shared_feed_forward_length")
    config["layer_types"] = ["attention" if has else "mamba" for has in metadata.layers_with("attn_q")]
    # The converter borrows this key to say whether there are positions at all.
    config["position_embedding_type"] = "rope" if metadata.get("rope.scaling.finetuned", True) else "nope"
    if metadata.get("expert_count", 0):
        config |= sizes(metadata, num_local_experts="expert_count", num_experts_per_tok="expert_used_count")
    if "mamba" not in config["layer_types"]:
        return config
    config |= sizes(metadata, mamba_d_conv="ssm.conv_kernel", mamba_d_state="ssm.state_size")
    config |= sizes(metadata, mamba_n_groups="ssm.group_count", mamba_n_heads="ssm.time_step_rank")
    return config | {
        "mamba_expand": metadata.size("ssm.inner_size") // config["hidden_size"],
        "mamba_conv_bias": metadata.has_tensor("ssm_conv1d.bias"),
        "mamba_proj_bias": metadata.has_tensor("ssm_in.bias"),
    }


LFM2 = Architecture(
    read_lfm2,
    top_names=llama.TOP_NAMES | dict.fromkeys(("token_embd_norm", "output_norm"), "model.embedding_norm"),
    layer_names=llama.LAYER_NAMES
    | {
        "attn_norm": "operator_norm",
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
        "attn_output": "self_attn.out_proj",
        **{f"shortconv.{part}": f"conv.{part}" for part in ("in_proj", "conv", "out_proj")},
        "ffn_norm": "ffn_norm",
        "ffn_gate": "feed_forward.w1",
        "ffn_up": "feed_forward.w3",
        "ffn_down": "feed_forward.w2",
        "ffn_gate_inp": "feed_forward.gate",
        "exp_probs_b.bias": "feed_forward.expert_bias",
        "ffn_gate_up_exps.weight": "feed_forward.experts.gate_up_proj",
        "ffn_down_exps.weight": "feed_forward.experts.down_proj",
    },
    steps=(fuse_experts,),
)
GRANITE_HYBRID = Architecture(
    read_granite_hybrid,
    llama.TOP_NAMES,
    layer_names=llama.LAYER_NAMES
    | {
        "ssm_in": "mamba.in_proj",
        "ssm_conv1d": "mamba.conv1d",
        "ssm_dt.bias": "mamba.dt_bias",
        "ssm_a": "mamba.A_log",
        "ssm_d": "mamba.D",
        "ssm_norm": "mamba.norm",
        "ssm_out": "mamba.out_proj",
        "ffn_gate_up": "shared_mlp.input_linear",
        **dict.fromkeys(("ffn_down", "ffn_down_shexp"), "shared_mlp.output_linear"),
        "ffn_gate_inp": "block_sparse_moe.router.layer",
        "ffn_gate_up_exps.weight": "block_sparse_moe.input_linear.weight",
        "ffn_down_exps.weight": "block_sparse_moe.output_linear.weight",
    },
    steps=(
        part_rotary_pairs,
        restore_decay_logs,
        fuse_experts,
        fuse_modules("ffn_gate", "ffn_up", into="ffn_gate_up"),
        fuse_modules("ffn_gate_shexp", "ffn_up_shexp", into="ffn_gate_up"),
    ),
)
