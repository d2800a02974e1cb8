"""The reference ops, arranged for GPUs that the kernels do not serve, such as the T4."""

import math
import operator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from pallasite.model.formats.matrix import AnyMatrix, Matrix, as_plain
from pallasite.model.formats.weight_format import INT8, MIXED
from pallasite.model.ops import mixed
from pallasite.model.ops.reference import Ops

# With more rows than these, the float tensor cores make up for expanding the matrix.
MOST_SUMMED_ROWS, MOST_INTEGER_ROWS = 16, 64
OUTPUTS_A_THREAD = 2  # they share each activation that the thread loads
ACTIVATION_BYTES = 3  # as fine as float32, at the size of a row's largest value
SMALLEST_PEAK = 1e-30  # so that a row of zeros is not divided by zero


@dataclass(frozen=True)
class PlainGpuOps(Ops):
    def _product(self, x: Float[Array, "tokens inputs"], matrix: AnyMatrix) -> Float[Array, "tokens outputs"]:
        """For a float dot XLA writes out the whole matrix if it is quantized, or if there is only one row."""
        if matrix.format == MIXED:
            return mixed.product(x, as_plain(matrix), self._product)
        if matrix.format == INT8 and 1 < len(x) <= MOST_INTEGER_ROWS:
            return _integer_product(x.astype(self.dtype).astype(jnp.float32), as_plain(matrix))
        if len(x) <= (MOST_SUMMED_ROWS if matrix.format.is_quantized else 1):
            return _summed_product(x.astype(self.dtype), as_plain(matrix))
        return super()._product(x, matrix)


def _integer_product(x: Float[Array, "tokens inputs"], matrix: Matrix) -> Float[Array, "tokens outputs"]:
    """The codes go to the integer tensor cores as they are stored. Each activation goes as a few signed bytes."""
    peaks = jnp.maximum(jnp.abs(x).max(-1, keepdims=True), SMALLEST_PEAK)
    steps = peaks / (127 * 256 ** (ACTIVATION_BYTES - 1))
    rest, digits = jnp.round(x / steps).astype(jnp.int32), []
    for _ in range(ACTIVATION_BYTES):
        digits.append((rest + 128 & 255) - 128)
        rest = (rest - digits[-1]) >> 8
    sums = jnp.einsum("dti,oi->dto", jnp.stack(digits).astype(jnp.int8), matrix.codes, preferred_element_type=jnp.int32)
    total = sum(part.astype(jnp.float32) * 256**place for place, part in enumerate(sums))
    return total * steps * matrix.scales.astype(jnp.float32).T


def _summed_product(x: Float[Array, "tokens inputs"], matrix: Matrix) -> Float[Array, "tokens outputs"]:
    """One reduction with a sum for each row, so that one kernel reads and decodes each weight once for all of them."""
    if matrix.format.planes:  # unpacked into bytes, the codes look so small to XLA that it writes them out
        matrix = replace(matrix, codes=matrix.codes.astype(jnp.int32))
    outputs = matrix.shape[0]
    length = outputs // math.gcd(outputs, OUTPUTS_A_THREAD) if len(x) > 1 else outputs
    parts = [matrix.map_rows(operator.itemgetter(slice(at, at + length))) for at in range(0, outputs, length)]
    rows = [jnp.broadcast_to(row, (length, len(row))) for row in x.astype(jnp.float32)]
    terms = [_Scaled(part.dequantize(jnp.float32), rows) for part in parts]
    zero = _Scaled(np.float32(1), [np.float32(0)] * len(rows))
    sums = lax.reduce(terms, [zero] * len(terms), _add_scaled, dimensions=[1])
    return jnp.concatenate([jnp.stack(part.values) * part.factor for part in sums], axis=1)


class _Scaled(NamedTuple):
    """Stands for `factor` times each of `values`.

    The reduction itself multiplies, so that a weight is one operand of it. Were it a part of an operand for each row,
    XLA would reckon its decoding that many times, and rather write the weights out.
    """

    factor: Any
    values: list[Any]


def _add_scaled(lefts: list[_Scaled], rights: list[_Scaled]) -> list[_Scaled]:
    def add(left: _Scaled, right: _Scaled) -> _Scaled:
        pairs = zip(left.values, right.values, strict=True)
        return _Scaled(np.float32(1), [left.factor * a + right.factor * b for a, b in pairs])

    return list(map(add, lefts, rights))
