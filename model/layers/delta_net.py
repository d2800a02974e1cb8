"""Gated DeltaNet: each head keeps a matrix from keys to values, and corrects it at every token."""

from dataclasses import dataclass, replace
from typing import Self

from flax import nnx

from pallasite.model.layers.cache import FixedState
from pallasite.model.layers.convolution import Convolution, ConvolutionConfig
from pallasite.model.layers.layer import Stream
from pallasite.model.layers.linear import Linear, Update
from pallasite.model.ops.attention_types import Rotation
from pallasite.model.ops.batch import FlatBatch
from pallasite.model.ops.reference import Ops
from pallasite.model.ops.state_types import DeltaRuleSpec, DeltaRuleWeights, StateSlots
from pallasite.model.weights import Weights
from pallasite.sharding.axes import Axis, Heads


@dataclass(frozen=True)
class DeltaNetConfig:
    spec: DeltaRuleSpec
    taps: int  # of the convolution over queries, keys and values

    @property
    def cache(self) -> FixedState:
        return FixedState((self.taps - 1, self.spec.channels), self.spec.state_shape)

    @property
    def rotary(self) -> None:
        return None

    @property
    def flops_per_cached_token(self) -> int:
        return 0

    @property
    def heads(self) -> Heads:
        """Value heads share a key head as attention's query heads share a KV head, so they are cut alike."""
        return Heads(self.spec.value_heads, self.spec.key_heads, self.spec.value_size)

    def sharded(self, shards: int) -> Self:
        value_heads, key_heads = self.heads.cuts(shards)
        return replace(self, spec=replace(self.spec, key_heads=key_heads.size, value_heads=value_heads.size))

    def build(self, weights: Weights, width: Axis) -> "DeltaNet":
        return DeltaNet(weights, self, width)


class DeltaNet(nnx.Module):
    def __init__(self, weights: Weights, config: DeltaNetConfig, width: Axis) -> None:
        self.spec = config.sharded(weights.shards).spec
        keys, values = config.heads.kv_axis_of(config.spec.key_size), config.heads.query_axis
        value_heads = config.heads.query_axis_of(1)
        self.qkvz = Linear(weights, "delta_in", (keys, keys, values, values), width)  # z is the output's gate
        self.gates = Linear(weights, "delta_gates", (value_heads, value_heads), width)
        taps = ConvolutionConfig(config.taps)
        self.convolution = Convolution(weights, "delta_convolution", taps, (keys, keys, values))
        self.log_rates = nnx.data(weights.vector("delta_decay", "A_log", value_heads))
        self.step_bias = nnx.data(weights.vector("delta_decay", "dt_bias", value_heads))
        self.norm_scale = nnx.data(weights.vector("delta_scale", "weight", Axis("head", config.spec.value_size)))
        self.out = Linear(weights, "delta_out", (width,), values)

    def __call__(
        self, ops: Ops, x: Stream, rotation: Rotation | None, cache: StateSlots, batch: FlatBatch
    ) -> tuple[Update, StateSlots]:
        qkvz = self.qkvz(ops, x, batch)
        qkv, cache = self.convolution(ops, qkvz, cache, batch)
        weights = DeltaRuleWeights(self.log_rates, self.step_bias, self.norm_scale)
        mixed, cache = ops.delta_rule(qkv, qkvz, self.gates(ops, x, batch), weights, cache, batch, self.spec)
        return self.out.parts(ops, mixed, batch), cache
