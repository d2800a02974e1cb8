"""The Flax blocks that every family is built from. They hold weights and no other state."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from pallasite.model.attention import AttentionSpec, KVPages, Rotation
from pallasite.model.config import ExpertsConfig, LayerConfig, ModelConfig
from pallasite.model.ops.batch import Batch, FlatBatch
from pallasite.model.ops.reference import Activation, Ops, total
from pallasite.model.partition import shard_spec
from pallasite.model.routing import route
from pallasite.model.weights import Weights

Update = Float[Array, "*parts tokens width"]  # what a block adds to the residual stream; the next norm adds it


class Norm(nnx.Module):
    def __init__(self, weights: Weights, name: str, config: ModelConfig) -> None:
        self.eps, self.centered = config.norm_eps, config.centered_norms
        self.scale = nnx.data(weights.vector(name, "weight", (config.width,)))
        self.bias = nnx.data(weights.vector(name, "bias", (config.width,)) if config.norm_bias else None)

    def __call__(self, ops: Ops, x: Float[Array, "tokens width"], batch: Batch) -> Float[Array, "tokens width"]:
        return ops.norm(x, self.scale, self.bias, self.eps, self.centered, batch)

    def after_adding(
        self, ops: Ops, x: Float[Array, "tokens width"], update: Update, batch: Batch
    ) -> tuple[Float[Array, "tokens width"], Float[Array, "tokens width"]]:
        return ops.add_norm(x, update, self.scale, self.bias, self.eps, self.centered, batch)


class HeadNorms(nnx.Module):
    """RMS norms of each query head and each key head, as one call."""

    def __init__(self, weights: Weights, config: ModelConfig, spec: AttentionSpec) -> None:
        self.eps, self.spec = config.norm_eps, spec
        self.query = nnx.data(weights.vector("query_norm", "weight", (spec.head_size,)))
        self.key = nnx.data(weights.vector("key_norm", "weight", (spec.head_size,)))

    def __call__(self, ops: Ops, qkv: Float[Array, "tokens fused"], batch: Batch) -> Float[Array, "tokens fused"]:
        is_query = jnp.arange(self.spec.heads + self.spec.kv_heads) < self.spec.heads
        scales = jnp.where(is_query[:, None], self.query, self.key)
        heads, values = jnp.split(qkv, [scales.size], axis=1)
        normed = ops.norm(heads.reshape(-1, *scales.shape), scales, None, self.eps, False, batch)
        return jnp.concatenate([normed.reshape(heads.shape), values], axis=1)


class Linear(nnx.Module):
    """Projections of the same input are fused into one; `outputs` gives the size of each."""

    def __init__(self, weights: Weights, name: str, outputs: tuple[int, ...], inputs: int, bias: bool = False) -> None:
        self.matrix = nnx.data(weights.matrix(name, outputs, inputs))
        self.bias = nnx.data(weights.vector(name, "bias", outputs) if bias else None)

    def __call__(
        self,
        ops: Ops,
        x: Float[Array, "tokens inputs"],
        batch: Batch,
        activation: Activation | None = None,
    ) -> Float[Array, "tokens outputs"]:
        return ops.linear(x, self.matrix, batch, self.bias, activation)

    def parts(self, ops: Ops, x: Float[Array, "tokens inputs"], batch: Batch) -> Float[Array, "*parts tokens outputs"]:
        return ops.linear_parts(x, self.matrix, batch, self.bias)


class Attention(nnx.Module):
    """Multi-head, grouped or multi-query, by the number of KV heads."""

    def __init__(self, weights: Weights, config: ModelConfig, layer: LayerConfig) -> None:
        spec, self.spec = layer.attention, shard_spec(layer.attention, weights.shards)
        query_width, key_width = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        self.qkv = Linear(weights, "qkv", (query_width, key_width, key_width), config.width, config.qkv_bias)
        self.out = Linear(weights, "attention_out", (config.width,), query_width, config.attention_out_bias)
        self.limit = config.qkv_limit
        self.head_norms = nnx.data(HeadNorms(weights, config, self.spec) if config.head_norms else None)

    def __call__(
        self, ops: Ops, x: Float[Array, "tokens width"], rotation: Rotation | None, pages: KVPages, batch: FlatBatch
    ) -> tuple[Update, KVPages]:
        qkv = self.qkv.parts(ops, x, batch)
        if self.limit:
            qkv = jnp.clip(total(qkv), -self.limit, self.limit)
        if self.head_norms:
            qkv = self.head_norms(ops, total(qkv), batch)
        attended, pages = ops.attention(qkv, rotation, pages, batch, self.spec)
        return self.out.parts(ops, attended, batch), pages


class Mlp(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        self.activation = config.activation
        widths = (config.mlp_width,) * (2 if config.activation.gated else 1)
        self.up = Linear(weights, "mlp_in", widths, config.width, config.mlp_bias)
        self.down = Linear(weights, "mlp_out", (config.width,), config.mlp_width, config.mlp_bias)

    def __call__(self, ops: Ops, x: Float[Array, "tokens width"], batch: Batch) -> Update:
        return self.down.parts(ops, self.up(ops, x, batch, self.activation), batch)


class Experts(nnx.Module):
    """Many MLPs, of which a router picks a few for each token. Only those are read."""

    def __init__(self, weights: Weights, config: ModelConfig, experts: ExpertsConfig) -> None:
        self.config, self.activation = experts, config.activation
        widths = (experts.width,) * (2 if config.activation.gated else 1)
        self.router = Linear(weights, "router", (experts.count,), config.width)
        self.up = nnx.data(weights.matrix("experts_in", widths, config.width, experts.count))
        self.down = nnx.data(weights.matrix("experts_out", (config.width,), experts.width, experts.count))

    def __call__(self, ops: Ops, x: Float[Array, "tokens width"], batch: Batch) -> Update:
        routes = route(self.router(ops, x, batch), batch, self.config)
        hidden = ops.grouped_linear(x[routes.tokens], self.up, routes.batch)
        hidden = ops.activate(hidden, self.activation, routes.batch)
        return routes.mix(ops.grouped_linear(hidden, self.down, routes.batch))


class Layer(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig, layer: LayerConfig) -> None:
        self.attention_norm = Norm(weights, "attention_norm", config)
        self.attention = Attention(weights, config, layer)
        self.mlp_norm = Norm(weights, "mlp_norm", config)
        self.mlp = Experts(weights, config, layer.experts) if layer.experts else Mlp(weights, config)
        self.attention_out_norm = nnx.data(Norm(weights, "attention_out_norm", config) if config.output_norms else None)
        self.mlp_out_norm = nnx.data(Norm(weights, "mlp_out_norm", config) if config.output_norms else None)

    def __call__(
        self,
        ops: Ops,
        x: Float[Array, "tokens width"],
        update: Update,
        rotation: Rotation | None,
        pages: KVPages,
        batch: FlatBatch,
    ) -> tuple[Float[Array, "tokens width"], Update, KVPages]:
        def finished(share: Update, norm: Norm | None) -> Update:
            update = ops.all_reduce(share)
            return norm(ops, total(update), batch).astype(x.dtype) if norm else update

        with jax.named_scope("attention"):
            x, normed = self.attention_norm.after_adding(ops, x, update, batch)
            update, pages = self.attention(ops, normed, rotation, pages, batch)
            update = finished(update, self.attention_out_norm)
        with jax.named_scope("mlp"):
            x, normed = self.mlp_norm.after_adding(ops, x, update, batch)
            return x, finished(self.mlp(ops, normed, batch), self.mlp_out_norm), pages
