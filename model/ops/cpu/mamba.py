"""Mamba-2's recurrence on the native kernel."""

import numpy as np
from jaxtyping import Array, Float

from pallasite.cpu_kernels.calls.recurrence import StateBatch, call_with_slots
from pallasite.cpu_kernels.library import Library
from pallasite.model.ops.mamba_types import MambaSpec, MambaWeights
from pallasite.model.ops.state_types import StateSlots


def mamba(
    library: Library,
    convolved: Float[Array, "tokens channels"],
    projected: Float[Array, "tokens inner+channels+heads"],
    weights: MambaWeights,
    states: StateSlots,
    batch: StateBatch,
    spec: MambaSpec,
) -> tuple[Float[Array, "tokens inner"], StateSlots]:
    assert states.recurrence is not None
    y, slots = call_with_slots(
        library,
        "mamba",
        [convolved, projected, weights.log_rates, weights.step_bias, weights.skip],
        batch,
        states.recurrence,
        spec.inner_width,
        groups=np.int32(spec.groups),
        least_step=np.float32(spec.least_step),
        most_step=np.float32(spec.most_step),
    )
    return y, states._replace(recurrence=slots)
