"""Qwen3-Next and Qwen3.5."""

import numpy as np

from pallasite.model.checkpoints.gguf.architectures import llama
from pallasite.model.checkpoints.gguf.architectures.architecture import Architecture, Settings, sizes
from pallasite.model.checkpoints.gguf.metadata import Metadata
from pallasite.model.checkpoints.gguf.rearranging import (
    Config,
    Order,
    Tensors,
    fuse_experts,
    lower_norms,
    module_of,
    named,
    restore_decay_logs,
    transposed_order,
    with_input_heads,
    with_rows,
    with_values,
)


def read_config(metadata: Metadata) -> Settings:
    config = llama.read_qwen3(metadata, "qwen3_5_text") | sizes(
        metadata,
        linear_conv_kernel_dim="ssm.conv_kernel",
        linear_key_head_dim="ssm.state_size",
        linear_num_key_heads="ssm.group_count",
        linear_num_value_heads="ssm.time_step_rank",
    )
    if config["linear_num_value_heads"] % config["linear_num_key_heads"]:
        metadata.refuse("ssm.group_count", "it must divide the number of value heads")
    config["linear_value_head_dim"] = metadata.size("ssm.inner_size") // config["linear_num_value_heads"]
    config["rope_parameters"]["partial_rotary_factor"] = metadata.size("rope.dimension_count") / config["head_dim"]
    config["layer_types"] = ["linear_attention" if has else "full_attention" for has in metadata.layers_with("ssm_out")]
    if metadata.get("expert_count", 0):
        config |= llama.read_experts(metadata)
        config |= sizes(metadata, shared_expert_intermediate_size="expert_shared_feed_forward_length")
        # Only early files keep Qwen3-Next's fused projections. The later ones have Qwen3.5's.
        config["model_type"] = "qwen3_next" if metadata.has_tensor("ssm_in.weight") else "qwen3_5_moe_text"
    return config


def _split(tensors: Tensors, module: str, **rows_by_module: Order) -> None:
    count = sum(map(len, rows_by_module.values()))
    for name in named(tensors, module):
        whole = tensors.pop(name)
        tensors |= {name.replace(module, part): with_rows(whole, rows, count) for part, rows in rows_by_module.items()}


def _split_projections(tensors: Tensors, config: Config) -> None:
    heads, key_heads = config["linear_num_value_heads"], config["linear_num_key_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * key_heads * config["linear_key_head_dim"] + values
    _split(tensors, "attn_qkv_gate", attn_qkv=np.arange(channels), attn_gate=channels + np.arange(values))
    _split(tensors, "ssm_beta_alpha", ssm_beta=np.arange(heads), ssm_alpha=heads + np.arange(heads))
    if config["model_type"] != "qwen3_next":
        beta, alpha = transposed_order(key_heads, 2, heads // key_heads).reshape(2, -1)
        _split(tensors, "ssm_ba", ssm_beta=beta, ssm_alpha=alpha)
    for name in named(tensors, "ffn_gate_inp_shexp"):
        if len(shape := tensors[name].shape) == 1:  # llama.cpp's quantizer drops the axis of its one output
            tensors[name] = with_values(tensors[name], np.atleast_2d, (1, *shape))


def _group_value_heads(tensors: Tensors, config: Config) -> None:
    """The file's value heads go through the key heads in turn, where transformers has those of a key head together."""
    heads, key_heads = config["linear_num_value_heads"], config["linear_num_key_heads"]
    if heads == key_heads:
        return
    size, keys = config["linear_value_head_dim"], 2 * key_heads * config["linear_key_head_dim"]
    by_head, by_value = (transposed_order(heads // key_heads, key_heads, run) for run in (1, size))
    orders = dict.fromkeys(("ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"), by_head) | {"attn_gate": by_value}
    orders |= dict.fromkeys(("attn_qkv", "ssm_conv1d"), np.concatenate([np.arange(keys), keys + by_value]))
    for name in named(tensors, *orders):
        tensors[name] = with_rows(tensors[name], orders[module_of(name)])
    for name in named(tensors, "ssm_out"):
        tensors[name] = with_input_heads(tensors[name], by_head, size)


LAYER_NAMES = llama.LAYER_NAMES | {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
}
STEPS = (lower_norms, restore_decay_logs, fuse_experts, _split_projections)
QWEN3_NEXT = Architecture(read_config, llama.TOP_NAMES, LAYER_NAMES, steps=STEPS)
QWEN3_5 = Architecture(read_config, llama.TOP_NAMES, LAYER_NAMES, steps=(*STEPS, _group_value_heads))
