"""Paged attention in plain XLA. Its loops run to the live context, so the pool's size costs nothing."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallasite.model.ops.attention_types import AttentionSpec, KVPages, Rotation
from pallasite.model.ops.batch import FlatBatch
from pallasite.model.ops.reference.pages import code_type, read_pages, write_pages

KEYS_AT_ONCE = 256
PREFILL_TILE = 128
DECODES_AT_ONCE = 16
MASKED = -1e30  # finite, so that a block with nothing visible gives no NaN


class _RunningSoftmax(NamedTuple):
    """Each row's softmax over the blocks of keys so far."""

    peak: Float[Array, "tiles kv_heads group rows"]  # the largest score, which the other two are relative to
    total: Float[Array, "tiles kv_heads group rows"]  # of the weights
    weighted: Float[Array, "tiles kv_heads group rows head"]  # the sum of the values, by those weights


def attention(
    qkv: Float[Array, "tokens fused"],
    rotation: Rotation | None,
    pages: KVPages,
    batch: FlatBatch,
    spec: AttentionSpec,
    dtype: str,
    sinks: Float[Array, "heads"] | None = None,
) -> tuple[Float[Array, "tokens heads*head"], KVPages]:
    queries, keys, values = split_heads(qkv, spec)
    if not spec.borrows_cache:
        pages = write_pages(pages, rotate(keys, rotation), values, batch)
    attended = attend(rotate(queries, rotation).astype(dtype), pages, batch, spec, sinks)
    return attended.reshape(len(attended), -1), pages


def rotate(x: Float[Array, "tokens heads head"], rotation: Rotation | None) -> Float[Array, "tokens heads head"]:
    if rotation is None:
        return x
    pairs = rotation.cos.shape[-1]
    low, high, unturned = jnp.split(x.astype(jnp.float32), [pairs, 2 * pairs], axis=-1)
    cos, sin = rotation.cos[:, None], rotation.sin[:, None]
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin, unturned], axis=-1).astype(x.dtype)


def split_heads(qkv: Float[Array, "tokens fused"], spec: AttentionSpec) -> list[Float[Array, "tokens _heads head"]]:
    """Queries, keys and values, from their fused projection. A layer that borrows its cache has only queries."""
    first_value = min(spec.heads + spec.kv_heads, spec.fused_heads)
    return jnp.split(qkv.reshape(len(qkv), -1, spec.head_size), [spec.heads, first_value], axis=1)


def attend(
    queries: Float[Array, "tokens heads head"],
    pages: KVPages,
    batch: FlatBatch,
    spec: AttentionSpec,
    sinks: Float[Array, "heads"] | None = None,
) -> Float[Array, "tokens heads head"]:
    """Attend to pages that already hold this step's keys and values. Padding rows come out as zeros."""
    tokens = len(queries)
    lengths = jnp.diff(batch.query_starts)
    out = jnp.zeros_like(queries)
    if tokens <= DECODES_AT_ONCE:
        return _attend_tiles(out, queries, pages, batch, spec, sinks, lengths, tile=1, at_once=tokens)
    decodes = jnp.where(lengths == 1, 1, 0)
    prefills = jnp.where(lengths > 1, lengths, 0)
    out = _attend_tiles(out, queries, pages, batch, spec, sinks, decodes, tile=1, at_once=DECODES_AT_ONCE)
    return _attend_tiles(out, queries, pages, batch, spec, sinks, prefills, tile=min(tokens, PREFILL_TILE), at_once=1)


