"""Choosing each token's experts, and grouping tokens by expert.

Float sums are written out as additions. The order of an XLA reduction varies with the bucket, and a token's bits would.
"""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallasite.model.config import ExpertsConfig
from pallasite.model.ops.batch import Batch, ExpertBatch
from pallasite.model.ops.fixed_order import exp, row_sums


class Routes(NamedTuple):
    """There is a row for each choice of each token. Rows are sorted by expert, and those of padding come last."""

    tokens: Int[Array, "rows"]
    batch: ExpertBatch
    rows: Int[Array, "tokens active"]
    shares: Float[Array, "tokens active"]

    def mix(self, outputs: Float[Array, "rows width"]) -> Float[Array, "tokens width"]:
        terms = (outputs[rows] * shares[:, None] for rows, shares in zip(self.rows.T, self.shares.T, strict=True))
        return reduce(jnp.add, terms)


def route(logits: Float[Array, "tokens experts"], batch: Batch, config: ExpertsConfig) -> Routes:
    best, chosen = lax.top_k(logits, config.active)
    odds = exp(best - best[:, :1])
    shares = odds / row_sums(odds if config.renormalized else exp(logits - best[:, :1]))
    experts = jnp.where(jnp.arange(len(logits))[:, None] < batch.live_rows, chosen, config.count).ravel()
    order = jnp.argsort(experts)
    group_sizes = (experts == jnp.arange(config.count)[:, None]).sum(1)
    expert_batch = ExpertBatch(batch.live_rows * config.active, group_sizes)
    return Routes(order // config.active, expert_batch, jnp.argsort(order).reshape(chosen.shape), shares)
