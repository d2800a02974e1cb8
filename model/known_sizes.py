"""The config.json contents of well-known models, for measuring and compiling with no download."""

from typing import Any

_LLAMA = {"model_type": "llama", "torch_dtype": "bfloat16", "rms_norm_eps": 1e-5}
_LLAMA2 = _LLAMA | {"torch_dtype": "float16", "vocab_size": 32000, "max_position_embeddings": 4096}
_SMOLLM2 = _LLAMA | {"vocab_size": 49152, "max_position_embeddings": 8192, "tie_word_embeddings": True}
_QWEN3 = {
    "torch_dtype": "bfloat16",
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "head_dim": 128,
    "rope_theta": 1e6,
}
_GEMMA4 = {"model_type": "gemma4_text", "torch_dtype": "bfloat16", "final_logit_softcapping": 30.0}
_OLMO = {"torch_dtype": "bfloat16", "rms_norm_eps": 1e-6, "rope_theta": 5e5}


def _shape(layers: int, width: int, mlp_width: int, heads: int, kv_heads: int) -> dict[str, int]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


CONFIGS: dict[str, dict[str, Any]] = {
    "llama-2-7b": {**_LLAMA2, **_shape(32, 4096, 11008, 32, 32)},
    "llama-2-70b": {**_LLAMA2, **_shape(80, 8192, 28672, 64, 8)},
    "llama-3.1-8b": {
        **_LLAMA,
        **_shape(32, 4096, 14336, 32, 8),
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "rope_theta": 5e5,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    "smollm2-135m": {**_SMOLLM2, **_shape(30, 576, 1536, 9, 3), "rope_theta": 1e5},
    "smollm2-360m": {**_SMOLLM2, **_shape(32, 960, 2560, 15, 5), "rope_theta": 1e5},
    "smollm2-1.7b": {**_SMOLLM2, **_shape(24, 2048, 8192, 32, 32), "rope_theta": 1.3e5},
    "mistral-7b": {  # v0.1, which has the window
        **_LLAMA,
        **_shape(32, 4096, 14336, 32, 8),
        "model_type": "mistral",
        "vocab_size": 32000,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
    },
    "mixtral-8x7b": {
        **_LLAMA,
        **_shape(32, 4096, 14336, 32, 8),
        "model_type": "mixtral",
        "vocab_size": 32000,
        "max_position_embeddings": 32768,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    "mpt-7b": {
        "model_type": "mpt",
        "torch_dtype": "bfloat16",
        "n_layers": 32,
        "d_model": 4096,
        "n_heads": 32,
        "expansion_ratio": 4,
        "vocab_size": 50432,
        "max_seq_len": 2048,
        "attn_config": {"alibi": True},
    },
    "gemma-3-1b": {
        **_shape(26, 1152, 6912, 4, 1),
        "model_type": "gemma3_text",
        "torch_dtype": "bfloat16",
        "vocab_size": 262144,
        "max_position_embeddings": 32768,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window": 512,
        "sliding_window_pattern": 6,
    },
    "gemma-4-e2b": {
        **_GEMMA4,
        **_shape(35, 1536, 6144, 8, 1),
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
    },
    "gemma-4-26b-a4b": {
        **_GEMMA4,
        **_shape(30, 2816, 2112, 16, 8),
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 2,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "gpt-oss-20b": {
        **_shape(24, 2880, 2880, 64, 8),
        "model_type": "gpt_oss",
        "vocab_size": 201088,
        "num_local_experts": 32,
    },
    "phi-4-mini": {  # with no LongRoPE, whose factors change no size
        **_shape(32, 3072, 8192, 24, 8),
        "model_type": "phi3",
        "vocab_size": 200064,
        "max_position_embeddings": 131072,
        "partial_rotary_factor": 0.75,
        "tie_word_embeddings": True,
    },
    "smollm3-3b": {
        **_shape(36, 2048, 11008, 16, 4),
        "model_type": "smollm3",
        "vocab_size": 128256,
        "max_position_embeddings": 65536,
        "rope_theta": 5e6,
    },
    "olmo-2-1b": {
        **_OLMO,
        **_shape(16, 2048, 8192, 16, 16),
        "model_type": "olmo2",
        "vocab_size": 100352,
        "max_position_embeddings": 4096,
    },
    "olmo-3-7b": {
        **_OLMO,
        **_shape(32, 4096, 11008, 32, 32),
        "model_type": "olmo3",
        "vocab_size": 100278,
        "max_position_embeddings": 65536,
    },
    "granite-3.3-8b": {
        **_shape(40, 4096, 12800, 32, 8),
        "model_type": "granite",
        "vocab_size": 49159,
        "max_position_embeddings": 131072,
        "rope_theta": 1e7,
        "tie_word_embeddings": True,
        "embedding_multiplier": 12.0,
        "attention_multiplier": 1 / 128,
        "residual_multiplier": 0.22,
        "logits_scaling": 16.0,
    },
    "ministral-3-8b": {**_shape(34, 4096, 14336, 32, 8), "model_type": "ministral3", "vocab_size": 131072},
    "pythia-1.4b": {
        **_shape(24, 2048, 8192, 16, 16),
        "model_type": "gpt_neox",
        "torch_dtype": "float16",
        "vocab_size": 50304,
    },
    "qwen3-8b": {**_QWEN3, **_shape(36, 4096, 12288, 32, 8), "model_type": "qwen3"},
    "qwen3-30b-a3b": {
        **_QWEN3,
        **_shape(48, 2048, 6144, 32, 4),
        "model_type": "qwen3_moe",
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
}
