"""Mamba-2, as config.json states it and as checkpoints name its tensors."""

import math

from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.hybrids import read_taps
from pallasite.model.layers.convolution import ConvolutionConfig
from pallasite.model.layers.mamba import MambaConfig
from pallasite.model.layers.norms import NormConfig
from pallasite.model.ops.mamba_types import MambaSpec

SAVED_INFINITY = {"__float__": "Infinity"}  # as transformers 5 writes it
MAMBA_MODULES = {
    "mamba": ("layers.{}.mamba",),
    "mamba_in": ("layers.{}.mamba.in_proj",),
    "convolution": ("layers.{}.mamba.conv1d",),
    "mamba_norm": ("layers.{}.mamba.norm",),
    "mamba_out": ("layers.{}.mamba.out_proj",),
}


def read_mamba(settings: CheckpointConfig, norm: NormConfig) -> MambaConfig:
    settings.require("hidden_act", "silu", "swish")
    inner_width = settings.size("mamba_expand", 2) * settings.size("hidden_size")
    heads, groups = settings.size("mamba_n_heads", 128), settings.size("mamba_n_groups", 1)
    if inner_width % heads or heads % groups:
        settings.refuse("mamba_n_heads", f"it must divide {inner_width}, and be a multiple of mamba_n_groups")
    settings.require("mamba_d_head", "auto", inner_width // heads)
    spec = MambaSpec(heads, inner_width // heads, groups, settings.size("mamba_d_state", 256), *_read_limits(settings))
    convolution = ConvolutionConfig(read_taps(settings, "mamba_d_conv", 4), settings.get("mamba_conv_bias", True))
    return MambaConfig(spec, convolution, norm.eps, settings.get("mamba_proj_bias", False))


def _read_limits(settings: CheckpointConfig) -> list[float]:
    listed = settings.get("time_step_limit", [0.0, math.inf])
    limits = [
        math.inf if limit == {"__float__": "Infinity"} else limit for limit in listed
    ]  # as transformers 5 saves it
    if len(limits) != 2 or not all(isinstance(limit, int | float) for limit in limits) or not limits[0] <= limits[1]:
        settings.refuse("time_step_limit", "it must be the least step and then the largest")
    return limits
