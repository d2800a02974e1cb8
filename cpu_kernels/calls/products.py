"""The kernels of matmul.h."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from pallasite.cpu_kernels.calls.buffers import floats, optional
from pallasite.cpu_kernels.library import Library

INPUT_GROUP = 32  # the codes of a row are padded to a multiple of so many inputs


class KernelFormat(NamedTuple):
    """How the kernel for one weight format is asked for, and how it wants its codes."""

    number: int  # in matmul.h's `WeightFormat`
    word_bytes: int  # of one output's codes, which a lane loads at once


KERNEL_FORMATS = {
    "float32": KernelFormat(number=0, word_bytes=4),
    "bfloat16": KernelFormat(number=1, word_bytes=4),
    "float16": KernelFormat(number=2, word_bytes=2),
    "int8": KernelFormat(number=3, word_bytes=4),
    "int4": KernelFormat(number=4, word_bytes=4),
    "fp8": KernelFormat(number=5, word_bytes=1),
}


def matmul(
    library: Library,
    x: Float[Array, "rows inputs"],
    live_rows: Int[Array, "1"],
    panels: UInt8[Array, "panels bytes"],
    bias: Float[Array, "outputs"] | None,
    format: KernelFormat,
    outputs: int,
) -> Float[Array, "rows outputs"]:
    call = jax.ffi.ffi_call(library.target("matmul"), floats(len(x), outputs))
    return call(x, live_rows, panels, optional(bias), format=np.int32(format.number))


def grouped_matmul(
    library: Library,
    x: Float[Array, "rows inputs"],
    group_sizes: Int[Array, "experts"],
    panels: UInt8[Array, "experts panels bytes"],
    format: KernelFormat,
    outputs: int,
) -> Float[Array, "rows outputs"]:
    call = jax.ffi.ffi_call(library.target("grouped_matmul"), floats(len(x), outputs))
    return call(x, group_sizes, panels, format=np.int32(format.number))
