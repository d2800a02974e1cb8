"""Mamba-2: a causal convolution, a linear recurrence whose pace each token sets, and a gated norm."""

from dataclasses import dataclass, replace
from typing import Self

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from pallasite.model.layers.cache import FixedState
from pallasite.model.layers.convolution import Convolution, ConvolutionConfig
from pallasite.model.layers.layer import Stream
from pallasite.model.layers.linear import Linear, Update
from pallasite.model.ops.attention_types import Rotation
from pallasite.model.ops.batch import Batch, FlatBatch
from pallasite.model.ops.mamba_types import MambaSpec, MambaWeights
from pallasite.model.ops.reference import Ops
from pallasite.model.ops.state_types import StateSlots
from pallasite.model.weights import Weights
from pallasite.sharding.axes import Axis, Heads


@dataclass(frozen=True)
class MambaConfig:
    spec: MambaSpec
    convolution: ConvolutionConfig
    norm_eps: float
    bias: bool = False  # of both projections

    @property
    def cache(self) -> FixedState:
        return FixedState((self.convolution.taps - 1, self.spec.channels), self.spec.state_shape)

    @property
    def rotary(self) -> None:
        return None

    @property
    def flops_per_cached_token(self) -> int:
        return 0

    @property
    def heads(self) -> Heads:
        """A group's B and C go to the devices that have its heads, as a KV head goes with its queries."""
        return Heads(self.spec.heads, self.spec.groups, self.spec.head_size)

    def sharded(self, shards: int) -> Self:
        heads, groups = self.heads.cuts(shards)
        return replace(self, spec=replace(self.spec, heads=heads.size, groups=groups.size))

    def build(self, weights: Weights, width: Axis) -> "Mamba":
        return Mamba(weights, self, width)


class Mamba(nnx.Module):
    def __init__(self, weights: Weights, config: MambaConfig, width: Axis) -> None:
        self.spec = config.sharded(weights.shards).spec
        inner, heads = config.heads.query_axis, config.heads.query_axis_of(1)
        b_or_c = config.heads.kv_axis_of(config.spec.state_size)
        channels = (inner, b_or_c, b_or_c)
        self.projection = Linear(weights, "mamba_in", (inner, *channels, heads), width, config.bias)
        self.convolution = Convolution(weights, "convolution", config.convolution, channels)
        self.log_rates = nnx.data(weights.vector("mamba", "A_log", heads))
        self.step_bias = nnx.data(weights.vector("mamba", "dt_bias", heads))
        self.skip = nnx.data(weights.vector("mamba", "D", heads))
        self.norm = GroupNorm(weights, config)
        self.out = Linear(weights, "mamba_out", (width,), inner, config.bias)

    def __call__(
        self, ops: Ops, x: Stream, rotation: Rotation | None, cache: StateSlots, batch: FlatBatch
    ) -> tuple[Update, StateSlots]:
        projected = self.projection(ops, x, batch)
        convolved, cache = self.convolution(ops, projected[:, self.spec.inner_width :], cache, batch)
        weights = MambaWeights(self.log_rates, self.step_bias, self.skip)
        gated, cache = ops.mamba(convolved, projected, weights, cache, batch, self.spec)
        return self.out.parts(ops, self.norm(ops, gated, batch), batch), cache


class GroupNorm(nnx.Module):
    """An RMS norm of each group's heads together. A group may span devices, so each of them norms all the heads."""

    def __init__(self, weights: Weights, config: MambaConfig) -> None:
        self.eps = config.norm_eps
        self.groups = config.spec.groups
        self.spans = config.heads.query_axis.cut(weights.shards).spans
        self.scale = nnx.data(weights.vector("mamba_norm", "weight", Axis("width", config.spec.inner_width)))

    def __call__(self, ops: Ops, x: Float[Array, "tokens share"], batch: Batch) -> Float[Array, "tokens share"]:
        if ops.axis.size == 1:
            return self._of_all_heads(ops, x, batch)
        shares = jnp.split(ops.axis.gather(x), ops.axis.size, axis=1)
        unpadded = [share[:, : len(span)] for share, span in zip(shares, self.spans, strict=True)]
        normed = self._of_all_heads(ops, jnp.concatenate(unpadded, axis=1), batch)
        # What follows this device's span meets the padding of the next matrix, which is zeros.
        share_width = x.shape[1]
        own_start = jnp.array([span.start for span in self.spans])[ops.axis.index()]
        return lax.dynamic_slice_in_dim(jnp.pad(normed, [(0, 0), (0, share_width)]), own_start, share_width, axis=1)

    def _of_all_heads(self, ops: Ops, x: Float[Array, "tokens inner"], batch: Batch) -> Float[Array, "tokens inner"]:
        scale = self.scale if self.groups == 1 else self.scale.reshape(self.groups, -1)
        return ops.norm(x.reshape(len(x), *scale.shape), scale, None, self.eps, False, batch).reshape(x.shape)
