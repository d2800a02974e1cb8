"""The sizes that a mixer's kernels are compiled for, and so are checked at."""

from pallasite.model.ops.attention_types import AttentionSpec
from pallasite.model.ops.latent_types import LatentSpec
from pallasite.model.ops.mamba_types import MambaSpec

MixerSpec = AttentionSpec | LatentSpec | MambaSpec
