"""The kernels of recurrence.h."""

from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float, Int

from pallasite.cpu_kernels.calls.buffers import floats, optional
from pallasite.cpu_kernels.library import Library


class StateBatch(NamedTuple):
    """As in recurrence.h."""

    query_starts: Int[Any, "sequences+1"]
    start_slots: Int[Any, "sequences"]
    token_slots: Int[Any, "tokens"]


def call_with_slots(
    library: Library,
    kernel: str,
    inputs: list[Any],
    batch: StateBatch,
    slots: Float[Array, "slots *shape"],
    num_outputs: int,
    **attributes: Any,
) -> tuple[Float[Array, "tokens outputs"], Float[Array, "slots *shape"]]:
    """A handler takes its inputs, the batch and the slots. It gives a row for each token, and the slots, in place."""
    arguments = [*inputs, *batch, slots]
    results = [floats(len(batch.token_slots), num_outputs), floats(*slots.shape)]
    call = jax.ffi.ffi_call(library.target(kernel), results, input_output_aliases={len(arguments) - 1: 1})
    y, slots = call(*arguments, **attributes)
    return y, slots


def convolve(
    library: Library,
    x: Float[Array, "tokens columns"],
    weights: Float[Array, "channels*taps"],
    bias: Float[Array, "channels"] | None,
    silu: bool,
    slots: Float[Array, "slots taps-1 channels"],
    batch: StateBatch,
) -> tuple[Float[Array, "tokens channels"], Float[Array, "slots taps-1 channels"]]:
    return call_with_slots(library, "convolve", [x, weights, optional(bias)], batch, slots, slots.shape[2], silu=silu)
