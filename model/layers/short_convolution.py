"""LFM2's mixer: a short causal convolution, with one gate on its input and one on its output."""

from dataclasses import dataclass, replace
from typing import Self

import jax.numpy as jnp
from flax import nnx

from pallasite.model.layers.cache import FixedState
from pallasite.model.layers.convolution import Convolution, ConvolutionConfig
from pallasite.model.layers.layer import Stream
from pallasite.model.layers.linear import Linear, Update
from pallasite.model.ops.attention_types import Rotation
from pallasite.model.ops.batch import FlatBatch
from pallasite.model.ops.reference import Ops
from pallasite.model.ops.state_types import StateSlots
from pallasite.model.weights import Weights
from pallasite.sharding.axes import Axis


@dataclass(frozen=True)
class ShortConvolutionConfig:
    channels: int
    taps: int
    bias: bool = False  # of the convolution and of both projections

    @property
    def cache(self) -> FixedState:
        return FixedState((self.taps - 1, self.channels))

    @property
    def rotary(self) -> None:
        return None

    @property
    def flops_per_cached_token(self) -> int:
        return 0

    def sharded(self, shards: int) -> Self:
        return replace(self, channels=Axis("channels", self.channels).cut(shards).size)

    def build(self, weights: Weights, width: Axis) -> "ShortConvolution":
        return ShortConvolution(weights, self, width)


class ShortConvolution(nnx.Module):
    def __init__(self, weights: Weights, config: ShortConvolutionConfig, width: Axis) -> None:
        channels = Axis("channels", config.channels)
        convolution = ConvolutionConfig(config.taps, config.bias, silu=False)
        self.projection = Linear(weights, "convolution_in", (channels, channels, channels), width, config.bias)
        self.convolution = Convolution(weights, "convolution", convolution, (channels,))
        self.out = Linear(weights, "convolution_out", (width,), channels, config.bias)

    def __call__(
        self, ops: Ops, x: Stream, rotation: Rotation | None, cache: StateSlots, batch: FlatBatch
    ) -> tuple[Update, StateSlots]:
        input_gate, output_gate, inputs = jnp.split(self.projection(ops, x, batch), 3, axis=1)
        convolved, cache = self.convolution(ops, input_gate * inputs, cache, batch)
        return self.out.parts(ops, output_gate * convolved, batch), cache
