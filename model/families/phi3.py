"""Phi-3, Phi-4 and Phi-4-mini: Llama with fused tensors, partial rotary and LongRoPE."""

from dataclasses import replace

from pallasite.model.config import ModelConfig
from pallasite.model.families import llama
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.rope import ORIGINAL_CONTEXT


def read_config(settings: CheckpointConfig) -> ModelConfig:
    settings = settings.with_defaults(rms_norm_eps=1e-5, max_position_embeddings=4096, **{ORIGINAL_CONTEXT: 4096})
    for name in ("rope_scaling", "rope_parameters"):
        rope = settings.section(name)
        if rope.get("rope_type", rope.get("type", "")) in ("su", "yarn"):  # LongRoPE's names in the first checkpoints
            settings = settings.with_values(**{name: rope.values | {"rope_type": "longrope"}})
    # The long models state a window that is longer than their context.
    has_window = settings.size("sliding_window", 1) < settings.size("max_position_embeddings")
    return llama.read_config(settings, is_windowed=lambda index: has_window, partial_rotary=True)


PHI3 = replace(
    llama.LLAMA,
    read_config=read_config,
    modules={
        **llama.LLAMA.modules,
        "qkv": ("layers.{}.self_attn.qkv_proj",),
        "mlp_in": ("layers.{}.mlp.gate_up_proj",),
    },
)
