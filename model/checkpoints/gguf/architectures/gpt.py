"""GPT-2, GPT-NeoX, MPT and gpt-oss."""

from pallasite.model.checkpoints.gguf.architectures import llama
from pallasite.model.checkpoints.gguf.architectures.architecture import (
    Architecture,
    Settings,
    layer_types,
    rope_parameters,
    sizes,
    stated,
    tables,
)
from pallasite.model.checkpoints.gguf.metadata import Metadata
from pallasite.model.checkpoints.gguf.rearranging import (
    Config,
    Tensors,
    fuse_experts,
    named,
    transpose_floats,
    transposed_order,
    with_rows,
)

EPSILON = "attention.layer_norm_epsilon"


def read_gpt2(metadata: Metadata) -> Settings:
    config = tables(metadata) | sizes(metadata, n_embd="embedding_length", n_head="attention.head_count")
    config |= stated(metadata, n_positions="context_length", layer_norm_epsilon=EPSILON)
    return config | {"model_type": "gpt2", "n_layer": metadata.layer_count, "n_inner": _mlp_width(metadata)}


def read_mpt(metadata: Metadata) -> Settings:
    config = tables(metadata) | sizes(metadata, d_model="embedding_length", n_heads="attention.head_count")
    attention = stated(metadata, alibi_bias_max="attention.max_alibi_bias", clip_qkv="attention.clamp_kqv")
    return (
        config
        | stated(metadata, max_seq_len="context_length", layer_norm_epsilon=EPSILON)
        | {
            "model_type": "mpt",
            "n_layers": metadata.layer_count,
            "expansion_ratio": _mlp_width(metadata) / config["d_model"],
            "attn_config": attention | {"alibi": bool(attention.get("alibi_bias_max"))},
        }
    )


def read_gpt_neox(metadata: Metadata) -> Settings:
    config = tables(metadata) | sizes(
        metadata, hidden_size="embedding_length", num_attention_heads="attention.head_count"
    )
    turned_share = metadata.size("rope.dimension_count") * config["num_attention_heads"] / config["hidden_size"]
    return (
        config
        | stated(metadata, max_position_embeddings="context_length", layer_norm_eps=EPSILON)
        | {
            "model_type": "gpt_neox",
            "num_hidden_layers": metadata.layer_count,
            "intermediate_size": _mlp_width(metadata),
            "use_parallel_residual": metadata.get("use_parallel_residual", True),
            "attention_bias": metadata.has_tensor("attn_qkv.bias"),
            "rope_parameters": rope_parameters(metadata) | {"partial_rotary_factor": turned_share},
        }
    )


def read_gpt_oss(metadata: Metadata) -> Settings:
    config = llama.read_shared(metadata, "gpt_oss") | llama.read_experts(metadata, "num_local_experts")
    config["intermediate_size"] = config.pop("moe_intermediate_size")
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"].setdefault("truncate", False)
    return config | {
        "attention_bias": metadata.has_tensor("attn_q.bias"),
        "sliding_window": metadata.size("attention.sliding_window"),
        "layer_types": layer_types(metadata, period=2),
    }


def _mlp_width(metadata: Metadata) -> int:
    """The converter states four times the width, whatever it is."""
    return metadata.tensor("blk.0.ffn_up.weight").shape[0]


def _interleave_heads(tensors: Tensors, config: Config) -> None:
    """GPT-NeoX's own checkpoints have each head's query, key and value together."""
    heads = config["num_attention_heads"]
    for name in named(tensors, "attn_qkv"):
        tensors[name] = with_rows(tensors[name], transposed_order(3, heads, config["hidden_size"] // heads))


def _interleave_gates(tensors: Tensors, config: Config) -> None:
    """gpt-oss's own checkpoints have each gate beside the unit that it gates."""
    for name in named(tensors, "ffn_gate_up_exps"):
        tensors[name] = with_rows(tensors[name], transposed_order(2, config["intermediate_size"]))


def _layer_names(*modules: str) -> dict[str, str]:
    return dict(zip(("attn_norm", "attn_qkv", "attn_output", "ffn_norm", "ffn_up", "ffn_down"), modules, strict=True))


GPT2 = Architecture(
    read_gpt2,
    top_names={"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f", "output": "lm_head"},
    layer_names=_layer_names("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"),
    layer="h.{}.",
    steps=(transpose_floats("attn_qkv", "attn_output", "ffn_up", "ffn_down"),),
)
MPT = Architecture(
    read_mpt,
    top_names={"token_embd": "wte", "output_norm": "norm_f", "output": "lm_head"},
    layer_names=_layer_names("norm_1", "attn.Wqkv", "attn.out_proj", "norm_2", "ffn.up_proj", "ffn.down_proj"),
    layer="blocks.{}.",
)
GPT_NEOX = Architecture(
    read_gpt_neox,
    top_names={"token_embd": "gpt_neox.embed_in", "output_norm": "gpt_neox.final_layer_norm", "output": "embed_out"},
    layer_names=_layer_names(
        *("input_layernorm", "attention.query_key_value", "attention.dense"),
        *("post_attention_layernorm", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"),
    ),
    layer="gpt_neox.layers.{}.",
    steps=(_interleave_heads,),
)
GPT_OSS = Architecture(
    read_gpt_oss,
    llama.TOP_NAMES,
    layer_names=llama.LAYER_NAMES
    | {
        "attn_sinks.weight": "self_attn.sinks",
        "ffn_gate_inp": "mlp.router",
        "ffn_gate_up_exps.bias": "mlp.experts.gate_up_proj_bias",
        "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
    },
    steps=(fuse_experts, _interleave_gates, transpose_floats("ffn_gate_up_exps", "ffn_down_exps")),
)
