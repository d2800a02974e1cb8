"""Ops that JAX can differentiate, on every kind of weight that training meets."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallasite.model.formats.matrix import Matrix
from pallasite.model.ops.batch import ExpertBatch
from pallasite.model.ops.dense import DenseOps


class Adjustment(NamedTuple):
    """What may be learned for a frozen matrix: the gain of each output, and perhaps a term of low rank."""

    gains: Float[Array, "outputs"]  # zero changes nothing
    up: Float[Array, "outputs rank"] | None = None
    down: Float[Array, "rank inputs"] | None = None


class Adjusted(NamedTuple):
    matrix: Matrix
    adjustment: Adjustment


@dataclass(frozen=True)
class DifferentiableOps(DenseOps):
    """A weight is a float32 array, which can be trained; a frozen `Matrix` in any format; or an `Adjusted` one."""

    def lookup(self, matrix: Any, ids: Int[Array, "tokens"]) -> Float[Array, "tokens inputs"]:
        return super().lookup(matrix, ids) if isinstance(matrix, Matrix) else matrix[ids]

    def grouped_linear(
        self, x: Float[Array, "rows inputs"], matrices: Any, batch: ExpertBatch
    ) -> Float[Array, "rows outputs"]:
        product = _frozen_experts_product if isinstance(matrices, Matrix) else _experts_product
        return product(x, matrices, batch.group_sizes)

    def _product(self, x: Float[Array, "tokens inputs"], matrix: Any) -> Float[Array, "tokens outputs"]:
        if isinstance(matrix, Matrix):
            return _frozen_product(x, matrix)
        if not isinstance(matrix, Adjusted):
            return jnp.einsum("ti,oi->to", x, matrix)
        adjustment = matrix.adjustment
        y = _frozen_product(x, matrix.matrix) * (1 + adjustment.gains)
        if adjustment.up is None or adjustment.down is None:
            return y
        return y + x @ adjustment.down.T @ adjustment.up.T


# A frozen matrix is expanded again in the backward pass, which would otherwise keep all of them in float32.
_recomputed = partial(jax.checkpoint, prevent_cse=False)


@jax.jit
@_recomputed
def _frozen_product(x: Float[Array, "tokens inputs"], matrix: Matrix) -> Float[Array, "tokens outputs"]:
    return jnp.einsum("ti,oi->to", x, matrix.dequantize(jnp.float32))


def _experts_product(
    x: Float[Array, "rows inputs"], weights: Float[Array, "experts outputs inputs"], group_sizes: Int[Array, "experts"]
) -> Float[Array, "rows outputs"]:
    return lax.ragged_dot(x, weights.swapaxes(1, 2), group_sizes)


@jax.jit
@_recomputed
def _frozen_experts_product(
    x: Float[Array, "rows inputs"], matrices: Matrix, group_sizes: Int[Array, "experts"]
) -> Float[Array, "rows outputs"]:
    return _experts_product(x, matrices.dequantize(jnp.float32), group_sizes)
