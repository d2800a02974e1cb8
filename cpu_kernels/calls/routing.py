"""The kernels of routing.h."""

import jax
from jaxtyping import Array, Float32, Int, Int32

from pallasite.cpu_kernels.calls.buffers import floats, integers
from pallasite.cpu_kernels.library import Library


def top_k(
    library: Library, scores: Float32[Array, "tokens *groups width"], live_rows: Int[Array, "1"], k: int
) -> tuple[Float32[Array, "tokens *groups k"], Int32[Array, "tokens *groups k"]]:
    shape = *scores.shape[:-1], k
    largest, places = jax.ffi.ffi_call(library.target("top_k"), [floats(*shape), integers(*shape)])(scores, live_rows)
    return largest, places


def sort_choices(
    library: Library, chosen: Int32[Array, "tokens active"], live_rows: Int[Array, "1"], num_experts: int
) -> tuple[Int32[Array, "rows"], Int32[Array, "tokens active"], Int32[Array, "experts"]]:
    results = [integers(chosen.size), integers(*chosen.shape), integers(num_experts)]
    order, rows, group_sizes = jax.ffi.ffi_call(library.target("sort_choices"), results)(chosen, live_rows)
    return order, rows, group_sizes
