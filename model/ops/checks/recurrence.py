"""The error of the ops of recurrent mixers."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pallasite.model.layers.cache import FixedState
from pallasite.model.ops.batch import FlatBatch
from pallasite.model.ops.checks.comparing import host_device, row_error
from pallasite.model.ops.reference import Ops
from pallasite.model.ops.state_types import NO_SLOT, DeltaRuleSpec, DeltaRuleWeights, StateSlots

CHUNK_LENGTHS = (5, 1, 2, 19, 1, 1)

StateOp = Callable[[Ops, StateSlots, FlatBatch], tuple[jax.Array, StateSlots]]


def state_batch(lengths: Sequence[int], num_rows: int) -> FlatBatch:
    """Sequence s has slots 3s to 3s + 2. In turn, one starts from zeros, one updates its slot, and one leaves it.

    Each also keeps its state after its second token, unless that is its last.
    """
    starts = np.cumsum([0, *lengths])
    start_slots = [NO_SLOT if sequence % 3 == 0 else 3 * sequence for sequence in range(len(lengths))]
    token_slots = np.full(num_rows, NO_SLOT)
    for sequence, length in enumerate(lengths):
        token_slots[starts[sequence] + min(1, length - 1)] = 3 * sequence + 2
        token_slots[starts[sequence + 1] - 1] = 3 * sequence + (sequence % 3 == 2)
    fields = {
        "sequence_ids": np.pad(np.repeat(range(len(lengths)), lengths), (0, num_rows - starts[-1])),
        "query_starts": [*starts, starts[-1]],  # and an empty sequence
        "start_slots": [*start_slots, NO_SLOT],
        "token_slots": token_slots,
    }
    arrays: dict[str, Any] = dict.fromkeys(FlatBatch._fields)
    arrays |= {name: np.asarray(field, np.int32) for name, field in fields.items()}
    return FlatBatch(**arrays)


def random_states(cache: FixedState, batch: FlatBatch) -> StateSlots:
    """NaN in every slot that the batch does not start from."""
    assert batch.start_slots is not None
    rng = np.random.default_rng(0)
    count = 3 * len(batch.start_slots)
    is_read = np.isin(range(count), batch.start_slots)

    def filled(like: jax.ShapeDtypeStruct) -> np.ndarray:
        slots = rng.normal(0, 1, like.shape).astype(np.float32)
        slots[~is_read] = np.nan
        return slots

    return jax.tree.map(filled, jax.eval_shape(lambda: cache.new_slots(Ops(), count)))


def state_op_error(ops: Ops, run: StateOp, cache: FixedState, batch: FlatBatch) -> float:
    """Of an op's live rows and of every slot, since one that no token is kept in must not change."""

    def rows(ops: Ops) -> list[np.ndarray]:
        y, states = jax.jit(run, static_argnums=0)(ops, random_states(cache, batch), batch)
        slots = [np.nan_to_num(np.asarray(part), nan=1e6).reshape(len(part), -1) for part in jax.tree.leaves(states)]
        return [np.asarray(y)[: batch.query_starts[-1]], *slots]

    got = rows(ops)
    with jax.default_device(host_device()):
        return max(map(row_error, got, rows(Ops())))


def convolution_error(ops: Ops, channels: int = 530, taps: int = 4, bias: bool = False, silu: bool = True) -> float:
    rng = np.random.default_rng(channels)
    x = rng.normal(0, 1, (32, channels + 3)).astype(np.float32)
    weights: Any = rng.normal(0, 1, channels * taps).astype(np.float32)
    shift: Any = rng.normal(0, 1, channels).astype(np.float32) if bias else None

    def run(ops: Ops, states: StateSlots, batch: FlatBatch) -> tuple[jax.Array, StateSlots]:
        return ops.convolve(jax.numpy.asarray(x), weights, shift, silu, states, batch)

    return state_op_error(ops, run, FixedState((taps - 1, channels)), state_batch(CHUNK_LENGTHS, len(x)))


def delta_rule_error(ops: Ops, spec: DeltaRuleSpec) -> float:
    rng = np.random.default_rng(spec.channels)

    def normal(*shape: int) -> np.ndarray:
        return rng.normal(0, 1, shape).astype(np.float32)

    qkv, qkvz = normal(32, spec.channels), normal(32, spec.channels + spec.value_width)
    gates = normal(32, 2 * spec.value_heads)
    weights = DeltaRuleWeights(normal(spec.value_heads) - 2, normal(spec.value_heads), normal(spec.value_size))
    inputs = [qkv, qkvz, gates, weights]

    def run(ops: Ops, states: StateSlots, batch: FlatBatch) -> tuple[jax.Array, StateSlots]:
        convolved, projected, both_gates, vectors = jax.tree.map(jax.numpy.asarray, inputs)
        return ops.delta_rule(convolved, projected, both_gates, vectors, states, batch, spec)

    return state_op_error(ops, run, FixedState((1, 1), spec.state_shape), state_batch(CHUNK_LENGTHS, len(qkv)))
