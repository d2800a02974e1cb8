"""The ops on each build of the native kernels that this processor can run."""

from dataclasses import replace

import numpy as np

from pallasite.cpu_kernels import builds, library
from pallasite.model.ops.cpu import CpuOps

EVERY_BUILD = {name: CpuOps(library=library.load(name, 2)) for name in library.runnable_instruction_sets()}
ROUNDING_BUILDS = [name for name in builds.BFLOAT16_BUILDS if name in EVERY_BUILD]
FIXED_POINT_BUILDS = [name for name in builds.FIXED_POINT_BUILDS if name in EVERY_BUILD]
INTEGER_CACHE_BUILDS = [name for name in builds.INTEGER_CACHE_BUILDS if name in EVERY_BUILD]
# The other builds share these ones' code for all but the products and attention.
ONE_OF_EACH_WIDTH = {name: ops for name, ops in EVERY_BUILD.items() if name in ("portable", "avx2", "avx512bw")}
# The other builds with a cache of integers share these ones' code for it.
INTEGER_CACHE_WIDTHS = [name for name in ("avx2", "avx512") if name in EVERY_BUILD]


def allowed_to_round(name):
    """As the engine has them, except with `dtype="float32"`."""
    return CpuOps(library=replace(EVERY_BUILD[name].library, may_round_inputs=True))


def as_the_kernel_reads(x, ops, format):
    """Integer kernels round each group of 32 inputs to bytes. AMX rounds a whole row to 16 bits for int8."""
    if format not in ("int8", "int4", "mxfp4", "nvfp4") or not isinstance(ops, CpuOps):
        return x
    if format == "int8" and ops.library.instruction_set == "amx":
        scales = np.abs(x).max(-1, keepdims=True) / np.float32(127 * 257)
        return np.rint(x * (1 / scales)) * scales
    groups = np.pad(x, ((0, 0), (0, -x.shape[1] % 32))).reshape(len(x), -1, 32)
    paired = format == "int8" and ops.library.instruction_set in ("avx2", "avx512bw")  # a pair's sum fits too
    reach = np.concatenate([groups, groups[..., ::2] + groups[..., 1::2]], -1) if paired else groups
    leaves_room = format == "int4" and ops.library.instruction_set == "avx512_bf16"  # for a code, in the same byte
    scales = np.abs(reach).max(-1, keepdims=True) / np.float32(120 if leaves_room else 127)
    return (np.rint(groups * (1 / scales)) * scales).reshape(len(x), -1)[:, : x.shape[1]]
