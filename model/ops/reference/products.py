"""Products with plain matrices. Any format that can be decoded works here."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallasite.model.formats.matrix import AnyMatrix, Matrix, as_plain
from pallasite.model.formats.weight_format import MIXED
from pallasite.model.ops import mixed

EXPERT_TILE = 128  # rows that meet an expert's matrix at once


def total(parts: Float[Array, "*parts tokens outputs"]) -> Float[Array, "tokens outputs"]:
    """The product that `Ops.linear_parts` left in parts."""
    return parts.sum(0) if parts.ndim == 3 else parts


def lookup(matrix: Matrix, ids: Int[Array, "tokens"]) -> Float[Array, "tokens inputs"]:
    if matrix.format == MIXED:
        return mixed.lookup(matrix, ids, lambda part, ids: lookup(as_plain(part), ids))
    return matrix.map_rows(lambda array: array[ids]).dequantize(jnp.float32)


def product(x: Float[Array, "tokens inputs"], matrix: Matrix, dtype: str) -> Float[Array, "tokens outputs"]:
    """`x @ matrix.T` with both sides in `dtype`, summed in float32."""
    if matrix.format == MIXED:
        return mixed.product(x, matrix, lambda x, part: product(x, as_plain(part), dtype))
    if matrix.format.code_type != dtype:
        # Tied to its input, a matrix is expanded only when its turn comes, and never all of them at once.
        x, matrix = lax.optimization_barrier((x, matrix))
    return jnp.einsum(
        "ti,oi->to",
        x.astype(dtype),
        matrix.dequantize(dtype),
        precision=lax.Precision.HIGHEST if dtype == "float32" else None,
        preferred_element_type=jnp.float32,
    )


def grouped_product(
    x: Float[Array, "rows inputs"],
    matrices: AnyMatrix,
    group_sizes: Int[Array, "experts"],
    multiply: Callable[[Array, AnyMatrix], Array],
) -> Float[Array, "rows outputs"]:
    """`multiply` each run of rows by its own expert's matrix, a tile at a time. Experts must lead every array."""
    if matrices.format == MIXED:
        by_part = partial(grouped_product, group_sizes=group_sizes, multiply=multiply)
        return mixed.product(x, matrices, by_part, group_sizes=group_sizes)
    ends = jnp.cumsum(group_sizes)
    tile = min(len(x), EXPERT_TILE)
    padded = jnp.pad(x, ((0, tile), (0, 0)))

    def has_rows_left(state: tuple[Array, Array]) -> Array:
        start, _ = state
        return start < ends[-1]

    def add_tile(state: tuple[Array, Array]) -> tuple[Array, Array]:
        start, out = state
        expert = (ends <= start).sum()
        matrix = replace(jax.tree.map(lambda array: array[expert], matrices), shape=matrices.shape[1:])
        y = multiply(lax.dynamic_slice_in_dim(padded, start, tile), matrix)
        # Rows past this expert's end are written again by the next one.
        return jnp.minimum(start + tile, ends[expert]), lax.dynamic_update_slice_in_dim(out, y, start, 0)

    out = jnp.zeros((len(padded), matrices.shape[1]), jnp.float32)
    _, out = lax.while_loop(has_rows_left, add_tile, (jnp.int32(0), out))
    return out[: len(x)]
