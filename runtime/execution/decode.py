"""A few sequences' decoding steps on the CPU kernels, as one program that runs for as long as the host feeds it.

Calling a step's two programs takes JAX over a millisecond, on a core that the kernels need. The host still plans each
step. It queues a lone sequence's a few at a time, and then sleeps until the last of them begins or a token needs it.
"""

import time
from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from pallasite.cpu_kernels.calls.feed import Address, Feed, FeedResult, exchange
from pallasite.cpu_kernels.library import Library
from pallasite.model.ops.attention_types import KVPages
from pallasite.runtime.execution.forward import Carry, ForwardResult, ForwardState
from pallasite.runtime.execution.pending_rows import PendingRows
from pallasite.runtime.execution.sample import SampleResult
from pallasite.runtime.execution.step_input import bucket_of
from pallasite.runtime.sampling.results import NOT_FINITE, ROW
from pallasite.runtime.sampling.rows import SamplerRows

MIN_LAYERS = 12  # with fewer, a call has too few arrays to repay the compiling of one more program
MAX_ROWS = 16  # the calls are too small a part of a larger step to repay it
MAX_SECONDS = 0.5  # for which a call takes steps, since other threads' JAX programs may have to wait for its end
PATIENCE_MILLISECONDS = 200  # between looks for Ctrl-C or a failed program; longer than the queued steps take

# The weights push Python's code out of the caches, so a step costs the host several times less right after another.
MAX_STEPS_AT_ONCE = 6
MAX_BYTES_AT_ONCE = 1_500_000_000  # of weights to read, since a new request may wait behind those steps


def steps_at_once(weight_bytes: int) -> int:
    return min(max(MAX_BYTES_AT_ONCE // weight_bytes, 1), MAX_STEPS_AT_ONCE)


class DecodeResult(NamedTuple):
    pool: list[KVPages]
    state: ForwardState
    goes_on: Bool[Array, ""]  # false by the end; never donated, so the host can ask it whether the program has ended


@dataclass(frozen=True)
class DecodePass:
    forward: Callable[..., ForwardResult]
    sample: Callable[..., SampleResult]  # for as many rows as `forward` has tokens
    library: Library

    def decode(
        self,
        weights: Any,
        head_weights: Any,
        pool: list[KVPages],
        state: ForwardState,
        sampler_rows: SamplerRows,
        first_packed: Int[Array, "rows bucket+1"],
        feed: Address,
    ) -> DecodeResult:
        assert state.pending is not None
        # Each step samples all its rows at once, so they need not pass through the buffer of every bucket.
        no_rows = PendingRows.empty(bucket_of(first_packed), width=state.pending.rows.hidden.shape[1])

        def step(carried: tuple[DecodeResult, Array]) -> tuple[DecodeResult, Array]:
            before, packed = carried
            emptied = before.state._replace(pending=no_rows)
            pool, state, _ = self.forward(weights, before.pool, emptied, Carry(), packed, None)
            sampled = self.sample(
                head_weights, state.token_ids, sampler_rows, state.pending, masks=None, processed=None
            )
            goes_on, next_packed = exchange(self.library, feed, sampled.results, packed.shape)
            after = ForwardState(sampled.token_ids, state.page_tables, before.state.pending)
            return DecodeResult(pool, after, goes_on), next_packed

        start = DecodeResult(pool, state, jnp.array(True))
        return lax.while_loop(lambda carried: carried[0].goes_on, step, (start, first_packed))[0]


class DecodeCall:
    """The host's side of one call of that program."""

    def __init__(
        self,
        library: Library,
        call: Callable[[Address], Bool[Array, ""]],
        num_rows: int,
        urgent_token_ids: Set[int] | None,
    ) -> None:
        """An urgent token wakes the host at once. None means that every token is urgent."""
        urgent = [] if urgent_token_ids is None else [*urgent_token_ids, NOT_FINITE]
        self._feed = Feed(library, num_rows * ROW.size, urgent)
        self._num_rows = num_rows
        self._goes_on = call(self._feed.address)
        self._closes_at = time.monotonic() + MAX_SECONDS

    @property
    def has_room(self) -> bool:
        return time.monotonic() < self._closes_at

    def add_step(self, packed: Int[np.ndarray, "rows bucket+1"]) -> bool:
        """Returns False if the step needs a new call."""
        return self.has_room and bucket_of(packed) == self._num_rows and self._feed.offer(packed)

    def withdraw_last_step(self) -> bool:
        """Returns False if it has already begun."""
        return self._feed.withdraw_last()

    def next_results(self) -> FeedResult:
        """Wait for those of the oldest step whose results have not been taken."""
        has_ended = False
        while (results := self._feed.take_result(PATIENCE_MILLISECONDS)) is None:
            if has_ended:
                self._goes_on.block_until_ready()  # raises the program's error
                raise RuntimeError("the decoding program ended without a step's results")
            has_ended = self._goes_on.is_ready()  # type: ignore[attr-defined]
        return results
