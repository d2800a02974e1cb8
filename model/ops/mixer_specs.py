"""The sizes that a mixer's kernels are compiled for, and so are checked at."""

from dataclasses import replace

from pallasite.model.ops.attention_types import AttentionSpec
from pallasite.model.ops.latent_types import LatentSpec
from pallasite.model.ops.mamba_types import MambaSpec
from pallasite.model.ops.state_types import ConvolutionSpec, DeltaRuleSpec

MixerSpec = AttentionSpec | LatentSpec | MambaSpec | DeltaRuleSpec | ConvolutionSpec


def of_first_device(spec: MixerSpec) -> MixerSpec:
    """A sharded spec of attention holds the slopes of every device, but a kernel is checked on one."""
    if isinstance(spec, AttentionSpec) and spec.alibi_slopes:
        return replace(spec, alibi_slopes=spec.alibi_slopes[: spec.heads])
    return spec
