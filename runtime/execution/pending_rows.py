"""Where a step's two programs meet: `forward` leaves the rows whose logits are wanted, and `sample` takes them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int


class Rows(NamedTuple):
    hidden: Float[Any, "rows width"]
    slots: Int[Any, "rows"]
    positions: Int[Any, "rows"]


class PendingRows(NamedTuple):
    """It has one fixed shape, so the buckets of the two programs never multiply."""

    rows: Rows
    num_live: Int[Any, ""]
    num_taken: Int[Any, ""]

    @classmethod
    def empty(cls, capacity: int, width: int) -> "PendingRows":
        rows = Rows(np.zeros((capacity, width), np.float32), np.zeros(capacity, np.int32), np.zeros(capacity, np.int32))
        return cls(rows, num_live=np.zeros((), np.int32), num_taken=np.zeros((), np.int32))

    def refilled(self, rows: Rows, num_live: Int[Array, ""]) -> "PendingRows":
        filled = jax.tree.map(lambda old, new: lax.dynamic_update_slice_in_dim(old, new, 0, 0), self.rows, rows)
        return PendingRows(filled, num_live, num_taken=jnp.int32(0))

    def next_rows(self, count: int) -> Rows:
        return jax.tree.map(lambda column: lax.dynamic_slice_in_dim(column, self.num_taken, count), self.rows)

    def num_live_among_next(self, count: int) -> Int[Array, ""]:
        return jnp.minimum(self.num_live - self.num_taken, count)
