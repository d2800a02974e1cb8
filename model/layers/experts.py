"""A mixture of experts: many MLPs, of which a router picks a few for each token. Only those are read."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple, Self

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from pallasite.model.layers.layer import Stream
from pallasite.model.layers.linear import Linear, Update
from pallasite.model.layers.routing import Choices, SigmoidRouting, choose_by_softmax
from pallasite.model.ops import fixed_order
from pallasite.model.ops.batch import Batch, ExpertBatch
from pallasite.model.ops.reference import Activation, Ops, total
from pallasite.model.weights import Weights
from pallasite.sharding.axes import Axis


@dataclass(frozen=True)
class ClampedGate:
    """`gate * sigmoid(alpha * gate) * (up + 1)`, with `gate` at most `limit`, and `up` within it on both sides."""

    limit: float
    alpha: float

    def inputs_for_silu(self, hidden: Float[Array, "rows gate_and_up"]) -> Float[Array, "rows gate_and_up"]:
        """What makes a gated SiLU compute it."""
        is_up = jnp.arange(hidden.shape[1]) >= hidden.shape[1] // 2
        clamped = jnp.clip(hidden, jnp.where(is_up, -self.limit, -jnp.inf), self.limit)
        return (clamped + is_up) * jnp.where(is_up, 1 / self.alpha, self.alpha)


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    active: int  # for each token
    expert_width: int  # the hidden units of one
    activation: Activation
    renormalized: bool = True  # the chosen experts' shares add up to one
    sigmoid: SigmoidRouting | None = None  # in place of a softmax over the router's logits
    shared_width: int = 0  # the hidden units of a further expert, which every token goes through
    shared_gate: bool = False  # the router has one more output, whose sigmoid is that expert's share
    bias: bool = False  # of the router, and of both matrices of each expert
    clamp: ClampedGate | None = None
    scaled_shares: bool = False  # each expert has a stored number that multiplies its share

    @property
    def hidden_width(self) -> int:
        return self.active * self.expert_width + self.shared_width

    @property
    def expert_share(self) -> float:
        return self.active / self.count

    def sharded(self, shards: int) -> Self:
        expert_width = Axis("mlp", self.expert_width).cut(shards).size
        shared_width = Axis("mlp", self.shared_width).cut(shards).size
        return replace(self, expert_width=expert_width, shared_width=shared_width)

    def build(self, weights: Weights, width: Axis) -> "Experts":
        return Experts(weights, self, width)


class Experts(nnx.Module):
    def __init__(self, weights: Weights, config: ExpertsConfig, width: Axis) -> None:
        self.config = config
        hidden = Axis("mlp", config.expert_width)
        gate_and_up = (hidden, hidden) if config.activation.gated else (hidden,)
        experts = Axis("experts", config.count)
        scored = (experts, Axis("experts", 1)) if config.shared_gate else (experts,)
        is_biased = config.sigmoid and config.sigmoid.biased
        self.router = Linear(weights, "router", scored, width, config.bias)
        self.choice_bias = nnx.data(weights.vector("choice_bias", "bias", experts) if is_biased else None)
        self.up = nnx.data(weights.matrix("experts_in", gate_and_up, width, experts=config.count))
        self.down = nnx.data(weights.matrix("experts_out", (width,), hidden, experts=config.count))
        self.up_bias = nnx.data(weights.bias("experts_in", gate_and_up, width, config.count) if config.bias else None)
        self.down_bias = nnx.data(weights.bias("experts_out", (width,), hidden, config.count) if config.bias else None)
        self.share_scales = nnx.data(
            weights.vector("share_scales", "weight", experts) if config.scaled_shares else None
        )
        self.shared = nnx.data(SharedExpert(weights, config, width) if config.shared_width else None)

    def __call__(self, ops: Ops, x: Stream, batch: Batch, routed_by: Stream | None = None) -> Update:
        """`routed_by` is the router's input, where that is not `x`."""
        scores = self.router(ops, x if routed_by is None else routed_by, batch)
        logits, shared_logit = jnp.split(scores, [self.config.count], axis=1)
        routes = route(ops, self._choose(ops, logits, batch), batch, self.config)
        hidden = routes.biased(ops.grouped_linear(x[routes.tokens], self.up, routes.batch), self.up_bias)
        if self.config.clamp:
            hidden = self.config.clamp.inputs_for_silu(hidden)
        hidden = ops.activate(hidden, self.config.activation, routes.batch)
        outputs = routes.biased(ops.grouped_linear(hidden, self.down, routes.batch), self.down_bias)
        routed = routes.mix(outputs)
        if self.shared is None:
            return routed
        shared = self.shared(ops, x, batch)
        return routed + (shared * fixed_order.sigmoid(shared_logit) if self.config.shared_gate else shared)

    def _choose(self, ops: Ops, logits: Float[Array, "tokens experts"], batch: Batch) -> Choices:
        config = self.config
        if config.sigmoid:
            return config.sigmoid.choose(ops, logits, batch, self.choice_bias, config.active, config.renormalized)
        choices = choose_by_softmax(ops, logits, batch, config.active, config.renormalized)
        if self.share_scales is None:
            return choices
        return choices._replace(shares=choices.shares * self.share_scales[choices.experts])


class SharedExpert(nnx.Module):
    def __init__(self, weights: Weights, config: ExpertsConfig, width: Axis) -> None:
        self.activation = config.activation
        hidden = Axis("mlp", config.shared_width)
        gate_and_up = (hidden, hidden) if config.activation.gated else (hidden,)
        self.up = Linear(weights, "shared_in", gate_and_up, width)
        self.down = Linear(weights, "shared_out", (width,), hidden)

    def __call__(self, ops: Ops, x: Stream, batch: Batch) -> Float[Array, "tokens width"]:
        hidden = self.up(ops, x, batch, self.activation)
        return total(self.down.parts(ops, hidden, batch))


class Routes(NamedTuple):
    """There is a row for each choice of each token. Rows are sorted by expert, and those of padding come last."""

    batch: ExpertBatch
    tokens: Int[Array, "rows"]  # whose choice each row is
    experts: Int[Array, "rows"]  # and what it chose
    rows: Int[Array, "tokens active"]  # where each choice went
    shares: Float[Array, "tokens active"]  # how much each choice counts

    def biased(
        self, products: Float[Array, "rows outputs"], biases: Float[Array, "experts outputs"] | None
    ) -> Float[Array, "rows outputs"]:
        return products if biases is None else products + biases.at[self.experts].get(mode="clip")

    def mix(self, outputs: Float[Array, "rows width"]) -> Float[Array, "tokens width"]:
        """Added one by one: the order of an XLA reduction varies with the bucket, and a token's bits would."""
        terms = (outputs[rows] * shares[:, None] for rows, shares in zip(self.rows.T, self.shares.T, strict=True))
        return reduce(jnp.add, terms)


def route(ops: Ops, choices: Choices, batch: Batch, config: ExpertsConfig) -> Routes:
    order, rows, group_sizes = ops.sort_choices(choices.experts, config.count, batch)
    live_rows = batch.live_rows * config.active
    tokens = order // config.active
    adapter_slots = None if batch.adapter_slots is None else batch.adapter_slots[tokens]
    return Routes(
        batch=ExpertBatch(live_rows, group_sizes, adapter_slots),
        tokens=tokens,
        experts=choices.experts.ravel()[order],
        rows=rows,
        shares=choices.shares,
    )
