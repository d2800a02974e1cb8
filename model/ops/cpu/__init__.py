"""The ops on a CPU: on the native kernels, or in plain XLA where those are not built."""

from pallasite.model.ops.cpu.ops import CpuOps
from pallasite.model.ops.cpu.plain import PlainCpuOps

__all__ = ["CpuOps", "PlainCpuOps"]
