"""The ops on each build of the native kernels that this processor can run."""

from dataclasses import replace

from pallasite.cpu_kernels import builds, library
from pallasite.model.ops.cpu import CpuOps

EVERY_BUILD = {name: CpuOps(library=library.load(name, 2)) for name in library.runnable_instruction_sets()}
ROUNDING_BUILDS = [name for name in builds.BFLOAT16_BUILDS if name in EVERY_BUILD]
FIXED_POINT_BUILDS = [name for name in builds.FIXED_POINT_BUILDS if name in EVERY_BUILD]
# The other builds share these ones' code for all but the products and attention.
ONE_OF_EACH_WIDTH = {name: ops for name, ops in EVERY_BUILD.items() if name in ("portable", "avx2", "avx512bw")}


def allowed_to_round(name):
    """As the engine has them, except with `dtype="float32"`."""
    return CpuOps(library=replace(EVERY_BUILD[name].library, may_round_inputs=True))
