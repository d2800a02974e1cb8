"""The causal convolution, and the walk through a sequence's tokens that the kernels of recurrent mixers share."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallasite.pallas_kernels.tiles import Target
from pallasite.pallas_kernels.triton import access
from pallasite.pallas_kernels.triton.access import Ref, below

CHANNELS_A_BLOCK = 256


class StateBatch(NamedTuple):
    """Arrays, or inside a kernel their refs. A slot of -1 is none."""

    query_starts: Int[Any, "sequences+1"]
    start_slots: Int[Any, "sequences"]
    token_slots: Int[Any, "tokens"]


def walk_tokens(
    batch: StateBatch,
    sequence: Int[Array, ""],
    load_state: Callable[[Int[Array, ""]], Any],
    step: Callable[[Int[Array, ""], Any], Any],
    store_state: Callable[[Int[Array, ""], Any], None],
) -> None:
    """The state stays in registers from the sequence's first token to its last. Loads and stores are given a slot."""
    first, end = (access.load(batch.query_starts, (sequence + offset,)) for offset in (0, 1))

    def run_token(token: Int[Array, ""], state: Any) -> Any:
        state = step(token, state)
        slot = access.load(batch.token_slots, (token,))
        pl.when(slot >= 0)(lambda: store_state(slot, state))
        return state

    @pl.when(first < end)
    def _() -> None:
        slot = access.load(batch.start_slots, (sequence,))
        stored = load_state(jnp.maximum(slot, 0))
        lax.fori_loop(first, end, run_token, jax.tree.map(lambda part: jnp.where(slot < 0, 0.0, part), stored))


def sigmoid(x: Float[Array, "..."]) -> Float[Array, "..."]:
    return 1 / (1 + jnp.exp(-x))


@partial(jax.jit, static_argnames=("silu", "target"))
def convolve(
    x: Float[Array, "tokens columns"],
    weights: Float[Array, "channels*taps"],
    bias: Float[Array, "channels"] | None,
    slots: Float[Array, "slots taps-1 channels"],
    batch: StateBatch,
    *,
    silu: bool,
    target: Target,
) -> tuple[Float[Array, "tokens channels"], Float[Array, "slots taps-1 channels"]]:
    """A block takes some channels of one sequence. The slots are updated in place."""
    _, num_earlier, channels = slots.shape
    taps = num_earlier + 1

    def kernel(
        _: Ref, x_ref: Ref, weights_ref: Ref, bias_ref: Ref, batch: StateBatch, slots_ref: Ref, y_ref: Ref
    ) -> None:
        sequence, block = access.block_index(target, 2)
        channel = block * CHANNELS_A_BLOCK + jnp.arange(CHANNELS_A_BLOCK)
        inside = below(channel, channels, CHANNELS_A_BLOCK)
        factors = [access.load(weights_ref, (channel * taps + tap,), inside) for tap in range(taps)]
        shift = 0.0 if bias_ref is None else access.load(bias_ref, (channel,), inside)

        def load_history(slot: Array) -> list[Array]:
            return [access.load(slots_ref, (slot, row, channel), inside) for row in range(num_earlier)]

        def step(token: Array, history: list[Array]) -> list[Array]:
            window = [*history, access.load(x_ref, (token, channel), inside).astype(jnp.float32)]
            first, *rest = (factor * entry for factor, entry in zip(factors, window, strict=True))
            y = sum(rest, first) + shift
            access.store(y_ref, (token, channel), y * sigmoid(y) if silu else y, inside)
            return window[1:]

        def store_history(slot: Array, history: list[Array]) -> None:
            for row, entry in enumerate(history):
                access.store(slots_ref, (slot, row, channel), entry, inside)

        walk_tokens(batch, sequence, load_history, step, store_history)

    out = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (slots.shape, (len(x), channels))]
    grid = (len(batch.start_slots), pl.cdiv(channels, CHANNELS_A_BLOCK))
    slots, y = access.launch(kernel, "convolve", grid, out, target, aliases={0: 0})(slots, x, weights, bias, batch)
    return y, slots
