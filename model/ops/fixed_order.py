"""Arithmetic whose bits do not depend on the bucket, for the parts of a step that run in plain XLA.

XLA orders a reduction, and rounds an exponential, by the shape of the loop that it ends up in.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

WHOLE_VECTORS = 64  # elements; a multiple of every processor's unrolled vector loop


def exp(x: Float[Array, "rows terms"]) -> Float[Array, "rows terms"]:
    """On a CPU, XLA rounds the exponentials of a short or fused loop differently, so they get whole vectors alone."""

    def in_whole_vectors(x: Float[Array, "rows terms"]) -> Float[Array, "rows terms"]:
        padded = lax.optimization_barrier(jnp.pad(x.ravel(), (0, -x.size % WHOLE_VECTORS)))
        return lax.optimization_barrier(jnp.exp(padded))[: x.size].reshape(x.shape)

    return lax.platform_dependent(x, cpu=in_whole_vectors, default=jnp.exp)


def sigmoid(x: Float[Array, "rows terms"]) -> Float[Array, "rows terms"]:
    is_positive = x >= 0
    odds = exp(jnp.where(is_positive, -x, x))  # at most one, so that neither it nor its gradient overflows
    return jnp.where(is_positive, 1, odds) / (1 + odds)


def row_sums(x: Float[Array, "rows terms"]) -> Float[Array, "rows 1"]:
    """Written out as a tree of additions."""
    while x.shape[1] > 1:
        left, right = jnp.split(jnp.pad(x, ((0, 0), (0, x.shape[1] % 2))), 2, axis=1)
        x = left + right
    return x
