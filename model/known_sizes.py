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
