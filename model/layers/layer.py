"""A layer is a mixer, which moves information between tokens, a feed-forward, which does not, and their norms."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from pallasite.model.layers.cache import CacheSpec
from pallasite.model.layers.linear import Update
from pallasite.model.layers.norms import Norm, NormConfig
from pallasite.model.layers.per_layer_inputs import PerLayerInput, PerLayerInputConfig
from pallasite.model.layers.rotary import Rotary
from pallasite.model.ops.attention_types import KVPages, Rotation
from pallasite.model.ops.batch import Batch, FlatBatch, WantedRows
from pallasite.model.ops.reference import Ops, total
from pallasite.model.patch import FEED_FORWARD, MIXER
from pallasite.model.weights import Weights
from pallasite.sharding.axes import Axis

Stream = Float[Array, "tokens width"]  # the residual stream, or its norm
BlockTap = Callable[[str, Update], Update]  # sees, and may change, what the block at that site adds to the stream


class Mixer(Protocol):
    def __call__(
        self, ops: Ops, x: Stream, rotation: Rotation | None, cache: Any, batch: FlatBatch
    ) -> tuple[Update, Any]:
        """This device's share of the update, and its pages or state slots with the batch's tokens in them."""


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
    input_norm: NormConfig | None  # of the residual stream, before each of the two
    output_norm: NormConfig | None = None  # of what each of the two adds to the stream
    feed_forward_has_norms: bool = False  # and so takes the stream as it is
    parallel: bool = False  # both take norms of the layer's input, and their sum is one update
    update_scale: float = 1.0  # multiplies what each of the two adds
    per_layer_input: PerLayerInputConfig | None = None
    scales_stream: bool = False  # a stored number multiplies the layer's whole output

    def sharded(self, shards: int) -> Self:
        return replace(self, mixer=self.mixer.sharded(shards), feed_forward=self.feed_forward.sharded(shards))


class Layer(nnx.Module):
    """Its attributes are public, as the paths of `llm.model`: any mixer is `attention`, and any feed-forward `mlp`."""

    def __init__(self, weights: Weights, config: LayerConfig, width: Axis) -> None:
        def norm(name: str, kind: NormConfig | None) -> Norm | None:
            return nnx.data(Norm(weights, name, kind, width) if kind else None)

        self.is_parallel = config.parallel
        self.update_scale = config.update_scale
        self.mlp_has_norms = config.feed_forward_has_norms
        self.attention_norm = norm("attention_norm", config.input_norm)
        self.attention = config.mixer.build(weights, width)
        self.mlp_norm = norm("mlp_norm", None if config.feed_forward_has_norms else config.input_norm)
        self.mlp = config.feed_forward.build(weights, width)
        self.attention_out_norm = norm("attention_out_norm", config.output_norm)
        self.mlp_out_norm = norm("mlp_out_norm", config.output_norm)
        own_input = config.per_layer_input
        self.per_layer_input = nnx.data(PerLayerInput(weights, own_input, width) if own_input else None)
        scale = weights.vector("stream_scale", "weight", Axis("width", 1)) if config.scales_stream else None
        self.stream_scale = nnx.data(scale)

    def __call__(
        self,
        ops: Ops,
        x: Stream,
        update: Update,
        rotation: Rotation | None,
        cache: KVPages,
        batch: FlatBatch,
        own_embedding: Float[Array, "tokens size"] | None = None,
        tap: BlockTap = lambda site, update: update,
        wanted: WantedRows | None = None,
    ) -> tuple[Stream, Update, KVPages]:
        """The stream travels as `x` and an `update` not yet added to it, since each norm's kernel also adds.

        Every token goes into the cache, but only the `wanted` rows go on from there.
        """
        rows: Batch = batch
        with jax.named_scope("attention"):
            x, normed = _added_and_normed(ops, x, update, self.attention_norm, batch)
            share, cache = self.attention(ops, normed, rotation, cache, batch)
            if wanted:
                x, share, own_embedding = jax.tree.map(wanted.take, (x, share, own_embedding))
                rows = wanted.of(batch)
            if not self.is_parallel:
                update = tap(MIXER, self._finished(ops, share, self.attention_out_norm, rows))
        with jax.named_scope("mlp"):
            if self.is_parallel and self.mlp_norm:  # the two shares need only one all-reduce
                mlp_share = self.mlp(ops, self.mlp_norm(ops, x, rows), rows)
                share = tap(MIXER, total(share)) + tap(FEED_FORWARD, total(mlp_share))
                update = self._finished(ops, share, self.mlp_out_norm, rows)
            else:
                x, normed = _added_and_normed(ops, x, update, self.mlp_norm, rows)
                share = self.mlp(ops, x if self.mlp_has_norms else normed, rows)
                update = tap(FEED_FORWARD, self._finished(ops, share, self.mlp_out_norm, rows))
        if self.per_layer_input and own_embedding is not None:
            x += total(update)
            update = self.per_layer_input(ops, x, own_embedding, rows)
        if self.stream_scale is not None:
            return (x + total(update)) * self.stream_scale, jnp.zeros_like(x), cache
        return x, update, cache

    def _finished(self, ops: Ops, share: Update, norm: Norm | None, batch: Batch) -> Update:
        update = ops.all_reduce(share)
        if norm:
            update = norm(ops, total(update), batch).astype(jnp.float32)
        if self.update_scale == 1:
            return update
        # XLA would fuse the product into some of the sums that follow and not into others, and the bits would differ.
        return jax.lax.optimization_barrier(update * self.update_scale)


def _added_and_normed(ops: Ops, x: Stream, update: Update, norm: Norm | None, batch: Batch) -> tuple[Stream, Stream]:
    """The stream with its update, and what a block takes of it."""
    if norm:
        return norm.after_adding(ops, x, update, batch)
    x += total(update)
    return x, x.astype(ops.dtype)
