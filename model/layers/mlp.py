"""The dense feed-forward, gated or not."""

from dataclasses import dataclass, replace
from typing import Self

from flax import nnx

from pallasite.model.layers.layer import Stream
from pallasite.model.layers.linear import Linear, Update
from pallasite.model.ops.batch import Batch
from pallasite.model.ops.reference import Activation, Ops
from pallasite.model.weights import Weights
from pallasite.sharding.axes import Axis


@dataclass(frozen=True)
class MlpConfig:
    hidden_width: int
    activation: Activation
    bias: bool = False

    @property
    def expert_share(self) -> float:
        return 0.0

    def sharded(self, shards: int) -> Self:
        return replace(self, hidden_width=Axis("mlp", self.hidden_width).cut(shards).size)

    def build(self, weights: Weights, width: Axis) -> "Mlp":
        return Mlp(weights, self, width)


class Mlp(nnx.Module):
    def __init__(self, weights: Weights, config: MlpConfig, width: Axis) -> None:
        self.activation = config.activation
        hidden = Axis("mlp", config.hidden_width)
        gate_and_up = (hidden, hidden) if config.activation.gated else (hidden,)
        self.up = Linear(weights, "mlp_in", gate_and_up, width, config.bias)
        self.down = Linear(weights, "mlp_out", (width,), hidden, config.bias)

    def __call__(self, ops: Ops, x: Stream, batch: Batch) -> Update:
        hidden = self.up(ops, x, batch, self.activation)
        return self.down.parts(ops, hidden, batch)
