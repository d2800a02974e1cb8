"""What all recurrent mixers share: the causal convolution, and running a recurrence over a flat batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallasite.model.ops.batch import FlatBatch
from pallasite.model.ops.state_types import NO_SLOT

# From a state and one token's row of each input, to the next state and the token's output.
Recurrence = Callable[[Float[Array, "*shape"], Any], tuple[Float[Array, "*shape"], Float[Array, "*outputs"]]]


def convolve(
    x: Float[Array, "tokens channels"],
    weights: Float[Array, "channels*taps"],
    slots: Float[Array, "slots taps-1 channels"],
    batch: FlatBatch,
) -> tuple[Float[Array, "tokens channels"], Float[Array, "slots taps-1 channels"]]:
    assert batch.start_slots is not None and batch.token_slots is not None
    num_slots, num_earlier, _ = slots.shape
    histories = jnp.where(batch.start_slots[:, None, None] == NO_SLOT, 0, slots[batch.start_slots])
    rows = jnp.arange(len(x))[:, None] + jnp.arange(-num_earlier, 1)
    places_in_chunk = rows - batch.query_starts[batch.sequence_ids, None]
    from_history = histories[batch.sequence_ids[:, None], num_earlier + places_in_chunk]
    windows = jnp.where(places_in_chunk[..., None] < 0, from_history, x[rows])

    targets = jnp.where(batch.token_slots == NO_SLOT, num_slots, batch.token_slots)  # past the last slot is dropped
    kept = windows[:, 1:]
    if len(x) == 1:  # XLA's CPU back end turns a one-row scatter into a copy of the pool
        targets, kept = jnp.append(targets, num_slots), kept.repeat(2, axis=0)
    return weigh_taps(windows, weights), slots.at[targets].set(kept, mode="drop")


def weigh_taps(
    windows: Float[Array, "*tokens taps channels"], weights: Float[Array, "channels*taps"]
) -> Float[Array, "*tokens channels"]:
    return (windows * weights.reshape(windows.shape[-1], -1).T).sum(-2)


def recur(
    step: Recurrence, rows: Any, slots: Float[Array, "slots *shape"], batch: FlatBatch
) -> tuple[Float[Array, "tokens *outputs"], Float[Array, "slots *shape"]]:
    """Token by token. Each array in `rows` has a row for each token."""
    start_slots, token_slots = batch.start_slots, batch.token_slots
    assert start_slots is not None and token_slots is not None

    def row_of(token: Int[Array, ""] | int) -> Any:
        return jax.tree.map(lambda array: array[token], rows)

    def run_token(token: Int[Array, ""], carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        state, outputs, slots = carry
        state, output = step(state, row_of(token))
        # A loop of one turn or none, because XLA copies the pool into and out of a conditional.
        is_kept = (token_slots[token] != NO_SLOT).astype(jnp.int32)
        slots = lax.fori_loop(0, is_kept, lambda _, slots: slots.at[token_slots[token]].set(state), slots)
        return state, outputs.at[token].set(output), slots

    def run_sequence(sequence: Int[Array, ""], carry: tuple[Array, Array]) -> tuple[Array, Array]:
        outputs, slots = carry
        state = jnp.where(start_slots[sequence] == NO_SLOT, 0, slots[start_slots[sequence]])
        first, end = query_starts[sequence], query_starts[sequence + 1]
        _, outputs, slots = lax.fori_loop(first, end, run_token, (state, outputs, slots))
        return outputs, slots

    query_starts = batch.query_starts
    _, output = jax.eval_shape(step, slots[0], row_of(0))
    outputs = jnp.zeros((len(token_slots), *output.shape), output.dtype)
    num_live_sequences = (jnp.diff(query_starts) > 0).sum()
    return lax.fori_loop(0, num_live_sequences, run_sequence, (outputs, slots))
