"""The kernels of matmul.h."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from pallasite.cpu_kernels.calls.buffers import floats, optional
from pallasite.cpu_kernels.calls.rowwise import NONLINEARITIES
from pallasite.cpu_kernels.library import Library

INPUT_GROUP = 32  # the codes of a row are padded to a multiple of so many inputs


class Kernel(NamedTuple):
    """How a kernel is asked for, and how it wants its codes."""

    number: int  # in matmul.h's `WeightFormat`
    word_bytes: int  # of one output's codes, which a lane loads at once


KERNELS_OF_ONE_FORMAT = {
    "float32": Kernel(number=0, word_bytes=4),
    "bfloat16": Kernel(number=1, word_bytes=4),
    "float16": Kernel(number=2, word_bytes=2),
    "int8": Kernel(number=3, word_bytes=4),
    "int4": Kernel(number=4, word_bytes=4),
    "fp8": Kernel(number=5, word_bytes=2),
}
SCALED_INTEGERS = Kernel(number=6, word_bytes=4)
SCALED_INTEGER_LEVELS = Kernel(number=7, word_bytes=4)
SCALED_FP8 = Kernel(number=8, word_bytes=2)
SCALED_FLOAT_LEVELS = Kernel(number=9, word_bytes=4)

NUMBER_TYPES = (None, "float32", "bfloat16", "float16", "int8", "uint8", "e4m3", "e8m0")  # as matmul.h's `NumberType`
WHOLE_ROW = 1 << 30  # as the size of a group or a block


class Scheme(NamedTuple):
    """See matmul.h."""

    zeros_at: int
    block_scales_at: int
    block_zeros_at: int
    codes_at: int
    code_bits: int
    center: int
    group_size: int
    block_size: int
    scale_type: int
    zero_type: int
    block_type: int
    zeros_are_minimums: bool
    step: float

    @property
    def words(self) -> Int[np.ndarray, "fields"]:
        *integers, step = self
        return np.array([*integers, np.float32(step).view(np.int32)], np.int32)


class KernelFormat(NamedTuple):
    kernel: Kernel
    scheme: Scheme
    levels: tuple[float, ...]
    may_round_inputs: bool

    @property
    def attributes(self) -> dict[str, Any]:
        return {
            "format": np.int32(self.kernel.number),
            "scheme": self.scheme.words,
            "levels": np.array(self.levels, np.float32),
            "may_round_inputs": np.bool_(self.may_round_inputs),
        }


def matmul(
    library: Library,
    x: Float[Array, "rows inputs"],
    live_rows: Int[Array, "1"],
    panels: UInt8[Array, "panels bytes"],
    bias: Float[Array, "outputs"] | None,
    format: KernelFormat,
    outputs: int,
    function: str | None = None,
    gated: bool = False,
) -> Float[Array, "rows _outputs"]:
    """With `function`, the results are activated. Each half of gated outputs must be whole panels."""
    call = jax.ffi.ffi_call(library.target("matmul"), floats(len(x), outputs // 2 if gated else outputs))
    activation = np.int32(NONLINEARITIES.index(function) if function else -1)
    return call(x, live_rows, panels, optional(bias), **format.attributes, activation=activation, gated=gated)


def grouped_matmul(
    library: Library,
    x: Float[Array, "rows inputs"],
    group_sizes: Int[Array, "experts"],
    panels: UInt8[Array, "experts panels bytes"],
    format: KernelFormat,
    outputs: int,
) -> Float[Array, "rows outputs"]:
    call = jax.ffi.ffi_call(library.target("grouped_matmul"), floats(len(x), outputs))
    return call(x, group_sizes, panels, **format.attributes)