def _attend_tiles(
    out: Float[Array, "tokens heads head"],
    queries: Float[Array, "tokens heads head"],
    pages: KVPages,
    batch: FlatBatch,
    spec: AttentionSpec,
    sinks: Float[Array, "heads"] | None,
    lengths: Int[Array, "sequences"],
    tile: int,
    at_once: int,
) -> Float[Array, "tokens heads head"]:
    """Cut the first `lengths` rows of each sequence into tiles, and fill their rows of `out`."""
    tile_counts = -(-lengths // tile)
    tile_ends = jnp.cumsum(tile_counts)

    def fill(group: Int[Array, ""], out: Float[Array, "tokens heads head"]) -> Float[Array, "tokens heads head"]:
        tiles = group * at_once + jnp.arange(at_once)
        sequences = jnp.minimum((tiles[:, None] >= tile_ends).sum(-1), len(lengths) - 1)
        offsets = (tiles - (tile_ends - tile_counts)[sequences])[:, None] * tile + jnp.arange(tile)
        live = offsets < lengths[sequences, None]
        rows = jnp.where(live, batch.query_starts[sequences, None] + offsets, len(queries))
        positions = batch.positions.at[rows].get(mode="clip")
        tile_queries = queries.at[rows].get(mode="clip")
        attended = _online_softmax(tile_queries, positions, live, batch.page_table[sequences], pages, spec, sinks)
        return out.at[rows].set(attended.astype(out.dtype), mode="drop")

    return lax.fori_loop(0, -(-tile_ends[-1] // at_once), fill, out)


def _online_softmax(
    queries: Float[Array, "tiles rows heads head"],
    positions: Int[Array, "tiles rows"],
    live: Bool[Array, "tiles rows"],
    table: Int[Array, "tiles max_pages"],
    pages: KVPages,
    spec: AttentionSpec,
    sinks: Float[Array, "heads"] | None,
) -> Float[Array, "tiles rows heads head"]:
    tiles, rows = positions.shape
    page_size, dtype = pages.keys.shape[2], queries.dtype
    pages_at_once = max(1, KEYS_AT_ONCE // page_size)
    span = pages_at_once * page_size
    grouped = queries.reshape(tiles, rows, spec.kv_heads, -1, spec.head_size)
    oldest = jnp.maximum(positions - spec.window + 1, 0) if spec.window else jnp.zeros_like(positions)
    first_block = oldest[:, :1] // span
    block_count = jnp.where(live, positions // span - first_block + 1, 0).max()
    precision = lax.Precision.HIGHEST if dtype == jnp.float32 else None

    def decoded(codes: Array, scales: Array | None) -> Array:
        block = codes.view(code_type(codes))
        block = block if scales is None else block.astype(jnp.float32) * scales[..., None]
        return block.astype(dtype).swapaxes(1, 2).reshape(tiles, spec.kv_heads, span, spec.head_size)

    def add_block(step: Int[Array, ""], so_far: _RunningSoftmax) -> _RunningSoftmax:
        block = first_block + step
        page_ids = jnp.take_along_axis(table, block * pages_at_once + jnp.arange(pages_at_once), 1, mode="clip")
        key_positions = (block * span + jnp.arange(span))[:, None]
        visible = live[..., None] & (oldest[..., None] <= key_positions) & (key_positions <= positions[..., None])
        found = read_pages(pages, page_ids, spec.kv_shape)
        keys = decoded(found.keys, found.key_scales)
        # Values are masked as well as scores: zero times a stale NaN is NaN.
        values = jnp.where(visible.any(1)[:, None, :, None], decoded(found.values, found.value_scales), 0)
        scores = jnp.einsum("trhgd,thkd->thgrk", grouped, keys, precision=precision, preferred_element_type=jnp.float32)
        scores = adjust_scores(scores, (key_positions - positions[..., None])[:, None, None], spec)
        scores = jnp.where(visible[:, None, None], scores, MASKED)
        new_peak = jnp.maximum(so_far.peak, scores.max(-1))
        decay = jnp.exp(so_far.peak - new_peak)
        weights = jnp.where(visible[:, None, None], jnp.exp(scores - new_peak[..., None]), 0)
        update = jnp.einsum(
            "thgrk,thkd->thgrd", weights.astype(dtype), values, precision=precision, preferred_element_type=jnp.float32
        )
        total = so_far.total * decay + weights.sum(-1)
        return _RunningSoftmax(new_peak, total, weighted=so_far.weighted * decay[..., None] + update)

    shape = (tiles, spec.kv_heads, spec.heads // spec.kv_heads, rows)
    start = _RunningSoftmax(jnp.full(shape, MASKED), jnp.zeros(shape), jnp.zeros((*shape, spec.head_size)))
    if sinks is not None:  # a sink is the score of a key whose value is zero
        peak = jnp.broadcast_to(sinks.reshape(spec.kv_heads, -1, 1), shape)
        start = start._replace(peak=peak, total=jnp.ones(shape))
    end = lax.fori_loop(0, block_count, add_block, start)
    return jnp.einsum("thgrd->trhgd", end.weighted / end.total[..., None]).reshape(queries.shape)


def adjust_scores(
    products: Float[Array, "*batch kv_heads group rows keys"],
    distances: Int[Array, "... rows keys"],
    spec: AttentionSpec,
) -> Float[Array, "*batch kv_heads group rows keys"]:
    scores = products * spec.scale
    if spec.soft_cap:
        scores = spec.soft_cap * jnp.tanh(scores / spec.soft_cap)
    if (slopes := spec.own_slopes()) is not None:
        scores += slopes.reshape(spec.kv_heads, -1, 1, 1) * distances
    return scores
