"""The reference ops, arranged for XLA's CPU back end, which would otherwise expand every matrix in memory each step."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from pallasite.model.formats.matrix import AnyMatrix, Matrix, PackedMatrix, as_packed
from pallasite.model.formats.weight_format import BFLOAT16, FLOAT32, MIXED
from pallasite.model.ops import mixed
from pallasite.model.ops.attention_types import KVPages, KVShape
from pallasite.model.ops.reference import Ops, products

BLOCK_BYTES = 512 << 10  # of expanded weights: they stay in the cache until they are multiplied
# XLA widens a whole array of these types before it takes a slice, so it is shown only their bits.
BITS_OF_CODE_TYPE = {"bfloat16": np.uint16, "float8_e4m3fn": np.uint8}


@dataclass(frozen=True)
class PlainCpuOps(Ops):
    """A packed matrix holds the plain layout's arrays by name, with some codes as their bits."""

    def pack(self, matrix: Matrix) -> PackedMatrix:
        if matrix.format == MIXED:
            return mixed.pack(matrix, self.pack)
        arrays = matrix.arrays
        if bits := BITS_OF_CODE_TYPE.get(matrix.format.code_type):
            arrays["codes"] = np.asarray(matrix.codes).view(bits)
        return PackedMatrix(jax.device_put(arrays), matrix.format, matrix.shape)

    def unpack(self, matrix: AnyMatrix) -> Matrix:
        if matrix.format == MIXED:
            return mixed.unpack(matrix, self.unpack)
        return _plain(as_packed(matrix).packed, matrix)

    def lookup(self, matrix: AnyMatrix, ids: Int[Array, "tokens"]) -> Float[Array, "tokens inputs"]:
        if matrix.format == MIXED:
            return mixed.lookup(matrix, ids, self.lookup)
        return _expand_rows(as_packed(matrix), lambda array: array[ids])

    def _product(self, x: Float[Array, "tokens inputs"], matrix: AnyMatrix) -> Float[Array, "tokens outputs"]:
        if matrix.format == MIXED:
            return mixed.product(x, matrix, self._product)
        outputs, inputs = matrix.shape
        rows_in_cache = BLOCK_BYTES // (4 * inputs)
        size = outputs if matrix.format == FLOAT32 else min(outputs, max(rows_in_cache, 2 * len(x)))

        def fill(block: Int[Array, ""], y: Float[Array, "tokens outputs"]) -> Float[Array, "tokens outputs"]:
            start = jnp.minimum(block * size, outputs - size)
            weights = _expand_rows(as_packed(matrix), lambda array: lax.dynamic_slice_in_dim(array, start, size))
            return lax.dynamic_update_slice_in_dim(y, products.product(x, Matrix.of(weights), self.dtype), start, 1)

        return lax.fori_loop(0, -(-outputs // size), fill, jnp.zeros((len(x), outputs), jnp.float32))

    def new_pages(self, count: int, shape: KVShape, cache_dtype: str) -> KVPages:
        if cache_dtype != "fp8":
            return super().new_pages(count, shape, cache_dtype)
        pages = super().new_pages(count, shape, "int8")
        return pages._replace(keys=pages.keys.view(np.uint8), values=pages.values.view(np.uint8))


def _expand_rows(matrix: PackedMatrix, select: Callable[[Array], Array]) -> Float[Array, "rows inputs"]:
    rows = jax.tree.map(select, matrix.packed)
    if matrix.format == BFLOAT16:
        return lax.bitcast_convert_type(rows["codes"].astype(jnp.uint32) << 16, jnp.float32)
    return _plain(rows, matrix).dequantize(jnp.float32)


def _plain(arrays: dict[str, Array], matrix: AnyMatrix) -> Matrix:
    """The plain matrix of some or all of the rows of a packed one."""
    codes = arrays["codes"].view(matrix.format.item_type)
    return Matrix.from_arrays(arrays | {"codes": codes}, matrix.format, matrix.shape[-1])
