"""The error of the norms."""

import jax
import jax.numpy as jnp
import numpy as np

from pallasite.model.ops.batch import RowBatch
from pallasite.model.ops.checks.comparing import host_device, row_error
from pallasite.model.ops.reference import Ops


def norm_error(ops: Ops, width: int = 200, centered: bool = False) -> float:
    """Of the norm alone, and after adding two partial sums."""
    rng = np.random.default_rng(width)
    scale, bias = rng.normal(1, 1, (2, width)).astype(np.float32)
    x, *parts = rng.normal(1, 1, (3, 3, width)).astype(np.float32)

    def run(ops: Ops, x: jax.Array, parts: jax.Array, scale: jax.Array, bias: jax.Array | None) -> jax.Array:
        rest = (scale, bias, 1e-5, centered, RowBatch.of(3))
        return jnp.stack([ops.norm(x, *rest), *ops.add_norm(x, parts, *rest)], dtype=jnp.float32)

    inputs = (x, np.array(parts), scale, bias if centered else None)
    got = jax.jit(run, static_argnums=0)(ops, *inputs)
    with jax.default_device(host_device()):
        return row_error(got, jax.jit(run, static_argnums=0)(Ops(), *inputs))
