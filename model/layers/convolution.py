"""The short causal convolution of recurrent mixers, which treats each channel alone."""

from dataclasses import dataclass

from flax import nnx
from jaxtyping import Array, Float

from pallasite.model.ops.batch import FlatBatch
from pallasite.model.ops.reference import Ops
from pallasite.model.ops.state_types import StateSlots
from pallasite.model.weights import Weights
from pallasite.sharding.axes import Axis


@dataclass(frozen=True)
class ConvolutionConfig:
    taps: int  # a token's input, and those before it
    bias: bool = False
    silu: bool = True  # of its outputs


class Convolution(nnx.Module):
    """Its channels are fused parts, like a matrix's outputs, so `channels` has an axis for each."""

    def __init__(self, weights: Weights, name: str, config: ConvolutionConfig, channels: tuple[Axis, ...]) -> None:
        self.silu = config.silu
        self.weight = nnx.data(weights.vector(name, "weight", *(axis.times(config.taps) for axis in channels)))
        self.bias = nnx.data(weights.vector(name, "bias", *channels) if config.bias else None)

    def __call__(
        self, ops: Ops, x: Float[Array, "tokens columns"], states: StateSlots, batch: FlatBatch
    ) -> tuple[Float[Array, "tokens channels"], StateSlots]:
        """Of the first columns of `x`, so that a fused projection need not be cut apart."""
        return ops.convolve(x, self.weight, self.bias, self.silu, states, batch)
