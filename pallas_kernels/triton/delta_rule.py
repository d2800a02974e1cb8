"""The gated delta rule with its norms and gates, in one launch that reads and writes each state once."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallasite.pallas_kernels.tiles import Target
from pallasite.pallas_kernels.triton import access
from pallasite.pallas_kernels.triton.access import Ref, below, both
from pallasite.pallas_kernels.triton.recurrence import StateBatch, sigmoid, walk_tokens

STATE_ENTRIES_A_WARP = 2048  # 64 registers of each thread


class DeltaInputs(NamedTuple):
    qkv: Float[Any, "tokens channels"]  # after the convolution
    qkvz: Float[Any, "tokens columns"]  # before it, and then the gates of the outputs
    gates: Float[Any, "tokens 2*heads"]  # every head's strength, then every head's step, before their functions
    log_rates: Float[Any, "heads"]
    step_bias: Float[Any, "heads"]
    norm_scale: Float[Any, "value"]


@partial(jax.jit, static_argnames=("key_heads", "unit_eps", "norm_eps", "dtype", "target"))
def delta_rule(
    inputs: DeltaInputs,
    slots: Float[Array, "slots heads key value"],
    batch: StateBatch,
    *,
    key_heads: int,
    unit_eps: float,
    norm_eps: float,
    dtype: Any,
    target: Target,
) -> tuple[Float[Array, "tokens heads*value"], Float[Array, "slots heads key value"]]:
    """A block takes one head of one sequence. The slots are updated in place."""
    _, heads, key_size, value_size = slots.shape
    tokens, channels = inputs.qkv.shape
    key_width = key_heads * key_size
    key_lanes, value_lanes = pl.next_power_of_2(key_size), pl.next_power_of_2(value_size)

    def kernel(_: Ref, inputs: DeltaInputs, batch: StateBatch, slots_ref: Ref, y_ref: Ref) -> None:
        sequence, head = access.block_index(target, 2)
        row, column = jnp.arange(key_lanes), jnp.arange(value_lanes)
        is_key, is_value = below(row, key_size, key_lanes), below(column, value_size, value_lanes)
        entries = (head, row[:, None], column[None, :])
        is_entry = both(below(row[:, None], key_size, key_lanes), below(column[None, :], value_size, value_lanes))
        own_queries = lax.div(head, heads // key_heads) * key_size + row
        own_values = head * value_size + column
        rate = jnp.exp(access.load(inputs.log_rates, (head,)))
        step_bias = access.load(inputs.step_bias, (head,))
        norm_scale = access.load(inputs.norm_scale, (column,), is_value)

        def unit_vector(token: Array, columns: Array) -> Array:
            x = access.load(inputs.qkv, (token, columns), is_key)
            return x * lax.rsqrt((x * x).sum() + unit_eps)

        def step(token: Array, state: Array) -> Array:
            query = unit_vector(token, own_queries) * key_size**-0.5
            key = unit_vector(token, key_width + own_queries)
            value = access.load(inputs.qkv, (token, 2 * key_width + own_values), is_value)
            strength = sigmoid(access.load(inputs.gates, (token, head)))
            state *= jnp.exp(-rate * _softplus(access.load(inputs.gates, (token, heads + head)) + step_bias))
            correction = (value - (state * key[:, None]).sum(0)) * strength
            state += key[:, None] * correction[None, :]

            answer = (state * query[:, None]).sum(0)
            normed = answer * lax.rsqrt((answer * answer).sum() / value_size + norm_eps) * norm_scale
            gate = access.load(inputs.qkvz, (token, channels + own_values), is_value)
            access.store(y_ref, (token, own_values), normed * gate * sigmoid(gate), is_value)
            return state

        def load_state(slot: Array) -> Array:
            return access.load(slots_ref, (slot, *entries), is_entry)

        def store_state(slot: Array, state: Array) -> None:
            access.store(slots_ref, (slot, *entries), state, is_entry)

        walk_tokens(batch, sequence, load_state, step, store_state)

    out = [jax.ShapeDtypeStruct(slots.shape, slots.dtype), jax.ShapeDtypeStruct((tokens, heads * value_size), dtype)]
    warps = min(max(key_lanes * value_lanes // STATE_ENTRIES_A_WARP, 1), 16)
    grid = (len(batch.start_slots), heads)
    slots, y = access.launch(kernel, "delta_rule", grid, out, target, warps, aliases={0: 0})(slots, inputs, batch)
    return y, slots


def _softplus(x: Float[Array, ""]) -> Float[Array, ""]:
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))
