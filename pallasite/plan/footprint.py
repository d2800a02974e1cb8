"""The bytes that a model holds and the work that its steps do, counted on the engine's own blocks."""

import functools
import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallasite.model.checkpoints.kept_formats import KeptFormats, random_codes
from pallasite.model.config import ModelConfig
from pallasite.model.decoder import Decoder
from pallasite.model.formats.matrix import AnyMatrix, Matrix, PackedMatrix
from pallasite.model.layers.cache import BorrowedKV, CacheSpec, FixedState
from pallasite.model.layers.layer import LayerConfig
from pallasite.model.ops.reference import Ops
from pallasite.model.partition import TensorAxes
from pallasite.model.weights import UNPACKED_BLOCKS, Name, WeightFormats, Weights
from pallasite.plan.roofline import Work

STATE_FLOPS_A_BYTE = 7 / 4  # the delta rule decays each float32, reads it twice and updates it; the others do less


class Size(NamedTuple):
    bytes: int
    read: float  # the bytes that products with all of it read
    multiplied: int  # weights in matrices


class LayerSize(NamedTuple):
    dense: Size  # what every token uses
    experts: Size
    cache_bytes_a_token: int
    state_bytes: int  # of a sequence, however long


class ModelSize(NamedTuple):
    looked_up: Size  # the embeddings and learned positions, of which a step reads next to nothing
    head: Size  # with the last norm
    shared: int  # bytes that are in both, where they are tied
    layers: tuple[LayerSize, ...]


@dataclass(frozen=True)
class Footprint:
    """Of a model, or of the `span` of its layers that is one pipeline stage."""

    config: ModelConfig
    ops: Ops
    formats: WeightFormats
    cache_dtype: str
    step_tokens: int  # the most in one step
    span: range | None = None  # of the layers; all, if none

    @property
    def layers(self) -> tuple[LayerConfig, ...]:
        return self.config.layers[self.span.start : self.span.stop] if self.span else self.config.layers

    @property
    def has_embedding(self) -> bool:
        return not self.span or self.span.start == 0

    @property
    def has_head(self) -> bool:
        return not self.span or self.span.stop == len(self.config.layers)

    @property
    def weight_bytes(self) -> int:
        sizes = self._sizes
        layers = sum(count * (size.dense.bytes + size.experts.bytes) for _, count, size in self._layer_kinds)
        ends = self.has_embedding * sizes.looked_up.bytes + self.has_head * sizes.head.bytes
        return layers + ends - (self.has_embedding and self.has_head) * sizes.shared

    def products(self, tokens: float, rows: float) -> Work:
        """The matrix products of one step of so many tokens, of which `rows` go through the head."""
        head = self._sizes.head
        work = Work(2 * rows * head.multiplied, head.read * min(rows, 1)) * self.has_head
        for layer, count, size in self._layer_kinds:
            share = layer.feed_forward.expert_share
            wanted_share = 1 - (1 - share) ** tokens  # by at least one token, if routing is even
            multiplied = size.dense.multiplied + size.experts.multiplied * share
            read = size.dense.read + size.experts.read * wanted_share
            work += Work(2 * tokens * multiplied, read) * count
        return work

    def attention(self, cached: int, tokens: int) -> Work:
        """That of decoding so many tokens of one sequence, each of which reads the cache for itself."""
        work = Work()
        for layer, count, size in self._layer_kinds:
            if isinstance(layer.mixer.cache, FixedState):  # each token reads the state, and writes it
                work += Work(STATE_FLOPS_A_BYTE * size.state_bytes, 2 * size.state_bytes) * (count * tokens)
                continue
            window = layer.mixer.cache.window
            pairs = _pairs(cached + tokens, window) - _pairs(cached, window)
            work += Work(layer.mixer.flops_per_cached_token, size.cache_bytes_a_token) * (count * pairs)
        return work

    def prefill(self, length: int, cached: int = 0, steps: float | None = None) -> tuple[Work, Work]:
        """The products and the attention of one prompt, by default in as few steps as there can be."""
        tokens = max(length - cached, 1)
        steps = steps or math.ceil(tokens / self.step_tokens)
        writers = [
            (count, size) for layer, count, size in self._layer_kinds if type(layer.mixer.cache) is not BorrowedKV
        ]
        written: float = tokens * sum(count * size.cache_bytes_a_token for count, size in writers)
        written += 2 * steps * sum(count * size.state_bytes for _, count, size in self._layer_kinds)
        attention = Work(self.attention(cached, tokens).flops, written)
        return self.products(tokens / steps, 1 / steps) * steps, attention

    @functools.cached_property
    def _kinds(self) -> tuple[LayerConfig, ...]:
        """Like layers are built once. In another tool's file, they may each have formats of their own."""
        return self.config.layers if isinstance(self.formats, KeptFormats) else tuple(dict.fromkeys(self.config.layers))

    @functools.cached_property
    def _sizes(self) -> ModelSize:
        return _sizes_of(replace(self.config, layers=self._kinds), self.ops, self.formats, self.cache_dtype)

    @functools.cached_property
    def _layer_kinds(self) -> list[tuple[LayerConfig, int, LayerSize]]:
        """Each kind of layer, with how many there are."""
        places = list(self.span or range(len(self.config.layers)))
        if len(self._kinds) < len(self.config.layers):
            places = [self._kinds.index(layer) for layer in self.layers]
        counts = Counter((self._kinds[place], self._sizes.layers[place]) for place in places)
        return [(layer, count, size) for (layer, size), count in counts.items()]


