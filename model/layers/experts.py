"""A mixture of experts: many MLPs, of which a router picks a few for each token. Only those are read."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple, Self

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from pallasite.model.layers.layer import Stream
from pallasite.model.layers.linear import Linear, Update
from pallasite.model.ops import fixed_order
from pallasite.model.ops.batch import Batch, ExpertBatch
from pallasite.model.ops.reference import Activation, Ops
from pallasite.model.weights import Weights
from pallasite.sharding.axes import Axis


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    active: int  # for each token
    expert_width: int  # the hidden units of one
    activation: Activation
    renormalized: bool = True  # the chosen experts' shares add up to one

    @property
    def hidden_width(self) -> int:
        return self.active * self.expert_width

    @property
    def expert_share(self) -> float:
        return self.active / self.count

    def sharded(self, shards: int) -> Self:
        return replace(self, expert_width=Axis("mlp", self.expert_width).cut(shards).size)

    def build(self, weights: Weights, width: Axis) -> "Experts":
        return Experts(weights, self, width)


class Experts(nnx.Module):
    def __init__(self, weights: Weights, config: ExpertsConfig, width: Axis) -> None:
        self.config = config
        hidden = Axis("mlp", config.expert_width)
        gate_and_up = (hidden, hidden) if config.activation.gated else (hidden,)
        self.router = Linear(weights, "router", (Axis("experts", config.count),), width)
        self.up = nnx.data(weights.matrix("experts_in", gate_and_up, width, experts=config.count))
        self.down = nnx.data(weights.matrix("experts_out", (width,), hidden, experts=config.count))

    def __call__(self, ops: Ops, x: Stream, batch: Batch) -> Update:
        routes = route(self.router(ops, x, batch), batch, self.config)
        hidden = ops.grouped_linear(x[routes.tokens], self.up, routes.batch)
        hidden = ops.activate(hidden, self.config.activation, routes.batch)
        outputs = ops.grouped_linear(hidden, self.down, routes.batch)
        return routes.mix(outputs)


class Routes(NamedTuple):
    """There is a row for each choice of each token. Rows are sorted by expert, and those of padding come last."""

    batch: ExpertBatch
    tokens: Int[Array, "rows"]  # whose choice each row is
    rows: Int[Array, "tokens active"]  # where each choice went
    shares: Float[Array, "tokens active"]  # how much each choice counts

    def mix(self, outputs: Float[Array, "rows width"]) -> Float[Array, "tokens width"]:
        """Added one by one: the order of an XLA reduction varies with the bucket, and a token's bits would."""
        terms = (outputs[rows] * shares[:, None] for rows, shares in zip(self.rows.T, self.shares.T, strict=True))
        return reduce(jnp.add, terms)


def route(logits: Float[Array, "tokens experts"], batch: Batch, config: ExpertsConfig) -> Routes:
    chosen_logits, chosen = lax.top_k(logits, config.active)
    largest = chosen_logits[:, :1]
    odds = fixed_order.exp(chosen_logits - largest)
    competing_odds = odds if config.renormalized else fixed_order.exp(logits - largest)
    shares = odds / fixed_order.row_sums(competing_odds)

    is_live = jnp.arange(len(logits))[:, None] < batch.live_rows
    experts = jnp.where(is_live, chosen, config.count).ravel()  # padding chooses an expert past the last
    order = jnp.argsort(experts)
    group_sizes = (experts == jnp.arange(config.count)[:, None]).sum(1)
    return Routes(
        batch=ExpertBatch(batch.live_rows * config.active, group_sizes),
        tokens=order // config.active,
        rows=jnp.argsort(order).reshape(chosen.shape),
        shares=shares,
    )
