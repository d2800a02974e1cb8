"""A layer is a mixer, which moves information between tokens, a feed-forward, which does not, and their norms."""

from dataclasses import dataclass, replace
from typing import Protocol, Self

import jax
from flax import nnx
from jaxtyping import Array, Float

from pallasite.model.layers.cache import CacheSpec
from pallasite.model.layers.linear import Update
from pallasite.model.layers.norms import Norm, NormConfig
from pallasite.model.layers.rotary import Rotary
from pallasite.model.ops.attention_types import KVPages, Rotation
from pallasite.model.ops.batch import Batch, FlatBatch
from pallasite.model.ops.reference import Ops, total
from pallasite.model.weights import Weights
from pallasite.sharding.axes import Axis

Stream = Float[Array, "tokens width"]  # the residual stream, or its norm


class Mixer(Protocol):
    def __call__(
        self, ops: Ops, x: Stream, rotation: Rotation | None, cache: KVPages, batch: FlatBatch
    ) -> tuple[Update, KVPages]:
        """This device's share of the update, and the cache with the batch's tokens in it."""


class MixerConfig(Protocol):
    """All that the decoder, the pool, sharding and `plan` know of a mixer."""

    @property
    def cache(self) -> CacheSpec:
        """What it keeps of a sequence from one step to the next."""

    @property
    def rotary(self) -> Rotary | None:
        """The decoder computes these angles once a step, for all the layers that have the same."""

    @property
    def flops_per_cached_token(self) -> int:
        """The arithmetic of one query on one token of its context."""

    def sharded(self, shards: int) -> Self:
        """The sizes of one tensor-parallel device's share, padding included."""

    def build(self, weights: Weights, width: Axis) -> Mixer: ...


class FeedForward(Protocol):
    def __call__(self, ops: Ops, x: Stream, batch: Batch) -> Update:
        """This device's share of the update."""


class FeedForwardConfig(Protocol):
    """All that the decoder, memory sizing, sharding and `plan` know of a feed-forward."""

    @property
    def hidden_width(self) -> int:
        """How many hidden units a token activates."""

    @property
    def expert_share(self) -> float:
        """The part of its experts that a token uses; zero if it has none."""

    def sharded(self, shards: int) -> Self:
        """The sizes of one tensor-parallel device's share, padding included."""

    def build(self, weights: Weights, width: Axis) -> FeedForward: ...


@dataclass(frozen=True)
class LayerConfig:
    mixer: MixerConfig
    feed_forward: FeedForwardConfig
    input_norm: NormConfig  # of the residual stream, before each of the two
    output_norm: NormConfig | None = None  # of what each of the two adds to the stream

    def sharded(self, shards: int) -> Self:
        return replace(self, mixer=self.mixer.sharded(shards), feed_forward=self.feed_forward.sharded(shards))


class Layer(nnx.Module):
    """Its attributes are public, as the paths of `llm.model`: any mixer is `attention`, and any feed-forward `mlp`."""

    def __init__(self, weights: Weights, config: LayerConfig, width: Axis) -> None:
        def output_norm(name: str) -> Norm | None:
            return nnx.data(Norm(weights, name, config.output_norm, width) if config.output_norm else None)

        self.attention_norm = Norm(weights, "attention_norm", config.input_norm, width)
        self.attention = config.mixer.build(weights, width)
        self.mlp_norm = Norm(weights, "mlp_norm", config.input_norm, width)
        self.mlp = config.feed_forward.build(weights, width)
        self.attention_out_norm = output_norm("attention_out_norm")
        self.mlp_out_norm = output_norm("mlp_out_norm")

    def __call__(
        self, ops: Ops, x: Stream, update: Update, rotation: Rotation | None, cache: KVPages, batch: FlatBatch
    ) -> tuple[Stream, Update, KVPages]:
        """The stream travels as `x` and an `update` not yet added to it, since each norm's kernel also adds."""

        def finished(share: Update, norm: Norm | None) -> Update:
            whole = ops.all_reduce(share)
            return norm(ops, total(whole), batch).astype(x.dtype) if norm else whole

        with jax.named_scope("attention"):
            x, normed = self.attention_norm.after_adding(ops, x, update, batch)
            share, cache = self.attention(ops, normed, rotation, cache, batch)
            update = finished(share, self.attention_out_norm)
        with jax.named_scope("mlp"):
            x, normed = self.mlp_norm.after_adding(ops, x, update, batch)
            share = self.mlp(ops, normed, batch)
            update = finished(share, self.mlp_out_norm)
        return x, update, cache
