"""Attention on a GPU: which kernels serve a batch, with which tiles."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallasite.model.ops.attention_types import AttentionSpec, KVPages, Rotation
from pallasite.model.ops.batch import FlatBatch
from pallasite.model.ops.gpu.kernel_set import KernelSet
from pallasite.pallas_kernels.scores import Decodes, Scoring
from pallasite.pallas_kernels.tiles import AttentionTile
from pallasite.pallas_kernels.triton import attention as triton_attention
from pallasite.pallas_kernels.triton import cache as triton_cache

PAGE_SIZE = 64
TOKENS_ATTENDING_ALONE = 32  # up to this bucket, a second kernel for prefill costs more than it can save
TUNED_HEAD_BYTES = 256  # the table's tiles are for heads of up to this size


def attention(
    kernels: KernelSet,
    qkv: Float[Array, "*parts tokens fused"],
    rotation: Rotation | None,
    pages: KVPages,
    batch: FlatBatch,
    spec: AttentionSpec,
    sinks: Float[Array, "heads"] | None = None,
) -> tuple[Float[Array, "tokens heads*head"], KVPages]:
    assert addressable(len(pages.keys), pages) == len(pages.keys), "the kernels cannot address a pool of this size"
    held, pages = pages, _in_own_shape(pages, spec)
    parts = qkv.reshape(-1, *qkv.shape[-2:])
    queries, pool = triton_cache.rotate_and_write(
        parts,
        rotation,
        tuple(pages),
        batch.positions,
        batch.token_pages,
        heads=spec.heads,
        dtype=kernels.dtype,
        target=kernels.target,
    )
    pages = KVPages(*pool)
    scoring = Scoring(spec.heads // spec.kv_heads, spec.scale, spec.window, spec.soft_cap)
    options: Any = {"slopes": spec.own_slopes(), "sinks": sinks, "scoring": scoring, "target": kernels.target}

    backend, tile = _decode_rule(kernels, pages, spec)
    if backend == "mosaic":
        from pallasite.pallas_kernels.mosaic.attention import decode  # it needs a newer JAX than we do

        out = decode(
            queries,
            pages.keys,
            pages.values,
            _decodes(batch),
            sinks=sinks,
            scoring=scoring,
            tile=tile,
            target=kernels.target,
        )
    else:
        out = triton_attention.decode(queries, pool, _decodes(batch), tile=tile, **options)

    if len(queries) > TOKENS_ATTENDING_ALONE:
        table = kernels.generation
        tile = _fit_tile(kernels, table.prefill if pages.key_scales is None else table.prefill_8_bit, pages)
        out = triton_attention.prefill(
            out, queries, pool, batch.query_starts, batch.context_lengths, batch.page_table, tile=tile, **options
        )
    return out.reshape(len(queries), -1), jax.tree.map(lambda like, array: array.reshape(like.shape), held, pages)


def _in_own_shape(pages: KVPages, spec: AttentionSpec) -> KVPages:
    """Arrays that layers with other heads share, as this layer's pages. Scales may have room for more heads."""
    keys, values = (codes.reshape(-1, spec.kv_heads, PAGE_SIZE, spec.head_size) for codes in (pages.keys, pages.values))
    scales = jax.tree.map(lambda each: each.reshape(len(keys), -1, PAGE_SIZE), (pages.key_scales, pages.value_scales))
    return KVPages(keys, values, *scales)


def addressable(count: int, like: KVPages) -> int:
    """How many of `count` pages the kernels can reach.

    Pallas indexes arrays of up to 4 GiB with signed 32-bit offsets, which overflow on one-byte elements past 2 GiB.
    """
    for array in sorted((like.keys, like.values), key=lambda array: array.size):  # latents are wider than their keys
        page_elements = array.size // len(array)
        if array.dtype.itemsize == 1 and 2**31 < count * page_elements <= 2**32:
            count = 2**31 // page_elements
    return count


def _decodes(batch: FlatBatch) -> Decodes:
    """Every token of a small bucket; in a larger one, the sequences that have a single token."""
    tokens = len(batch.positions)
    if tokens <= TOKENS_ATTENDING_ALONE:
        lengths = jnp.where(batch.token_pages >= 0, batch.positions + 1, 0)
        return Decodes(jnp.arange(tokens), lengths, batch.page_table[batch.sequence_ids])
    lengths = jnp.where(jnp.diff(batch.query_starts) == 1, batch.context_lengths, 0)
    return Decodes(batch.query_starts[:-1], lengths, batch.page_table)


def _decode_rule(kernels: KernelSet, pages: KVPages, spec: AttentionSpec) -> tuple[str, AttentionTile]:
    """The fastest back end that can decode this layer, and its tile."""
    suits_mosaic = (
        pages.keys.dtype == kernels.dtype != "float32"
        and spec.head_size % 64 == 0
        and spec.heads // spec.kv_heads <= 64
        and spec.alibi_slopes is None
    )
    return next(
        (backend, _fit_tile(kernels, tile, pages))
        for backend, tile in kernels.generation.decode
        if backend in kernels.backends and (backend == "triton" or suits_mosaic)
    )


def _fit_tile(kernels: KernelSet, tile: AttentionTile, pages: KVPages) -> AttentionTile:
    """Heads that are wider than the table expects take fewer rows and stages, so as to fit in shared memory."""
    padded_head_size = 1 << (pages.keys.shape[3] - 1).bit_length()
    head_bytes = padded_head_size * max(jnp.dtype(kernels.dtype).itemsize, pages.keys.dtype.itemsize)
    if head_bytes <= TUNED_HEAD_BYTES:
        return tile
    rows = max(16, tile.rows * TUNED_HEAD_BYTES // head_bytes)
    most_stages = (kernels.generation.shared_bytes - rows * head_bytes) // (2 * PAGE_SIZE * head_bytes)
    is_heavy = pages.key_scales is not None or tile.rows > 16
    is_crowded = padded_head_size > 256 or (padded_head_size == 256 and is_heavy)
    warps = max(tile.warps, 8) if is_crowded else tile.warps  # fewer would spill their sums
    return tile._replace(rows=rows, warps=warps, stages=max(1, min(tile.stages, most_stages)))
