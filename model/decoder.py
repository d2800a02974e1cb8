"""The one decoder that every family configures."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from pallasite.model.config import ModelConfig
from pallasite.model.layers.layer import Layer, Stream
from pallasite.model.layers.lookup import look_up
from pallasite.model.layers.norms import Norm
from pallasite.model.layers.per_layer_inputs import PerLayerEmbedding
from pallasite.model.ops.attention_types import KVPages
from pallasite.model.ops.batch import FlatBatch, RowBatch, WantedRows
from pallasite.model.ops.reference import Ops, total
from pallasite.model.partition import TensorAxes
from pallasite.model.weights import Name, Weights
from pallasite.sharding.axes import Axis

Tap = Callable[[int, Stream], Stream]  # sees, and may change, the residual stream after that many layers

# Layers are unrolled, since a scan would copy each one's weights out of a stack. Like layers are traced once.
compiled_layer = jax.jit(Layer.__call__, static_argnums=1)


class Decoder(nnx.Module):
    """All the layers, or the `span` of them that is one pipeline stage."""

    def __init__(self, weights: Weights, config: ModelConfig, span: range | None = None) -> None:
        self.config = config
        self.span = span or range(len(config.layers))
        self.pool_layout = config.pool_layout(self.span, weights.shards)
        is_first = self.span.start == 0
        is_last = self.span.stop == len(config.layers)
        width = Axis("width", config.width)
        vocab = Axis("vocab", config.vocab_size)
        positions = Axis("positions", config.context_length)

        def table(name: str, rows: Axis, wanted: bool) -> Any:
            return nnx.data(weights.matrix(name, (rows,), width) if wanted else None)

        # The largest tensors come first, while there is most room to convert them.
        per_layer = config.embedding.per_layer
        self.per_layer_embedding = nnx.data(PerLayerEmbedding(weights, per_layer, width) if per_layer else None)
        self.embedding = table("embedding", vocab, is_first or (is_last and config.head.tied))
        self.head = table("head", vocab, is_last and not config.head.tied)
        self.positions = table("positions", positions, is_first and config.embedding.learned_positions)
        self.layers = nnx.List([Layer(weights.of_layer(index), config.layers[index], width) for index in self.span])
        self.final_norm = nnx.data(Norm(weights, "final_norm", config.head.norm, width) if is_last else None)

    def __call__(
        self,
        ops: Ops,
        inputs: Int[Array, "tokens"] | Stream,
        pool: Sequence[KVPages],
        batches: Sequence[FlatBatch],
        tap: Tap | None = None,
        run_layer: Callable[..., Any] = compiled_layer,
        wanted: WantedRows | None = None,
    ) -> tuple[Stream, list[KVPages]]:
        """From token ids, or the stage before, to the last layer's output and the pool with the new keys and values.

        There is a batch for each of the config's `layer_groups`. They differ only in their pages.
        `run_layer` calls a layer, with the arguments of `Layer.__call__`; training rematerializes it.
        With `wanted`, the output has only those rows, and the last feed-forward skips the others.
        """
        pool = list(pool)
        positions = batches[0].positions
        x = inputs if self.span.start else self.embed(ops, inputs)
        update = jnp.zeros_like(x) if self.positions is None else ops.lookup(self.positions, positions)
        embeddings = self.per_layer_embedding(ops, inputs, x, batches[0]) if self.per_layer_embedding else None
        rotaries = [self.config.layers[index].mixer.rotary for index in self.span]
        rotations = {rotary: rotary and rotary.at(positions) for rotary in dict.fromkeys(rotaries)}

        for index, layer, rotary, place in zip(self.span, self.layers, rotaries, self.pool_layout.places, strict=True):
            if tap:
                x = tap(index, x + total(update))
                update = jnp.zeros_like(x)
            with jax.named_scope(f"layer_{index}"):
                cache, batch = pool[place.array], batches[place.group]
                own_input = self.config.layers[index].per_layer_input
                own = embeddings[:, own_input.number] if own_input and embeddings is not None else None
                if place.view and isinstance(cache, KVPages):  # training has no pages
                    batch = place.view.batch(batch)
                run = partial(run_layer, wanted=wanted) if wanted and index == self.span[-1] else run_layer
                x, update, pool[place.array] = run(layer, ops, x, update, rotations[rotary], cache, batch, own)
        x += total(update)
        if tap and self.final_norm:  # any other stage's output is tapped by the next, before its first layer
            x = tap(self.span.stop, x)
        return x, pool

    def without_layers(self) -> "Decoder":
        """Enough for `logits`. A compiled program pays for each of its arguments, used or not."""
        bare = jax.tree.map(lambda leaf: leaf, self)
        bare.layers = nnx.List()
        bare.per_layer_embedding = nnx.data(None)
        return bare

    @jax.named_scope("embed")
    def embed(self, ops: Ops, token_ids: Int[Array, "tokens"]) -> Stream:
        return look_up(ops, self.embedding, token_ids) * self.config.embedding.scale

    @jax.named_scope("head")
    def logits(self, ops: Ops, hidden: Float[Array, "rows width"], batch: RowBatch) -> Float[Array, "rows vocab"]:
        assert self.final_norm is not None, "only the last stage has a head"
        return self.logits_of_normed(ops, self.final_norm(ops, hidden, batch), batch)

    def logits_of_normed(
        self, ops: Ops, normed: Float[Array, "rows width"], batch: RowBatch
    ) -> Float[Array, "rows vocab"]:
        share = ops.linear(normed, self.embedding if self.config.head.tied else self.head, batch)
        logits = ops.axis.gather(share)[:, : self.config.vocab_size]
        if self.config.head.scale != 1:
            logits *= self.config.head.scale
        cap = self.config.head.soft_cap
        return cap * jnp.tanh(logits / cap) if cap else logits


def matrix_count(config: ModelConfig) -> int:
    """How many matrices the blocks ask for. Building blocks is slow, so each kind of layer is built once."""
    kinds = Counter(config.layers)
    copies: dict[int | None, int] = dict(enumerate(kinds.values()))  # by layer; the tables have none
    asked: dict[Name, TensorAxes] = {}
    Decoder(Weights(asked.__setitem__), replace(config, layers=tuple(kinds)))
    return sum(copies.get(name.layer, 1) for name, axes in asked.items() if axes.inputs is not None)
