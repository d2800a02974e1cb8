"""Rows of a table whose vocabulary is shared out between devices."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallasite.model.formats.matrix import AnyMatrix
from pallasite.model.ops.reference import Ops


def look_up(ops: Ops, table: AnyMatrix, token_ids: Int[Array, "tokens"]) -> Float[Array, "tokens columns"]:
    if ops.axis.size == 1:
        return ops.lookup(table, token_ids)
    # Each device holds a run of the vocabulary, and adds zeros for the tokens outside it.
    held_rows = table.shape[0]
    rows = token_ids - ops.axis.index() * held_rows
    is_held = (rows >= 0) & (rows < held_rows)
    found = ops.lookup(table, jnp.where(is_held, rows, 0))
    return ops.axis.sum(jnp.where(is_held[:, None], found, 0))
