"""Mamba-2's recurrence. A block keeps some columns of one head's state in registers, for all of a sequence's tokens."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallasite.pallas_kernels.tiles import Target
from pallasite.pallas_kernels.triton import access
from pallasite.pallas_kernels.triton.access import Ref, below, both
from pallasite.pallas_kernels.triton.recurrence import StateBatch, walk_tokens

STATE_FLOATS = 4096  # of one block: 32 registers for each thread of four warps


class Rows(NamedTuple):
    convolved: Float[Array, "tokens channels"]  # all x, all B, then all C
    projected: Float[Array, "tokens inner+channels+heads"]  # the gates come first
    steps: Float[Array, "tokens heads"]
    decays: Float[Array, "tokens heads"]


@partial(jax.jit, static_argnames=("groups", "target"))
def recur(
    rows: Rows,
    skip: Float[Array, "heads"],
    slots: Float[Array, "slots heads state head"],
    batch: StateBatch,
    *,
    groups: int,
    target: Target,
) -> tuple[Float[Array, "tokens inner"], Float[Array, "slots heads state head"]]:
    """The gated outputs of the live tokens, and the slots, updated in place."""
    _, heads, state_size, head_size = slots.shape
    inner, height = heads * head_size, pl.next_power_of_2(state_size)
    width = min(pl.next_power_of_2(head_size), max(STATE_FLOATS // height, 1))

    def kernel(_: Ref, row_refs: Rows, skip_ref: Ref, batch: StateBatch, slots_ref: Ref, out_ref: Ref) -> None:
        part, head, sequence = access.block_index(target, 3)
        row, column = jnp.arange(height)[:, None], part * width + jnp.arange(width)[None]
        is_row, is_column = below(row, state_size, height), below(column, head_size, width)
        inside = both(is_row, is_column)
        element = head * head_size + column
        b_element = inner + lax.div(head, heads // groups) * state_size + row
        own_skip = access.load(skip_ref, (head,))

        def load_state(slot: Array) -> Float[Array, "height width"]:
            return access.load(slots_ref, (slot, head, row, column), inside)

        def store_state(slot: Array, state: Float[Array, "height width"]) -> None:
            access.store(slots_ref, (slot, head, row, column), state, inside)

        def run_token(token: Array, state: Float[Array, "height width"]) -> Float[Array, "height width"]:
            x = access.load(row_refs.convolved, (token, element), is_column)
            b = access.load(row_refs.convolved, (token, b_element), is_row)
            c = access.load(row_refs.convolved, (token, b_element + groups * state_size), is_row)
            gate = access.load(row_refs.projected, (token, element), is_column)
            step = access.load(row_refs.steps, (token, head))
            state = state * access.load(row_refs.decays, (token, head)) + b * (x * step)
            y = (state * c).sum(0)[None] + x * own_skip
            access.store(out_ref, (token, element), y * gate / (1 + jnp.exp(-gate)), is_column)
            return state

        walk_tokens(batch, sequence, load_state, run_token, store_state)

    tokens = len(batch.token_slots)
    out = (jax.ShapeDtypeStruct(slots.shape, slots.dtype), jax.ShapeDtypeStruct((tokens, inner), jnp.float32))
    grid = (pl.cdiv(head_size, width), heads, min(tokens, len(batch.start_slots)))
    slots, y = access.launch(kernel, "mamba", grid, out, target, aliases={0: 0})(slots, rows, skip, batch)
    return y, slots
