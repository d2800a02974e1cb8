"""The kernels of rowwise.h."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pallasite.cpu_kernels.calls.buffers import floats, optional
from pallasite.cpu_kernels.library import Library

NONLINEARITIES = ("silu", "gelu", "gelu_tanh", "sigmoid")  # in the order of rowwise.h's `Nonlinearity`


def norm(
    library: Library,
    x: Float[Array, "rows *parts width"],
    live_rows: Int[Array, "1"],
    scale: Float[Array, "*parts width"],
    bias: Float[Array, "*parts width"] | None,
    eps: float,
    centered: bool,
) -> Float[Array, "rows *parts width"]:
    call = jax.ffi.ffi_call(library.target("norm"), floats(*x.shape))
    return call(x, live_rows, scale, optional(bias), eps=np.float32(eps), centered=centered)


def add_norm(
    library: Library,
    x: Float[Array, "rows width"],
    update: Float[Array, "rows width"],
    live_rows: Int[Array, "1"],
    scale: Float[Array, "width"],
    bias: Float[Array, "width"] | None,
    eps: float,
    centered: bool,
) -> tuple[Float[Array, "rows width"], Float[Array, "rows width"]]:
    call = jax.ffi.ffi_call(library.target("add_norm"), [floats(*x.shape)] * 2, input_output_aliases={0: 0})
    added, normed = call(x, update, live_rows, scale, optional(bias), eps=np.float32(eps), centered=centered)
    return added, normed


def activate(
    library: Library, x: Float[Array, "rows inputs"], live_rows: Int[Array, "1"], function: str, gated: bool
) -> Float[Array, "rows outputs"]:
    rows, inputs = x.shape
    call = jax.ffi.ffi_call(library.target("activate"), floats(rows, inputs // 2 if gated else inputs))
    return call(x, live_rows, function=np.int32(NONLINEARITIES.index(function)))


@partial(jax.custom_vjp, nondiff_argnums=(0, 2, 3))
def differentiable_activate(
    library: Library, x: Float[Array, "rows inputs"], function: str, gated: bool
) -> Float[Array, "rows outputs"]:
    return activate(library, x, jnp.array([len(x)], np.int32), function, gated)


def _activate_forward(library: Library, x: Array, function: str, gated: bool) -> tuple[Array, Array]:
    return differentiable_activate(library, x, function, gated), x


def _activate_backward(library: Library, function: str, gated: bool, x: Array, gradient: Array) -> tuple[Array]:
    call = jax.ffi.ffi_call(library.target("activate_backward"), floats(*x.shape))
    return (call(x, gradient, function=np.int32(NONLINEARITIES.index(function))),)


differentiable_activate.defvjp(_activate_forward, _activate_backward)
