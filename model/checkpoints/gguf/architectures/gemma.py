"""Gemma 2, 3 and 4."""

from pallasite.model.checkpoints.gguf.architectures import llama
from pallasite.model.checkpoints.gguf.architectures.architecture import (
    Architecture,
    Settings,
    layer_types,
    rope_parameters,
    vector,
)
from pallasite.model.checkpoints.gguf.metadata import Metadata
from pallasite.model.checkpoints.gguf.rearranging import Config, Tensors, fuse_experts, lower_norms

UNTURNED = 1e20  # a frequency with a larger divisor stands for a pair that has no position


def read_gemma2(metadata: Metadata) -> Settings:
    return _read_shared(metadata, "gemma2", period=2) | {
        "query_pre_attn_scalar": _query_scalar(metadata, layers_of_27b=46),
        "attn_logit_softcapping": metadata.get("attn_logit_softcapping", 50.0),
    }


def read_gemma3(metadata: Metadata) -> Settings:
    return _read_shared(metadata, "gemma3_text", period=6) | {
        "query_pre_attn_scalar": _query_scalar(metadata, layers_of_27b=62),
        "rope_parameters": _two_ropes(metadata),
    }


def read_gemma4(metadata: Metadata) -> Settings:
    config = _read_shared(metadata, "gemma4_text", period=6)
    kv_heads = dict(zip(config["layer_types"], metadata.by_layer("attention.head_count_kv"), strict=True))
    widths, ropes = metadata.by_layer("feed_forward_length"), _two_ropes(metadata)
    turned_share = float((vector(metadata, "rope_freqs.weight") < UNTURNED).mean())
    ropes["full_attention"] |= {"rope_type": "proportional", "partial_rotary_factor": turned_share}
    modules = [name.removesuffix("attn_k.weight") for name in metadata.tensors if name.endswith("attn_k.weight")]
    config |= {
        "head_dim": metadata.size("attention.key_length_swa"),
        "global_head_dim": metadata.size("attention.key_length"),
        "num_key_value_heads": kv_heads.get("sliding_attention", config["num_key_value_heads"]),
        "num_global_key_value_heads": kv_heads.get("full_attention"),
        "attention_k_eq_v": any(f"{layer}attn_v.weight" not in metadata.tensors for layer in modules),
        "num_kv_shared_layers": metadata.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": metadata.get("embedding_length_per_layer_input", 0),
        "rope_parameters": ropes,
    }
    if config["hidden_size_per_layer_input"]:
        config["vocab_size_per_layer_input"] = metadata.tensor("per_layer_token_embd.weight").shape[0]
    if metadata.get("expert_count", 0):
        config |= llama.read_experts(metadata) | {"enable_moe_block": True}
        config["top_k_experts"] = config.pop("num_experts_per_tok")
    return config


def _read_shared(metadata: Metadata, model_type: str, period: int) -> Settings:
    config = llama.read_shared(metadata, model_type)
    config["final_logit_softcapping"] = metadata.get("final_logit_softcapping", 0.0) or None
    if window := metadata.get("attention.sliding_window", 0):
        return config | {"sliding_window": window, "layer_types": layer_types(metadata, period)}
    return config | {"layer_types": ["full_attention"] * metadata.layer_count}


def _two_ropes(metadata: Metadata) -> Settings:
    sliding = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base_swa", 10_000.0)}
    return {"full_attention": rope_parameters(metadata, theta=1e6), "sliding_attention": sliding}


def _query_scalar(metadata: Metadata, layers_of_27b: int) -> int:
    """No file records it. It is the size of a head in all published models but the 27B ones."""
    if metadata.layer_count == layers_of_27b:
        return metadata.size("embedding_length") // metadata.size("attention.head_count")
    return metadata.size("attention.key_length")


def _drop_borrowed(tensors: Tensors, config: Config) -> None:
    """Layers that borrow another's cache never use their own keys and values, which some files keep."""
    count = config["num_hidden_layers"]
    for layer in range(max(0, count - config["num_kv_shared_layers"]), count):
        for module in ("attn_k", "attn_v", "attn_k_norm"):
            tensors.pop(f"blk.{layer}.{module}.weight", None)


LAYER_NAMES = llama.LAYER_NAMES | {"ffn_norm": "pre_feedforward_layernorm"}
GEMMA2 = Architecture(read_gemma2, llama.TOP_NAMES, LAYER_NAMES, steps=(lower_norms,))
GEMMA3 = Architecture(read_gemma3, llama.TOP_NAMES, LAYER_NAMES, steps=(lower_norms,))
GEMMA4 = Architecture(
    read_gemma4,
    top_names=llama.TOP_NAMES
    | {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    },
    layer_names=LAYER_NAMES
    | {
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale.weight": "layer_scalar",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "ffn_gate_up_exps.weight": "experts.gate_up_proj",
        "ffn_down_exps.weight": "experts.down_proj",
    },
    steps=(fuse_experts, _drop_borrowed),
)
