"""The ops on a `MixedMatrix`, for any back end: each is handed its own op, and runs it on every part."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallasite.model.formats.matrix import AnyMatrix, Matrix, MixedMatrix, PackedMatrix, Part
from pallasite.model.formats.weight_format import MIXED
from pallasite.sharding.collectives import TensorAxis

Multiply = Callable[[Array, AnyMatrix], Array]


def parts(matrix: AnyMatrix) -> tuple[Part, ...]:
    return matrix.parts if isinstance(matrix, MixedMatrix) else matrix.packed  # type: ignore[union-attr]


def pack(matrix: Matrix, pack_part: Callable[[Matrix], AnyMatrix]) -> PackedMatrix:
    packed = [replace(part, matrix=pack_part(part.matrix), order=jax.device_put(part.order)) for part in parts(matrix)]
    return PackedMatrix(tuple(packed), MIXED, matrix.shape)


def unpack(matrix: AnyMatrix, unpack_part: Callable[[AnyMatrix], Matrix]) -> Matrix:
    return MixedMatrix.of_parts([replace(part, matrix=unpack_part(part.matrix)) for part in parts(matrix)])


def packed_bytes(matrix: Matrix, bytes_of_part: Callable[[Matrix], int]) -> int:
    orders = sum(4 * part.order.size for part in parts(matrix) if part.order is not None)
    return orders + sum(bytes_of_part(part.matrix) for part in parts(matrix))


def lookup(
    matrix: AnyMatrix, ids: Int[Array, "tokens"], lookup_part: Callable[[AnyMatrix, Array], Array]
) -> Float[Array, "tokens inputs"]:
    found, first = jnp.zeros((len(ids), matrix.shape[-1]), jnp.float32), 0
    for part in parts(matrix):
        outputs = part.matrix.shape[0]
        rows = lookup_part(part.matrix, jnp.clip(ids - first, 0, outputs - 1))
        rows = rows if part.order is None else rows[:, jnp.argsort(part.order)]
        found = jnp.where((ids >= first)[:, None], rows, found)
        first += outputs
    return found


def product(
    x: Float[Array, "rows inputs"],
    matrix: AnyMatrix,
    multiply: Multiply,
    bias: Float[Array, "outputs"] | None = None,
    group_sizes: Int[Array, "experts"] | None = None,
) -> Float[Array, "rows outputs"]:
    """Of one matrix, or, given the `group_sizes` of runs of rows, of experts."""
    y = jnp.concatenate([multiply(_in_order(x, part, group_sizes), part.matrix) for part in parts(matrix)], -1)
    return y if bias is None else y + bias


def _in_order(
    x: Float[Array, "rows inputs"], part: Part, group_sizes: Int[Array, "experts"] | None
) -> Float[Array, "rows inputs"]:
    if part.order is None:
        return x
    whole = TensorAxis(part.shards).gather(x)
    if group_sizes is None:
        return jnp.take(whole, part.order, 1, mode="clip")
    return jnp.take_along_axis(whole, jnp.repeat(part.order, group_sizes, 0, total_repeat_length=len(x)), 1)
