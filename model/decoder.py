"""The one decoder that every family configures."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from pallasite.model.attention import KVPages
from pallasite.model.blocks import Layer, Norm
from pallasite.model.config import ModelConfig
from pallasite.model.matrix import Matrix
from pallasite.model.ops.batch import FlatBatch, RowBatch
from pallasite.model.ops.reference import Ops, total
from pallasite.model.weights import Weights

Stream = Float[Array, "tokens width"]
Tap = Callable[[int, Stream], Stream]  # sees, and may change, the residual stream after that many layers

# Layers are unrolled, since a scan would copy each one's weights out of a stack. Like layers are traced once.
_run_layer = jax.jit(Layer.__call__, static_argnums=1)


class Decoder(nnx.Module):
    """All the layers, or the `span` of them that is one pipeline stage."""

    def __init__(self, weights: Weights, config: ModelConfig, span: range | None = None) -> None:
        def table(name: str, rows: int, wanted: bool) -> Matrix | None:
            return nnx.data(weights.matrix(name, (rows,), config.width) if wanted else None)

        self.config, self.span = config, span or range(len(config.layers))
        first, last, tied = self.span.start == 0, self.span.stop == len(config.layers), config.tied_embeddings
        # The largest tensors come first, while there is most room to convert them.
        self.embedding = table("embedding", config.vocab_size, first or (last and tied))
        self.head = table("head", config.vocab_size, last and not tied)
        self.positions = table("positions", config.context_length, first and config.learned_positions)
        self.layers = nnx.List([Layer(weights.of_layer(i), config, config.layers[i]) for i in self.span])
        self.final_norm = nnx.data(Norm(weights, "final_norm", config) if last else None)

    def __call__(
        self,
        ops: Ops,
        inputs: Int[Array, "tokens"] | Stream,
        pool: Sequence[KVPages],
        batches: Sequence[FlatBatch],
        tap: Tap | None = None,
    ) -> tuple[Stream, list[KVPages]]:
        """From token ids, or the stage before, to the last layer's output and the pool with the new keys and values.

        Each group of layers has its batch.
        """
        config, positions, pool = self.config, batches[0].positions, list(pool)
        x = inputs if self.span.start else self.embed(ops, inputs)
        update = jnp.zeros_like(x) if self.positions is None else ops.lookup(self.positions, positions)
        rotaries = dict.fromkeys(config.layers[index].rotary for index in self.span)
        rotations = {rotary: rotary and rotary.at(positions) for rotary in rotaries}
        places = config.layer_groups.within(self.span).places
        for index, layer, (group, array) in zip(self.span, self.layers, places, strict=True):
            if tap:
                x, update = tap(index, x + total(update)), jnp.zeros_like(x)
            with jax.named_scope(f"layer_{index}"):
                rotation = rotations[config.layers[index].rotary]
                x, update, pool[array] = _run_layer(layer, ops, x, update, rotation, pool[array], batches[group])
        x += total(update)
        return tap(self.span.stop, x) if tap and self.final_norm else x, pool

    def without_layers(self) -> "Decoder":
        """Enough for `logits`. A compiled program pays for each of its arguments, used or not."""
        bare = jax.tree.map(lambda leaf: leaf, self)
        bare.layers = nnx.List()
        return bare

    def on_windows(self, ops: Ops, token_ids: Int[Any, "windows length"]) -> Stream:
        """The last layer's output, from ops that attend within each window and need no cache."""
        groups, size = self.config.layer_groups, token_ids.size
        unused: Any = None
        batch = FlatBatch(jnp.arange(size) % token_ids.shape[1], unused, unused, jnp.array([0, size]), unused, unused)
        return self(ops, jnp.asarray(token_ids.ravel()), [unused] * groups.depth, [batch] * len(groups.windows))[0]

    @jax.named_scope("embed")
    def embed(self, ops: Ops, token_ids: Int[Array, "tokens"]) -> Stream:
        assert self.embedding is not None
        if ops.axis.size == 1:
            return ops.lookup(self.embedding, token_ids) * self.config.embedding_scale
        rows = token_ids - ops.axis.index() * self.embedding.shape[0]
        held = (rows >= 0) & (rows < self.embedding.shape[0])
        own = jnp.where(held[:, None], ops.lookup(self.embedding, jnp.where(held, rows, 0)), 0)
        return ops.axis.sum(own) * self.config.embedding_scale

    @jax.named_scope("head")
    def logits(self, ops: Ops, hidden: Float[Array, "rows width"], batch: RowBatch) -> Float[Array, "rows vocab"]:
        head, cap = self.embedding if self.head is None else self.head, self.config.logit_cap
        assert self.final_norm is not None and head is not None
        share = ops.linear(self.final_norm(ops, hidden, batch), head, batch)
        logits = ops.axis.gather(share)[:, : self.config.vocab_size]
        return cap * jnp.tanh(logits / cap) if cap else logits
