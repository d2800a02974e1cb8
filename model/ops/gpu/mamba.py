"""Mamba-2's recurrence on the Triton kernel."""

from jaxtyping import Array, Float

from pallasite.model.ops.batch import FlatBatch
from pallasite.model.ops.mamba_types import MambaSpec, MambaWeights
from pallasite.model.ops.reference.mamba import steps_and_decays
from pallasite.model.ops.state_types import StateSlots
from pallasite.pallas_kernels.tiles import Target
from pallasite.pallas_kernels.triton import mamba as kernel
from pallasite.pallas_kernels.triton.recurrence import StateBatch


def mamba(
    target: Target,
    convolved: Float[Array, "tokens channels"],
    projected: Float[Array, "tokens inner+channels+heads"],
    weights: MambaWeights,
    states: StateSlots,
    batch: FlatBatch,
    spec: MambaSpec,
) -> tuple[Float[Array, "tokens inner"], StateSlots]:
    assert batch.start_slots is not None and batch.token_slots is not None
    rows = kernel.Rows(convolved, projected, *steps_and_decays(projected, weights, spec))
    state_batch = StateBatch(batch.query_starts, batch.start_slots, batch.token_slots)
    y, slots = kernel.recur(rows, weights.skip, states.recurrence, state_batch, groups=spec.groups, target=target)
    return y, states._replace(recurrence=slots)
