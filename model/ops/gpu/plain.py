"""The reference ops, arranged for GPUs that are too old for the kernels, such as the T4."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Float

from pallasite.model.formats.matrix import AnyMatrix, as_plain
from pallasite.model.formats.weight_format import MIXED
from pallasite.model.ops.reference import Ops


@dataclass(frozen=True)
class PlainGpuOps(Ops):
    def _product(self, x: Float[Array, "tokens inputs"], matrix: AnyMatrix) -> Float[Array, "tokens outputs"]:
        if len(x) > 1 or matrix.format == MIXED:
            return super()._product(x, matrix)
        # For a dot with one row XLA writes out the whole matrix in float32. A sum reads it once, as it is stored.
        weights = as_plain(matrix).dequantize(jnp.float32)
        return (weights * x.astype(self.dtype).astype(jnp.float32)).sum(-1)[None]
