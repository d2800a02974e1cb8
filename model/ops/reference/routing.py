"""Sorting a step's choices of experts."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from pallasite.model.ops.batch import Batch, SortedChoices


def sort_choices(chosen: Int[Array, "tokens active"], num_experts: int, batch: Batch) -> SortedChoices:
    is_live = jnp.arange(len(chosen))[:, None] < batch.live_rows
    experts = jnp.where(is_live, chosen, num_experts).ravel()  # padding chooses an expert past the last
    order = jnp.argsort(experts)
    group_sizes = (experts == jnp.arange(num_experts)[:, None]).sum(1)
    return SortedChoices(order, jnp.argsort(order).reshape(chosen.shape), group_sizes)
