"""The value that tells an op what its rows are. Whatever varies by row or by sequence is a field here.

Every batch is padded to a bucket. Rows from `live_rows` on are padding: they may hold, and yield, anything.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int


class FlatBatch(NamedTuple):
    """The tokens of many sequences, laid end to end. Padding tokens and empty sequences follow the live ones."""

    positions: Int[Array, "tokens"]
    sequence_ids: Int[Array, "tokens"]  # 0 for padding
    token_pages: Int[Array, "tokens"]  # the page that takes each token's key and value; -1 for padding
    query_starts: Int[Array, "sequences+1"]  # sequence s owns rows query_starts[s] to query_starts[s + 1]
    context_lengths: Int[Array, "sequences"]  # this step's tokens included
    # Entries past the context or wholly behind the window are valid ids of pages that hold anything, even NaN.
    page_table: Int[Array, "sequences max_pages"]
    # Only for models with a recurrent state. A slot that one sequence writes, no other reads or writes in that step,
    # and no two tokens write the same; but a token may overwrite the slot that its own sequence started from.
    start_slots: Int[Array, "sequences"] | None = None  # the state before each sequence's first token; -1 for zeros
    token_slots: Int[Array, "tokens"] | None = None  # the slot that takes the state after each token; -1 for none
    adapter_slots: Int[Array, "tokens"] | None = None  # in an engine that serves adapters; -1 for none

    @property
    def live_rows(self) -> Int[Array, "1"]:
        return self.query_starts[-1:]


class RowBatch(NamedTuple):
    """Rows that stand alone, such as those whose logits are wanted."""

    live_rows: Int[Array, "1"]
    adapter_slots: Int[Array, "rows"] | None = None

    @classmethod
    def of(cls, live_rows: Int[Array, ""] | int) -> "RowBatch":
        return cls(jnp.array([live_rows], jnp.int32))


class WantedRows(NamedTuple):
    """Some rows of a flat batch, to be moved to its front. The others become padding."""

    rows: Int[Array, "tokens"]
    num_live: Int[Array, ""]

    def take(self, array: Float[Array, "*parts tokens width"]) -> Float[Array, "*parts tokens width"]:
        return array[..., self.rows, :]

    def of(self, batch: FlatBatch) -> RowBatch:
        return RowBatch(self.num_live[None], None if batch.adapter_slots is None else batch.adapter_slots[self.rows])


class SortedChoices(NamedTuple):
    """Every token's choices of experts as rows, in a stable order by expert. Those of padding come last."""

    order: Int[Array, "rows"]  # which choice each row is, counted through all the tokens
    rows: Int[Array, "tokens active"]  # where each choice went
    group_sizes: Int[Array, "experts"]  # how many live rows each expert has


class ExpertBatch(NamedTuple):
    """A row for each expert that each token chose, sorted by expert."""

    live_rows: Int[Array, "1"]
    group_sizes: Int[Array, "experts"]  # how many rows each expert has
    adapter_slots: Int[Array, "rows"] | None = None

    @classmethod
    def of(cls, group_sizes: Int[Array, "experts"]) -> "ExpertBatch":
        return cls(group_sizes.sum(keepdims=True, dtype=group_sizes.dtype), group_sizes)


Batch = FlatBatch | RowBatch | ExpertBatch
