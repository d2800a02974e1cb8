"""The ops on an NVIDIA GPU. Importing this package imports Pallas, which is slow, so do it only where it is used."""

from pallasite.model.ops.gpu.choice import BACKENDS, choose, for_capability, interpreted
from pallasite.model.ops.gpu.ops import GpuOps

__all__ = ["BACKENDS", "GpuOps", "choose", "for_capability", "interpreted"]
