"""OLMo 2 and 3: a norm after each block and none before it, and norms over the whole of q and of k."""

from dataclasses import replace

from pallasite.model.config import ModelConfig
from pallasite.model.families import llama
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.edits import map_attention, with_every_layer
from pallasite.model.families.rope import read_rotary


def read_olmo2(settings: CheckpointConfig) -> ModelConfig:
    return _with_norms(llama.read_config(settings.with_defaults(rms_norm_eps=1e-5)))


def read_olmo3(settings: CheckpointConfig) -> ModelConfig:
    settings = settings.with_defaults(rms_norm_eps=1e-5, max_position_embeddings=2048, rope_theta=5e5)
    settings = settings.with_defaults(sliding_window=4096)
    config = llama.read_config(settings, is_windowed=lambda index: (index + 1) % 4 > 0)
    settings.size("sliding_window")  # with a null, the layers below could not be told apart
    # `rope_scaling` is not for windowed layers.
    local = read_rotary(
        settings.with_values(rope_scaling=None), config.attention_specs[0].head_size, "sliding_attention"
    )
    return _with_norms(map_attention(config, lambda each: replace(each, rotary=local) if each.spec.window else each))


def _with_norms(config: ModelConfig) -> ModelConfig:
    norm = config.head.norm
    config = map_attention(config, lambda attention: replace(attention, joint_norm_eps=norm.eps))
    return with_every_layer(config, input_norm=None, output_norm=norm)


OLMO2 = replace(
    llama.LLAMA,
    read_config=read_olmo2,
    modules={
        **llama.LLAMA.modules,
        "attention_out_norm": ("layers.{}.post_attention_layernorm",),
        "mlp_out_norm": ("layers.{}.post_feedforward_layernorm",),
    },
)
OLMO3 = replace(OLMO2, read_config=read_olmo3)
