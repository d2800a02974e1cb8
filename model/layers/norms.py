"""Norms of the residual stream, and of attention's heads."""

from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from pallasite.model.layers.linear import Update
from pallasite.model.ops.attention_types import AttentionSpec
from pallasite.model.ops.batch import Batch
from pallasite.model.ops.reference import Ops
from pallasite.model.weights import Weights
from pallasite.sharding.axes import Axis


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
    """RMS norms of each query head and each key head, as one call."""

    def __init__(self, weights: Weights, eps: float, spec: AttentionSpec) -> None:
        self.eps = eps
        self.spec = spec
        head = Axis("head", spec.head_size)
        self.query = nnx.data(weights.vector("query_norm", "weight", head))
        self.key = nnx.data(weights.vector("key_norm", "weight", head))

    def __call__(self, ops: Ops, qkv: Float[Array, "tokens fused"], batch: Batch) -> Float[Array, "tokens fused"]:
        is_query = jnp.arange(self.spec.heads + self.spec.kv_heads) < self.spec.heads
        scales = jnp.where(is_query[:, None], self.query, self.key)
        queries_and_keys, values = jnp.split(qkv, [scales.size], axis=1)
        normed = ops.norm(queries_and_keys.reshape(-1, *scales.shape), scales, None, self.eps, False, batch)
        return jnp.concatenate([normed.reshape(queries_and_keys.shape), values], axis=1)
