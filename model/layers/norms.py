"""Norms of the residual stream, and of attention's heads."""

from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from pallasite.model.layers.linear import Update
from pallasite.model.ops import fixed_order
from pallasite.model.ops.attention_types import AttentionSpec
from pallasite.model.ops.batch import Batch
from pallasite.model.ops.reference import Ops
from pallasite.model.weights import Weights
from pallasite.sharding.axes import Axis, Heads


@dataclass(frozen=True)
class NormConfig:
    eps: float
    centered: bool = False  # layer norm in place of RMS norm
    bias: bool = False


class Norm(nnx.Module):
    def __init__(self, weights: Weights, name: str, config: NormConfig, width: Axis) -> None:
        self.eps = config.eps
        self.centered = config.centered
        self.scale = nnx.data(weights.vector(name, "weight", width))
        self.bias = nnx.data(weights.vector(name, "bias", width) if config.bias else None)

    def __call__(self, ops: Ops, x: Float[Array, "tokens width"], batch: Batch) -> Float[Array, "tokens width"]:
        return ops.norm(x, self.scale, self.bias, self.eps, self.centered, batch)

    def after_adding(
        self, ops: Ops, x: Float[Array, "tokens width"], update: Update, batch: Batch
    ) -> tuple[Float[Array, "tokens width"], Float[Array, "tokens width"]]:
        """The residual stream with `update` added, and its norm, from one kernel."""
        return ops.add_norm(x, update, self.scale, self.bias, self.eps, self.centered, batch)


class HeadNorms(nnx.Module):
    """RMS norms of each query head and each key head, and perhaps of each value head with no scale, as one call."""

    def __init__(self, weights: Weights, eps: float, spec: AttentionSpec, of_values: bool = False) -> None:
        self.eps = eps
        self.spec = spec
        self.of_values = of_values
        head = Axis("head", spec.head_size)
        self.query = nnx.data(weights.vector("query_norm", "weight", head))
        self.key = nnx.data(None if spec.borrows_cache else weights.vector("key_norm", "weight", head))

    def __call__(self, ops: Ops, qkv: Float[Array, "tokens fused"], batch: Batch) -> Float[Array, "tokens fused"]:
        scales = self._scales()
        wanted, others = jnp.split(qkv, [scales.size], axis=1)
        normed = ops.norm(wanted.reshape(-1, *scales.shape), scales, None, self.eps, False, batch)
        return jnp.concatenate([normed.reshape(wanted.shape), others], axis=1)

    def _scales(self) -> Float[Array, "normed_heads head"]:
        spec = self.spec
        if self.key is None:
            return jnp.broadcast_to(self.query, (spec.heads, spec.head_size))
        first_value = spec.heads + spec.kv_heads
        head = jnp.arange(spec.fused_heads if self.of_values else first_value)[:, None]
        return jnp.where(head < spec.heads, self.query, jnp.where(head < first_value, self.key, 1))


class JointNorms(nnx.Module):
    """One RMS norm over all the query heads together, and one over all the key heads."""

    def __init__(self, weights: Weights, eps: float, heads: Heads) -> None:
        self.eps = eps
        self.query = nnx.data(weights.vector("query_norm", "weight", heads.query_axis))
        self.key = nnx.data(weights.vector("key_norm", "weight", heads.kv_axis))
        # On all devices together, where a KV head may be on several.
        self.query_elements = sum(map(len, heads.query_axis.cut(weights.shards).spans))
        self.key_elements = sum(map(len, heads.kv_axis.cut(weights.shards).spans))

    def __call__(self, ops: Ops, qkv: Float[Array, "tokens fused"], batch: Batch) -> Float[Array, "tokens fused"]:
        queries, keys, values = jnp.split(qkv, [len(self.query), len(self.query) + len(self.key)], axis=1)
        if ops.axis.size == 1:
            queries = ops.norm(queries, self.query, None, self.eps, False, batch)
            keys = ops.norm(keys, self.key, None, self.eps, False, batch)
        else:
            squares = ops.axis.sum(jnp.hstack([fixed_order.row_sums(part * part) for part in (queries, keys)]))
            inverse = 1 / jnp.sqrt(squares / jnp.array([self.query_elements, self.key_elements]) + self.eps)
            queries = queries * inverse[:, :1] * self.query
            keys = keys * inverse[:, 1:] * self.key
        return jnp.concatenate([queries, keys, values], axis=1)
