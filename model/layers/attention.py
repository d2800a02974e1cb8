"""Softmax attention: multi-head, grouped or multi-query, by the number of KV heads."""

from dataclasses import dataclass, replace
from typing import Self

import jax.numpy as jnp
from flax import nnx

from pallasite.model.layers.cache import PagedKV
from pallasite.model.layers.layer import Stream
from pallasite.model.layers.linear import Linear, Update
from pallasite.model.layers.norms import HeadNorms
from pallasite.model.layers.rotary import Rotary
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
    output_gate: bool = False  # "qkv" has a fourth part, shaped like the queries, whose sigmoid multiplies the result

    @property
    def cache(self) -> PagedKV:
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
        queries, keys = config.heads.query_axis, config.heads.kv_axis
        self.is_gated = config.output_gate
        outputs = (queries, keys, keys, queries) if config.output_gate else (queries, keys, keys)
        self.qkv = Linear(weights, "qkv", outputs, width, config.qkv_bias)
        self.out = Linear(weights, "attention_out", (width,), queries, config.out_bias)
        eps = config.head_norm_eps
        self.head_norms = nnx.data(None if eps is None else HeadNorms(weights, eps, self.spec))

    def __call__(
        self, ops: Ops, x: Stream, rotation: Rotation | None, cache: KVPages, batch: FlatBatch
    ) -> tuple[Update, KVPages]:
        qkv = self.qkv.parts(ops, x, batch)
        gate = None
        if self.is_gated:
            qkv, gate = jnp.split(total(qkv), [self.spec.fused_heads * self.spec.head_size], axis=1)
        if self.limit:
            qkv = jnp.clip(total(qkv), -self.limit, self.limit)
        if self.head_norms:
            qkv = self.head_norms(ops, total(qkv), batch)
        attended, cache = ops.attention(qkv, rotation, cache, batch, self.spec)
        if gate is not None:
            attended = ops.activate(jnp.concatenate([gate, attended], axis=1), Activation("sigmoid", gated=True), batch)
        return self.out.parts(ops, attended, batch), cache
