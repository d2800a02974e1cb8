"""Mamba-2's recurrence in plain XLA, for one token."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallasite.model.ops.mamba_types import MambaSpec, MambaWeights

State = Float[Array, "heads state head"]


class MambaRow(NamedTuple):
    convolved: Float[Array, "*tokens channels"]
    projected: Float[Array, "*tokens inner+channels+heads"]  # the gate, the convolution's inputs, then the steps' terms


def step(weights: MambaWeights, spec: MambaSpec, state: State, row: MambaRow) -> tuple[State, Float[Array, "inner"]]:
    """The next state, and the gated output."""
    x, b_and_c = jnp.split(row.convolved, [spec.inner_width])
    x = x.reshape(spec.heads, spec.head_size)
    b, c = b_and_c.reshape(2, spec.groups, spec.state_size, 1).repeat(spec.heads // spec.groups, axis=1)
    steps, decays = steps_and_decays(row.projected, weights, spec)
    state = state * decays[:, None, None] + b * (x * steps[:, None])[:, None]
    y = (state * c).sum(1) + x * weights.skip[:, None]
    return state, y.ravel() * jax.nn.silu(row.projected[: spec.inner_width])


def steps_and_decays(
    projected: Float[Array, "*tokens inner+channels+heads"], weights: MambaWeights, spec: MambaSpec
) -> tuple[Float[Array, "*tokens heads"], Float[Array, "*tokens heads"]]:
    steps = jax.nn.softplus(projected[..., -spec.heads :] + weights.step_bias).clip(spec.least_step, spec.most_step)
    return steps, jnp.exp(-jnp.exp(weights.log_rates) * steps)
