"""Multi-head latent attention: every head's keys and values are projections of one small cached vector a token."""

from dataclasses import dataclass, replace
from typing import Self

import jax.numpy as jnp
from flax import nnx

from pallasite.model.layers.cache import PagedLatents
from pallasite.model.layers.layer import Stream
from pallasite.model.layers.linear import Linear, Update
from pallasite.model.layers.norms import Norm, NormConfig
from pallasite.model.layers.rotary import Rotary
from pallasite.model.ops.attention_types import KVPages, Rotation
from pallasite.model.ops.batch import FlatBatch
from pallasite.model.ops.latent_types import LatentInputs, LatentSpec
from pallasite.model.ops.reference import Ops
from pallasite.model.weights import Weights
from pallasite.sharding.axes import Axis, Heads


@dataclass(frozen=True)
class LatentAttentionConfig:
    spec: LatentSpec
    rotary: Rotary
    norm: NormConfig  # of each latent
    query_rank: int | None = None  # if given, queries too come from a latent, which is not cached
    bias: bool = False  # of the projections to the latents, and of the output's

    @property
    def cache(self) -> PagedLatents:
        return PagedLatents(self.spec.shape)

    @property
    def flops_per_cached_token(self) -> int:
        return 2 * self.spec.heads * (2 * self.spec.rank + self.spec.rotary_size)  # a latent is both key and value

    @property
    def heads(self) -> Heads:
        """Tensor-parallel devices share out the heads, and each caches all the latents."""
        return Heads(self.spec.heads, self.spec.heads, self.spec.value_size)

    def sharded(self, shards: int) -> Self:
        queries, _ = self.heads.cuts(shards)
        return replace(self, spec=replace(self.spec, heads=queries.size))

    def build(self, weights: Weights, width: Axis) -> "LatentAttention":
        return LatentAttention(weights, self, width)


class LatentAttention(nnx.Module):
    def __init__(self, weights: Weights, config: LatentAttentionConfig, width: Axis) -> None:
        self.spec = spec = config.sharded(weights.shards).spec
        latent = Axis("latent", spec.rank)
        cached = Axis("latent", spec.rank + spec.rotary_size)
        queries = config.heads.query_axis_of(spec.key_size + spec.rotary_size)
        keys_and_values = config.heads.query_axis_of(spec.key_size + spec.value_size)
        self.query_norm: Norm | None
        if config.query_rank:
            query_latent = Axis("latent", config.query_rank)
            self.down = Linear(weights, "latents_down", (cached, query_latent), width, config.bias)
            self.query_norm = Norm(weights, "query_latent_norm", config.norm, query_latent)
            self.query = Linear(weights, "query_up", (queries,), query_latent)
        else:
            self.down = Linear(weights, "latent_down", (cached,), width, config.bias)
            self.query_norm = nnx.data(None)
            self.query = Linear(weights, "query", (queries,), width)
        self.norm = Norm(weights, "latent_norm", config.norm, latent)
        self.up = nnx.data(weights.matrix("latent_up", (keys_and_values,), latent))
        self.out = Linear(weights, "attention_out", (width,), config.heads.query_axis, config.bias)

    def __call__(
        self, ops: Ops, x: Stream, rotation: Rotation | None, cache: KVPages, batch: FlatBatch
    ) -> tuple[Update, KVPages]:
        assert rotation is not None
        ends = [self.spec.rank, self.spec.rank + self.spec.rotary_size]
        latents, rotary_keys, query_latents = jnp.split(self.down(ops, x, batch), ends, axis=1)
        query_inputs = self.query_norm(ops, query_latents, batch) if self.query_norm else x
        inputs = LatentInputs(self.query(ops, query_inputs, batch), self.norm(ops, latents, batch), rotary_keys)
        attended, cache = ops.latent_attention(inputs, self.up, rotation, cache, batch, self.spec)
        return self.out.parts(ops, attended, batch), cache
