"""Choosing the build of the CPU kernels. One that is unproven serves only once it has matched the reference here."""

import functools
import os
from dataclasses import replace

import jax

from pallasite.cpu_kernels import library, machine
from pallasite.cpu_kernels.builds import BFLOAT16_BUILDS, UNPROVEN_BUILDS
from pallasite.model.errors import OptionError
from pallasite.model.formats.weight_format import BFLOAT16, FP8, INT8
from pallasite.model.ops.attention_types import AttentionSpec
from pallasite.model.ops.checks.attention import chunked_attention_error
from pallasite.model.ops.checks.comparing import TOLERANCES
from pallasite.model.ops.checks.products import linear_error
from pallasite.model.ops.checks.receipts import Receipt
from pallasite.model.ops.cpu.ops import CpuOps
from pallasite.model.ops.cpu.products import MOST_OUTPUTS_UNROUNDED

CHECKED_SHAPE = (MOST_OUTPUTS_UNROUNDED + 40, 200)
CHECKED_ROWS = (1, 16, 52)  # a lone sequence, a decoding step and a prompt take different kernels


def ops_on(build: str, may_round_inputs: bool) -> CpuOps:
    return CpuOps(library=replace(library.load(build, _thread_count()), may_round_inputs=may_round_inputs))


def fastest_build() -> tuple[str, list[str]]:
    """Its name, and a sentence for each faster one that was passed over."""
    reasons: list[str] = []
    for build in library.gainful_instruction_sets():
        if build not in UNPROVEN_BUILDS or not (failure := _failure(build)):
            return build, reasons
        reasons.append(f"The {build} kernels {failure}, so a slower build serves instead.")
    return "portable", reasons


def largest_error(ops: CpuOps) -> float:
    """Of the products and the attention, in which the builds differ."""
    formats = (BFLOAT16, FP8, INT8)
    errors = [linear_error(ops, format, rows, CHECKED_SHAPE) for format in formats for rows in CHECKED_ROWS]
    cache_dtype = "bfloat16" if ops.library.instruction_set in BFLOAT16_BUILDS else "float16"
    return max(*errors, chunked_attention_error(ops, AttentionSpec(9, 3, 64, 0.125), cache_dtype, chunks=(300, 7, 1)))


@functools.cache
def _failure(build: str) -> str | None:
    receipt = Receipt(build, code=[library.file_of(build)])
    if receipt.exists():
        return None
    with jax.debug_nans(False):  # the padding holds NaN on purpose
        error = largest_error(ops_on(build, may_round_inputs=True))
    if error > TOLERANCES["bfloat16"]:
        return f"disagreed with the reference (relative error {error:.2g})"
    receipt.write()
    return None


def _thread_count() -> int:
    asked = os.environ.get("PALLASITE_NUM_THREADS")
    if asked and not (asked.isdecimal() and 1 <= int(asked) <= 1024):
        raise OptionError(f"PALLASITE_NUM_THREADS is {asked!r}, but must be a whole number from 1 to 1024")
    return int(asked) if asked else machine.usable_cores()
