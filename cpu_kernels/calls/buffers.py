"""The arguments and results of an FFI call."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pallasite.cpu_kernels.library import Library


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def integers(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def optional(array: Array | None) -> Array | np.ndarray:
    """A handler takes an array with no elements for an argument that is absent."""
    return np.zeros(0, np.float32) if array is None else array


@jax.jit(static_argnums=(0, 1, 2, 3))
def allocate(library: Library, shape: tuple[int, ...], dtype: type, fills_in_order: bool) -> Array:
    """An array that holds anything, and takes no memory until it is written.

    One that fills from its start gets huge pages, on which scattered writes would waste memory.
    """
    call = jax.ffi.ffi_call(library.target("allocate"), jax.ShapeDtypeStruct(shape, dtype))
    return call(fills_in_order=fills_in_order)