def _pairs(length: int, window: int | None) -> int:
    """How many keys the first `length` queries see between them."""
    growing = min(length, window or length)
    return growing * (growing + 1) // 2 + (length - growing) * growing


def _zeros(formats: WeightFormats, name: Name, axes: TensorAxes) -> Any:
    """A tensor in the plain layout. A matrix that the ops do not pack is given as one that is packed already."""
    shape = axes.shape(name.experts)
    if axes.inputs is None:
        return jnp.zeros(shape, jnp.float32)
    if name.block in UNPACKED_BLOCKS:
        format = formats.of(name)
        return PackedMatrix(jnp.zeros(shape, format.code_type), format, shape)
    if isinstance(formats, KeptFormats) and name in formats.by_name:
        return random_codes(formats.by_name[name], shape)
    return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), Matrix.abstract(formats.of(name), shape))


@functools.lru_cache(64)
def _sizes_of(config: ModelConfig, ops: Ops, formats: WeightFormats, cache_dtype: str) -> ModelSize:
    decoder = jax.eval_shape(lambda: Decoder(Weights(functools.partial(_zeros, formats)), config))

    def size(*modules: Any, of_experts: bool = False) -> Size:
        tensors = jax.tree.leaves(modules, is_leaf=lambda node: isinstance(node, AnyMatrix))
        tensors = [tensor for tensor in tensors if (len(tensor.shape) == 3) == of_experts]
        matrices = [tensor for tensor in tensors if isinstance(tensor, AnyMatrix)]
        vectors = _bytes([tensor for tensor in tensors if not isinstance(tensor, AnyMatrix)])
        left_plain = vectors + sum(m.nbytes for m in matrices if not isinstance(m, Matrix))
        packed = [(ops.packed_bytes(m), ops.share_read(m)) for m in matrices if isinstance(m, Matrix)]
        return Size(
            bytes=left_plain + sum(held for held, _ in packed),
            read=left_plain + sum(held * share for held, share in packed),
            multiplied=sum(math.prod(m.shape) for m in matrices),
        )

    layers = tuple(
        LayerSize(
            size(layer),
            size(layer, of_experts=True),
            _bytes_a_token(kind.mixer.cache, ops, cache_dtype),
            _state_bytes(kind.mixer.cache, ops),
        )
        for kind, layer in zip(config.layers, decoder.layers, strict=True)
    )
    return ModelSize(
        looked_up=size(decoder.embedding, decoder.positions, decoder.per_layer_embedding),
        head=size(decoder.embedding if config.head.tied else decoder.head, decoder.final_norm),
        shared=size(decoder.embedding).bytes * config.head.tied,
        layers=layers,
    )


@functools.lru_cache(64)
def _bytes_a_token(cache: CacheSpec, ops: Ops, cache_dtype: str) -> int:
    if isinstance(cache, FixedState):
        return 0
    page = jax.eval_shape(lambda: cache.new_pages(ops, 1, cache_dtype))
    return _bytes(page) // ops.page_size


@functools.lru_cache(64)
def _state_bytes(cache: CacheSpec, ops: Ops) -> int:
    return _bytes(jax.eval_shape(lambda: cache.new_slots(ops, 1))) if isinstance(cache, FixedState) else 0


def _bytes(arrays: Any) -> int:
    return sum(part.size * part.dtype.itemsize for part in jax.tree.leaves(arrays))
