"""Mamba-2's recurrence. A block keeps some columns of one head's state in registers, for all of a sequence's tokens."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallasite.pallas_kernels.tiles import Target
from pallasite.pallas_kernels.triton import access
from pallasite.pallas_kernels.triton.access import Ref, below, both

STATE_FLOATS = 4096  # of one block: 32 registers for each thread of four warps


class Rows(NamedTuple):
    convolved: Float[Array, "tokens channels"]  # all x, all B, then all C
    projected: Float[Array, "tokens inner+channels+heads"]  # the gates come first
    steps: Float[Array, "tokens heads"]
    decays: Float[Array, "tokens heads"]


class Routes(NamedTuple):
    """Where states come from and go. A slot of -1 stands for zeros, or for a state that is not kept."""

    query_starts: Int[Array, "sequences+1"]
    start_slots: Int[Array, "sequences"]
    token_slots: Int[Array, "tokens"]


@partial(jax.jit, static_argnames=("groups", "target"))
def recur(
    rows: Rows,
    skip: Float[Array, "heads"],
    slots: Float[Array, "slots heads state head"],
    routes: Routes,
    *,
    groups: int,
    target: Target,
) -> tuple[Float[Array, "tokens inner"], Float[Array, "slots heads state head"]]:
    """The gated outputs of the live tokens, and the slots, updated in place."""
    _, heads, state_size, head_size = slots.shape
    inner, height = heads * head_size, pl.next_power_of_2(state_size)
    width = min(pl.next_power_of_2(head_size), max(STATE_FLOATS // height, 1))

    def kernel(_: Ref, row_refs: Rows, skip_ref: Ref, route_refs: Routes, slots_ref: Ref, out_ref: Ref) -> None:
        part, head, sequence = access.block_index(target, 3)
        first = access.load(route_refs.query_starts, (sequence,))
        end = access.load(route_refs.query_starts, (sequence + 1,))

        @pl.when(first < end)
        def run_sequence() -> None:
            row, column = jnp.arange(height)[:, None], part * width + jnp.arange(width)[None]
            is_row, is_column = below(row, state_size, height), below(column, head_size, width)
            inside = both(is_row, is_column)
            element = head * head_size + column
            b_element = inner + lax.div(head, heads // groups) * state_size + row
            own_skip = access.load(skip_ref, (head,))

            def run_token(token: Array, state: Float[Array, "height width"]) -> Float[Array, "height width"]:
                x = access.load(row_refs.convolved, (token, element), is_column)
                b = access.load(row_refs.convolved, (token, b_element), is_row)
                c = access.load(row_refs.convolved, (token, b_element + groups * state_size), is_row)
                gate = access.load(row_refs.projected, (token, element), is_column)
                step = access.load(row_refs.steps, (token, head))
                state = state * access.load(row_refs.decays, (token, head)) + b * (x * step)
                y = (state * c).sum(0)[None] + x * own_skip
                access.store(out_ref, (token, element), y * gate / (1 + jnp.exp(-gate)), is_column)
                slot = access.load(route_refs.token_slots, (token,))
                pl.when(slot >= 0)(lambda: access.store(slots_ref, (slot, head, row, column), state, inside))
                return state

            start_slot = access.load(route_refs.start_slots, (sequence,))
            stored = access.load(slots_ref, (jnp.maximum(start_slot, 0), head, row, column), inside)
            lax.fori_loop(first, end, run_token, jnp.where(start_slot >= 0, stored, 0.0))

    tokens = len(routes.token_slots)
    out = (jax.ShapeDtypeStruct(slots.shape, slots.dtype), jax.ShapeDtypeStruct((tokens, inner), jnp.float32))
    grid = (pl.cdiv(head_size, width), heads, min(tokens, len(routes.start_slots)))
    slots, y = access.launch(kernel, "mamba", grid, out, target, aliases={0: 0})(slots, rows, skip, routes)
    return y, slots
