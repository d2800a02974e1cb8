"""Llama, and the architectures that have its layers and names: Mistral, Qwen, SmolLM3, Granite, OLMo and Phi-3."""

from dataclasses import replace

from pallasite.model.checkpoints.gguf.architectures.architecture import (
    Architecture,
    Settings,
    layer_types,
    rope_parameters,
    scaled_rope,
    sizes,
    stated,
    tables,
    vector,
)
from pallasite.model.checkpoints.gguf.metadata import Metadata
from pallasite.model.checkpoints.gguf.rearranging import fuse_experts, part_rotary_pairs


def read_shared(metadata: Metadata, model_type: str) -> Settings:
    width, heads = metadata.size("embedding_length"), max(metadata.by_layer("attention.head_count"))
    # A model whose layers all have experts may state no other width.
    expert_width = metadata.find("expert_feed_forward_length")
    return tables(metadata) | {
        "model_type": model_type,
        "hidden_size": width,
        "num_hidden_layers": metadata.layer_count,
        "intermediate_size": metadata.by_layer("feed_forward_length", expert_width)[0],
        "num_attention_heads": heads,
        "num_key_value_heads": max(metadata.by_layer("attention.head_count_kv", heads)),
        "head_dim": metadata.size("attention.key_length", width // max(heads, 1)),
        "max_position_embeddings": metadata.find("context_length"),
        "rms_norm_eps": metadata.find("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope_parameters(metadata),
    }


def read_experts(metadata: Metadata, count: str = "num_experts") -> Settings:
    counts = sizes(metadata, **{count: "expert_count"}, num_experts_per_tok="expert_used_count")
    return counts | sizes(metadata, moe_intermediate_size="expert_feed_forward_length")


def read_llama(metadata: Metadata, model_type: str = "llama") -> Settings:
    """The converter writes Mistral and Mixtral as Llama too, with no window."""
    config = read_shared(metadata, model_type)
    config["rope_parameters"] = scaled_rope(metadata)
    if metadata.size("rope.dimension_count", config["head_dim"]) != config["head_dim"]:
        metadata.refuse("rope.dimension_count", f"it must be the size of a head, {config['head_dim']}")
    if model_type == "llama" and metadata.get("expert_count", 0):
        experts = sizes(metadata, num_local_experts="expert_count", num_experts_per_tok="expert_used_count")
        return config | experts | {"model_type": "mixtral"}
    return config | {
        "attention_bias": metadata.has_tensor("attn_q.bias"),
        "mlp_bias": metadata.has_tensor("ffn_up.bias"),
    }


def read_mistral3(metadata: Metadata) -> Settings:
    if metadata.find("attention.temperature_scale") is None:  # Mistral Small 3.1
        return read_llama(metadata)
    config = read_llama(metadata, "ministral3")
    config["rope_parameters"] |= {"mscale": 1.0} | stated(
        metadata, mscale_all_dim="rope.scaling.yarn_log_multiplier", llama_4_scaling_beta="attention.temperature_scale"
    )
    return config


def read_smollm3(metadata: Metadata) -> Settings:
    has_rotary = metadata.get("attention.rope_pattern", [(index + 1) % 4 > 0 for index in range(metadata.layer_count)])
    return read_llama(metadata, "smollm3") | {"no_rope_layers": [int(bool(each)) for each in has_rotary]}


def read_granite(metadata: Metadata, model_type: str = "granite") -> Settings:
    config = read_llama(metadata, model_type)
    multipliers = stated(
        metadata,
        attention_multiplier="attention.scale",
        embedding_multiplier="embedding_scale",
        residual_multiplier="residual_scale",
        logits_scaling="logit_scale",
    )
    return config | {"attention_multiplier": config["head_dim"] ** -0.5} | multipliers


def read_qwen3(metadata: Metadata, model_type: str = "qwen3") -> Settings:
    return read_shared(metadata, model_type) | {"attention_bias": metadata.has_tensor("attn_q.bias")}


def read_qwen3_moe(metadata: Metadata) -> Settings:
    dense = [index for index, has in enumerate(metadata.layers_with("ffn_up")) if has]
    return (
        read_qwen3(metadata, "qwen3_moe") | read_experts(metadata) | {"norm_topk_prob": True, "mlp_only_layers": dense}
    )


def read_olmo2(metadata: Metadata) -> Settings:
    """The converter writes OLMo 3 as OLMo 2 with a window. Its windowed layers have no scaling."""
    if not (window := metadata.get("attention.sliding_window", 0)):
        return read_qwen3(metadata, "olmo2")
    full = rope_parameters(metadata)
    sliding = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base_swa", float(full["rope_theta"]))}
    return read_qwen3(metadata, "olmo3") | {
        "sliding_window": window,
        "layer_types": layer_types(metadata, period=4),
        "rope_parameters": {"full_attention": full, "sliding_attention": sliding},
    }


def read_phi3(metadata: Metadata) -> Settings:
    config = read_shared(metadata, "phi3")
    config["sliding_window"] = metadata.get("attention.sliding_window", 0) or None
    rope = config["rope_parameters"]
    rope["partial_rotary_factor"] = metadata.size("rope.dimension_count", config["head_dim"]) / config["head_dim"]
    if "rope_factors_long.weight" in metadata.tensors:
        rope |= {
            f"{each}_factor": vector(metadata, f"rope_factors_{each}.weight").tolist() for each in ("long", "short")
        }
        rope |= {"rope_type": "longrope"} | stated(metadata, attention_factor="rope.scaling.attn_factor")
    return config | stated(metadata, original_max_position_embeddings="rope.scaling.original_context_length")


TOP_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
    "ffn_down_exps.weight": "mlp.experts.down_proj",
}

QWEN2 = Architecture(lambda metadata: read_shared(metadata, "qwen2"), TOP_NAMES, LAYER_NAMES)
QWEN3 = replace(QWEN2, read_config=read_qwen3)
QWEN3_MOE = replace(QWEN2, read_config=read_qwen3_moe, steps=(fuse_experts,))
OLMO2 = replace(QWEN2, read_config=read_olmo2)
LLAMA = replace(QWEN2, read_config=read_llama, steps=(part_rotary_pairs, fuse_experts))
MISTRAL3 = replace(LLAMA, read_config=read_mistral3)
SMOLLM3 = replace(LLAMA, read_config=read_smollm3)
GRANITE = replace(LLAMA, read_config=read_granite)
PHI3 = Architecture(
    read_phi3, TOP_NAMES, LAYER_NAMES | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
)
