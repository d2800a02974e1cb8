"""Softmax attention: multi-head, grouped or multi-query, by the number of KV heads."""

from dataclasses import dataclass, replace
from typing import Self

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from pallasite.model.layers.cache import BorrowedKV, PagedKV
from pallasite.model.layers.layer import Stream
from pallasite.model.layers.linear import Linear, Update
from pallasite.model.layers.norms import HeadNorms, JointNorms
from pallasite.model.layers.rotary import QueryGrowth, Rotary
from pallasite.model.ops.attention_types import AttentionSpec, KVPages, Rotation
from pallasite.model.ops.batch import FlatBatch
from pallasite.model.ops.reference import Activation, Ops, total
from pallasite.model.weights import Weights
from pallasite.sharding.axes import Axis, Heads


@dataclass(frozen=True)
class AttentionConfig:
    spec: AttentionSpec  # the heads and their scores, as the op needs them
    rotary: Rotary | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qkv_limit: float | None = None  # queries, keys and values are clipped to this size
    head_norm_eps: float | None = None  # if given, each query and key head is normed before it is rotated
    normed_values: bool = False  # and so is each value head, with no scale
    joint_norm_eps: float | None = None  # if given, all the query heads are normed as one, and all the key heads
    values_are_keys: bool = False  # as they are before their norm and rotation
    query_growth: QueryGrowth | None = None
    sinks: bool = False  # each head has a stored score, which takes its share of the softmax and yields nothing
    output_gate: bool = False  # "qkv" has a fourth part, shaped like the queries, whose sigmoid multiplies the result

    @property
    def cache(self) -> PagedKV | BorrowedKV:
        if self.spec.borrows_cache:
            return BorrowedKV(self.spec.kv_shape, self.spec.window)
        return PagedKV(self.spec.kv_shape, self.spec.window)

    @property
    def flops_per_cached_token(self) -> int:
        return 4 * self.spec.heads * self.spec.head_size  # a multiplication and an addition, for a key and a value

    @property
    def heads(self) -> Heads:
        return Heads(self.spec.heads, self.spec.kv_heads, self.spec.head_size)

    def sharded(self, shards: int) -> Self:
        queries, keys = self.heads.cuts(shards)
        slopes = self.spec.alibi_slopes
        if slopes:  # a spec holds those of every device in turn, with zeros for the heads that are padding
            slopes = tuple(
                slopes[span[index]] if index < len(span) else 0.0
                for span in queries.spans
                for index in range(queries.size)
            )
        return replace(self, spec=replace(self.spec, heads=queries.size, kv_heads=keys.size, alibi_slopes=slopes))

    def build(self, weights: Weights, width: Axis) -> "Attention":
        return Attention(weights, self, width)


class Attention(nnx.Module):
    def __init__(self, weights: Weights, config: AttentionConfig, width: Axis) -> None:
        self.spec = config.sharded(weights.shards).spec
        self.limit = config.qkv_limit
        self.is_gated = config.output_gate
        self.query_growth = config.query_growth
        self.values_are_keys = config.values_are_keys and not config.spec.borrows_cache
        self.qkv = Linear(weights, *_projection(config), width, config.qkv_bias)
        self.out = Linear(weights, "attention_out", (width,), config.heads.query_axis, config.out_bias)
        self.head_norms = nnx.data(_norms(weights, config, self.spec))
        self.sinks = nnx.data(
            weights.vector("sinks", "weight", config.heads.query_axis_of(1)) if config.sinks else None
        )

    def __call__(
        self, ops: Ops, x: Stream, rotation: Rotation | None, cache: KVPages, batch: FlatBatch
    ) -> tuple[Update, KVPages]:
        qkv = self.qkv.parts(ops, x, batch)
        gate = None
        if self.is_gated:
            qkv, gate = jnp.split(total(qkv), [self.spec.fused_heads * self.spec.head_size], axis=1)
        attended, cache = ops.attention(self._prepared(ops, qkv, batch), rotation, cache, batch, self.spec, self.sinks)
        if gate is not None:
            attended = ops.activate(jnp.concatenate([gate, attended], axis=1), Activation("sigmoid", gated=True), batch)
        return self.out.parts(ops, attended, batch), cache

    def _prepared(
        self, ops: Ops, qkv: Float[Array, "*parts tokens projected"], batch: FlatBatch
    ) -> Float[Array, "*_parts tokens fused"]:
        """All that happens between the projection and the rotation."""
        query_size = self.spec.heads * self.spec.head_size
        if self.values_are_keys:
            qkv = jnp.concatenate([qkv, qkv[..., query_size:]], axis=-1)
        if self.limit:
            qkv = jnp.clip(total(qkv), -self.limit, self.limit)
        if self.head_norms:
            qkv = self.head_norms(ops, total(qkv), batch)
        if self.query_growth:
            is_query = jnp.arange(qkv.shape[-1]) < query_size
            qkv *= jnp.where(is_query, self.query_growth.at(batch.positions)[:, None], 1)
        return qkv


def _projection(config: AttentionConfig) -> tuple[str, tuple[Axis, ...]]:
    """The name and the parts of the first matrix."""
    queries, keys = config.heads.query_axis, config.heads.kv_axis
    if config.spec.borrows_cache:
        return "query", (queries,)
    if config.values_are_keys:
        return "query_and_key", (queries, keys)
    return "qkv", (queries, keys, keys, queries) if config.output_gate else (queries, keys, keys)


def _norms(weights: Weights, config: AttentionConfig, own_spec: AttentionSpec) -> HeadNorms | JointNorms | None:
    if config.head_norm_eps is not None:
        return HeadNorms(weights, config.head_norm_eps, own_spec, config.normed_values)
    if config.joint_norm_eps is not None:
        return JointNorms(weights, config.joint_norm_eps, config.heads)
    return None
