"""Matrices that are not trained: the engine's own kernels multiply by them, and gradients pass through them."""

from dataclasses import dataclass, field, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from pallasite.model.formats.matrix import AnyMatrix, Matrix, PackedMatrix
from pallasite.model.formats.quantize import quantize
from pallasite.model.formats.weight_format import FLOAT32, INT8
from pallasite.model.ops.batch import ExpertBatch, RowBatch
from pallasite.model.ops.reference import Ops
from pallasite.model.ops.reference.products import grouped_product

EXPANDED_WEIGHTS = 2**21  # that the backward pass holds in float32 at a time


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Frozen:
    """The forward pass is the engine's, bit for bit. The backward pass needs a product with the transpose.

    With a `transpose` in int8, that is an integer kernel, which is three times as fast as floats on a CPU and rounds
    the gradient a little. Without one, the matrix is expanded a few rows at a time, which is exact and takes no memory.
    """

    matrix: AnyMatrix  # as `kernels` packed it
    transpose: AnyMatrix | None
    kernels: Ops = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape

    def with_transpose(self) -> Self:
        plain = self.kernels.unpack(self.matrix)
        weights = plain.dequantize(jnp.float32) if plain.format.is_quantized else plain.values
        transpose = Matrix.of(np.ascontiguousarray(np.asarray(weights).swapaxes(-1, -2)))
        return replace(self, transpose=self.kernels.pack(quantize(transpose, INT8)))


@jax.custom_vjp
def frozen_product(
    x: Float[Array, "rows inputs"], frozen: Frozen, group_sizes: Int[Array, "experts"] | None
) -> Float[Array, "rows outputs"]:
    """With `group_sizes`, each run of rows meets its own expert's matrix."""
    return _multiply(frozen.kernels, x, frozen.matrix, group_sizes)


def _forward(x: Array, frozen: Frozen, group_sizes: Array | None) -> tuple[Array, tuple[Frozen, Array | None]]:
    return _multiply(frozen.kernels, x, frozen.matrix, group_sizes), (frozen, group_sizes)


def _backward(kept: tuple[Frozen, Array | None], gradient: Float[Array, "rows outputs"]) -> tuple[Array, None, None]:
    return input_gradient(gradient, *kept), None, None


frozen_product.defvjp(_forward, _backward)


def input_gradient(
    gradient: Float[Array, "rows outputs"], frozen: Frozen, group_sizes: Int[Array, "experts"] | None
) -> Float[Array, "rows inputs"]:
    if frozen.transpose is not None:
        return _multiply(frozen.kernels, gradient, frozen.transpose, group_sizes)
    if group_sizes is None:
        return _by_expanding(frozen.kernels, gradient, frozen.matrix)
    experts, outputs, inputs = frozen.shape

    def by_one_expert(rows: Array, expert: AnyMatrix) -> Array:
        assert isinstance(expert, PackedMatrix)
        return _by_expanding(frozen.kernels, rows, replace(expert.packed, shape=(outputs, inputs)))

    seen_transposed = PackedMatrix(frozen.matrix, FLOAT32, (experts, inputs, outputs))
    return grouped_product(gradient, seen_transposed, group_sizes, by_one_expert)


def _multiply(kernels: Ops, x: Array, matrix: AnyMatrix, group_sizes: Array | None) -> Array:
    if group_sizes is None:
        return kernels.linear(x, matrix, RowBatch.of(len(x)))
    return kernels.grouped_linear(x, matrix, ExpertBatch.of(group_sizes))


def _by_expanding(
    kernels: Ops, gradient: Float[Array, "rows outputs"], matrix: AnyMatrix
) -> Float[Array, "rows inputs"]:
    """`gradient @ matrix`. Every back end can look up the rows of any format, so this serves them all."""
    outputs, inputs = matrix.shape
    blocks = -(-outputs * inputs // EXPANDED_WEIGHTS)
    size = -(-outputs // blocks)
    padded = jnp.pad(gradient, [(0, 0), (0, blocks * size - outputs)])

    def add_block(block: Int[Array, ""], total: Float[Array, "rows inputs"]) -> Float[Array, "rows inputs"]:
        weights = kernels.lookup(matrix, jnp.minimum(block * size + jnp.arange(size), outputs - 1))
        return total + lax.dynamic_slice_in_dim(padded, block * size, size, axis=1) @ weights

    return lax.fori_loop(0, blocks, add_block, jnp.zeros((len(gradient), inputs), jnp.float32))
