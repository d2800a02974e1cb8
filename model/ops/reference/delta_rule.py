"""The gated delta rule, for one token."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallasite.model.ops.reference import rowwise
from pallasite.model.ops.state_types import UNIT_LENGTH_EPS, DeltaRuleSpec, DeltaRuleWeights


class DeltaRows(NamedTuple):
    queries: Float[Array, "*tokens heads key"]
    keys: Float[Array, "*tokens heads key"]
    values: Float[Array, "*tokens heads value"]
    decays: Float[Array, "*tokens heads"]  # the share of the state that outlives the token
    strengths: Float[Array, "*tokens heads"]  # how far the state's answer to the key moves toward the value


def rows_of(
    qkv: Float[Array, "tokens channels"],
    gates: Float[Array, "tokens 2*heads"],
    weights: DeltaRuleWeights,
    spec: DeltaRuleSpec,
) -> DeltaRows:
    def unit_heads(x: Float[Array, "tokens key_heads*key"]) -> Float[Array, "tokens heads key"]:
        heads = x.reshape(len(x), spec.key_heads, spec.key_size)
        heads *= lax.rsqrt((heads * heads).sum(-1, keepdims=True) + UNIT_LENGTH_EPS)
        return heads.repeat(spec.value_heads // spec.key_heads, axis=1)

    queries, keys, values = jnp.split(qkv, [spec.key_width, 2 * spec.key_width], axis=1)
    strengths, steps = jnp.split(gates, 2, axis=1)
    return DeltaRows(
        queries=unit_heads(queries) * spec.key_size**-0.5,
        keys=unit_heads(keys),
        values=values.reshape(len(qkv), spec.value_heads, spec.value_size),
        decays=jnp.exp(-jnp.exp(weights.log_rates) * jax.nn.softplus(steps + weights.step_bias)),
        strengths=jax.nn.sigmoid(strengths),
    )


def step(
    state: Float[Array, "heads key value"], row: DeltaRows
) -> tuple[Float[Array, "heads key value"], Float[Array, "heads value"]]:
    """Sums and not dots, which a GPU would round to fewer bits."""
    state = state * row.decays[:, None, None]
    recalled = (state * row.keys[:, :, None]).sum(1)
    correction = (row.values - recalled) * row.strengths[:, None]
    state = state + row.keys[:, :, None] * correction[:, None, :]
    return state, (state * row.queries[:, :, None]).sum(1)


def gated_norm(
    answers: Float[Array, "tokens heads value"],
    qkvz: Float[Array, "tokens columns"],
    weights: DeltaRuleWeights,
    spec: DeltaRuleSpec,
) -> Float[Array, "tokens heads*value"]:
    normed = rowwise.norm(answers, weights.norm_scale, None, spec.eps, centered=False)
    return normed.reshape(len(answers), -1) * jax.nn.silu(qkvz[:, spec.channels :])
