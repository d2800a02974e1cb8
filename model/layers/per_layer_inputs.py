"""Per-layer embeddings: each token has a small vector for every layer, which gates a third update of the stream."""

from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from pallasite.model.layers.linear import Linear
from pallasite.model.layers.lookup import look_up
from pallasite.model.layers.norms import Norm, NormConfig
from pallasite.model.ops.batch import Batch
from pallasite.model.ops.reference import Activation, Ops
from pallasite.model.weights import Weights
from pallasite.sharding.axes import Axis


@dataclass(frozen=True)
class PerLayerEmbeddingConfig:
    vocab_size: int
    count: int  # of vectors for each token; layers may have been dropped since
    size: int
    eps: float


@dataclass(frozen=True)
class PerLayerInputConfig:
    number: int  # which of a token's vectors the layer takes
    size: int
    activation: Activation
    norm: NormConfig


class PerLayerEmbedding(nnx.Module):
    """Half of each vector is looked up, and half is projected from the token's usual embedding."""

    def __init__(self, weights: Weights, config: PerLayerEmbeddingConfig, width: Axis) -> None:
        self.config = config
        vectors = Axis("per_layer", config.count * config.size)
        self.table = nnx.data(weights.matrix("per_layer_embedding", (Axis("vocab", config.vocab_size),), vectors))
        self.projection = Linear(weights, "per_layer_projection", (vectors,), width)
        self.norm_scale = nnx.data(weights.vector("per_layer_norm", "weight", Axis("per_layer", config.size)))

    def __call__(
        self, ops: Ops, token_ids: Int[Array, "tokens"], embedded: Float[Array, "tokens width"], batch: Batch
    ) -> Float[Array, "tokens count size"]:
        shape = (len(token_ids), self.config.count, self.config.size)
        found = look_up(ops, self.table, token_ids).reshape(shape) * self.config.size**0.5
        projected = self.projection(ops, embedded.astype(ops.dtype), batch).reshape(shape) * embedded.shape[1] ** -0.5
        normed = ops.norm(projected, jnp.broadcast_to(self.norm_scale, shape[1:]), None, self.config.eps, False, batch)
        return (normed + found) * 0.5**0.5


class PerLayerInput(nnx.Module):
    """Its matrices are small, so every tensor-parallel device has them whole."""

    def __init__(self, weights: Weights, config: PerLayerInputConfig, width: Axis) -> None:
        self.activation = config.activation
        size = Axis("per_layer", config.size)
        self.gate = Linear(weights, "per_layer_gate", (size,), width)
        self.out = Linear(weights, "per_layer_out", (width,), size)
        self.norm = Norm(weights, "per_layer_out_norm", config.norm, width)

    def __call__(
        self, ops: Ops, x: Float[Array, "tokens width"], vector: Float[Array, "tokens size"], batch: Batch
    ) -> Float[Array, "tokens width"]:
        gate = self.gate(ops, x.astype(ops.dtype), batch)
        hidden = ops.activate(jnp.concatenate([gate, vector], axis=1), self.activation, batch)
        return self.norm(ops, self.out(ops, hidden, batch), batch).astype(x.dtype)
