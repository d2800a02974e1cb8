"""The kernels of trained_term.h. A term adds `scale * x @ a.T @ b.T` to the outputs from `start` on."""

import jax
import numpy as np
from jaxtyping import Array, Float

from pallasite.cpu_kernels.calls.buffers import floats
from pallasite.cpu_kernels.library import Library

Factors = tuple[Float[Array, "rank inputs"], Float[Array, "own_outputs rank"]]


def add_term(
    library: Library,
    y: Float[Array, "rows outputs"],
    x: Float[Array, "rows inputs"],
    factors: Factors,
    scale: float,
    start: int,
) -> tuple[Float[Array, "rows outputs"], Float[Array, "rows rank"]]:
    """`y` with the term, and `x @ a.T`, which the backward pass needs."""
    a, b = factors
    results = [floats(*y.shape), floats(len(x), len(a))]
    call = jax.ffi.ffi_call(library.target("add_trained_term"), results, input_output_aliases={0: 0})
    y, narrow = call(y, x, a, b, scale=np.float32(scale), start=np.int32(start))
    return y, narrow


def term_backward(
    library: Library,
    of_y: Float[Array, "rows outputs"],
    of_x: Float[Array, "rows inputs"],
    x: Float[Array, "rows inputs"],
    narrow: Float[Array, "rows rank"],
    factors: Factors,
    scale: float,
    start: int,
) -> tuple[Float[Array, "rows inputs"], Factors]:
    """`of_x` with the term's share of it, and the gradients of the factors."""
    a, b = factors
    results = [floats(*each.shape) for each in (x, a, b)]
    call = jax.ffi.ffi_call(library.target("trained_term_backward"), results, input_output_aliases={0: 0})
    of_x, of_a, of_b = call(of_x, x, a, b, narrow, of_y, scale=np.float32(scale), start=np.int32(start))
    return of_x, (of_a, of_b)
