"""The kernel of low_rank.h."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from pallasite.cpu_kernels.calls.buffers import floats, optional
from pallasite.cpu_kernels.library import Library


def add_low_rank(
    library: Library,
    y: Float[Array, "rows outputs"],
    x: Float[Array, "rows inputs"],
    live_rows: Int[Array, "1"],
    row_slots: Int[Array, "rows"],
    group_sizes: Int[Array, "experts"] | None,
    a: Float[Array, "matrices slots experts parts rank inputs"],
    b: Float[Array, "matrices slots experts rank outputs"],
    ranks: Int[Array, "matrices slots parts"],
    index: Int[Array, ""],
    part_sizes: Sequence[int],
) -> Float[Array, "rows outputs"]:
    call = jax.ffi.ffi_call(library.target("add_low_rank"), floats(*y.shape), input_output_aliases={0: 0})
    part_ends = np.cumsum(part_sizes, dtype=np.int32)
    return call(y, x, live_rows, row_slots, optional(group_sizes), a, b, ranks, index, part_ends=part_ends)
