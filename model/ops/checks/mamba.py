"""The error of Mamba-2's recurrence."""

import jax
import numpy as np

from pallasite.model.layers.cache import FixedState
from pallasite.model.ops.batch import FlatBatch
from pallasite.model.ops.checks.recurrence import CHUNK_LENGTHS, state_batch, state_op_error
from pallasite.model.ops.mamba_types import MambaSpec, MambaWeights
from pallasite.model.ops.reference import Ops
from pallasite.model.ops.state_types import StateSlots

ROWS = 32


def mamba_error(ops: Ops, spec: MambaSpec) -> float:
    rng = np.random.default_rng(spec.heads)

    def normal(*shape: int) -> jax.Array:
        return jax.numpy.asarray(rng.standard_normal(shape, np.float32))

    convolved = normal(ROWS, spec.channels)
    projected = normal(ROWS, spec.inner_width + spec.channels + spec.heads)
    weights = MambaWeights(log_rates=normal(spec.heads) - 1, step_bias=normal(spec.heads), skip=normal(spec.heads))

    def run(ops: Ops, states: StateSlots, batch: FlatBatch) -> tuple[jax.Array, StateSlots]:
        return ops.mamba(convolved, projected, weights, states, batch, spec)

    return state_op_error(ops, run, FixedState((1, 1), spec.state_shape), state_batch(CHUNK_LENGTHS, ROWS))
