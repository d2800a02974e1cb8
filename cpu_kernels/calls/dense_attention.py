"""The kernels of dense_attention.h, as one function that JAX can differentiate."""

from functools import partial

import jax
from jaxtyping import Array, Float, Int

from pallasite.cpu_kernels.calls.buffers import floats
from pallasite.cpu_kernels.library import Library


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def dense_attention(
    library: Library,
    queries: Float[Array, "tokens heads head"],
    keys: Float[Array, "tokens kv_heads head"],
    values: Float[Array, "tokens kv_heads head"],
    first_visible: Int[Array, "tokens"],
) -> Float[Array, "tokens heads head"]:
    """The queries are already scaled. Each sees the tokens from its `first_visible` to its own."""
    call = jax.ffi.ffi_call(library.target("dense_attention"), floats(*queries.shape))
    return call(queries, keys, values, first_visible)


def _forward(library: Library, *inputs: Array) -> tuple[Array, tuple[Array, ...]]:
    return dense_attention(library, *inputs), inputs


def _backward(library: Library, inputs: tuple[Array, ...], gradient: Array) -> tuple[Array, Array, Array, None]:
    _, keys, _, _ = inputs
    tokens, kv_heads, head_size = keys.shape
    call = jax.ffi.ffi_call(library.target("dense_attention_backward"), [floats(*gradient.shape)] * 3)
    of_queries, *by_query_head = call(*inputs, gradient)
    of_keys, of_values = (each.reshape(tokens, kv_heads, -1, head_size).sum(2) for each in by_query_head)
    return of_queries, of_keys, of_values, None


dense_attention.defvjp(_forward, _backward)
