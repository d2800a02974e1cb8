"""Attention to paged latents. A block's rows are heads of one token, and it reads each latent once for all of them."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallasite.pallas_kernels.conversions import fp8_to_float
from pallasite.pallas_kernels.scores import Decodes, Scoring, share_of_pages
from pallasite.pallas_kernels.tiles import AttentionTile, Target
from pallasite.pallas_kernels.triton import access
from pallasite.pallas_kernels.triton.access import Mask, Ref, below, both
from pallasite.pallas_kernels.triton.attention import Softmax, merge
from pallasite.pallas_kernels.triton.cache import Pool

KEYS_AT_ONCE = 32  # half a page: a whole one of latents would fill a block's shared memory


@partial(jax.jit, static_argnames=("scale", "tile", "target"))
def attend(
    latent_queries: Float[Array, "tokens heads rank"],
    rotary_queries: Float[Array, "tokens heads rotary"],
    pool: Pool,
    lengths: Int[Array, "tokens"],
    sequence_ids: Int[Array, "tokens"],
    page_table: Int[Array, "sequences max_pages"],
    *,
    scale: float,
    tile: AttentionTile,
    target: Target,
) -> Float[Array, "tokens heads rank"]:
    """Each token's weighted sum of the first `lengths` latents of its sequence. `pool`'s values are the latents."""
    tokens, heads, rank = latent_queries.shape
    page_size, dtype = pool[0].shape[2], latent_queries.dtype
    head_tiles = pl.cdiv(heads, tile.rows)
    splits = tile.splits(tokens * head_tiles, page_table.shape[1])
    scoring = Scoring(group=heads, scale=scale, window=None, soft_cap=None)

    def kernel(
        latent_ref: Ref, rotary_ref: Ref, pool_refs: Pool, lengths_ref: Ref, ids_ref: Ref, table: Ref, *outs: Ref
    ) -> None:
        keys_ref, latents_ref, key_scales, latent_scales = pool_refs
        task, split = access.block_index(target, 2)
        token, first_head = lax.div(task, head_tiles), lax.rem(task, head_tiles) * tile.rows
        length, sequence = access.load(lengths_ref, (token,)), access.load(ids_ref, (token,))
        start, end = share_of_pages(length, split, splits, KEYS_AT_ONCE, scoring)

        @pl.when(start < end)
        def attend_to_share() -> None:
            head = first_head + jnp.arange(tile.rows)
            is_head = below(head[:, None], heads, tile.rows)
            latent_part = _load_rows(latent_ref, (token, head[:, None]), is_head)
            rotary_part = _load_rows(rotary_ref, (token, head[:, None]), is_head)

            def add_keys(step: Array, softmax: Softmax) -> Softmax:
                first = step * KEYS_AT_ONCE
                page = access.load(table, (sequence, lax.div(first, page_size)))
                slot = lax.rem(first, page_size) + jnp.arange(KEYS_AT_ONCE)
                # Latents are masked as well as scores: zero times a stale NaN is NaN.
                written = first + jnp.arange(KEYS_AT_ONCE) < length
                rows = (page, 0, slot[:, None])
                latents = _decoded(_load_rows(latents_ref, rows, written[:, None]), dtype, target)
                rotary_keys = _decoded(_load_rows(keys_ref, rows, written[:, None]), dtype, target)
                latent_products = access.dot(latent_part, latents, 1)
                rotary_products = access.dot(rotary_part, rotary_keys, 1)
                if latent_scales is not None:
                    scales = access.load(latent_scales, (page, 0, slot), written)[None]
                    latent_products *= scales
                    rotary_products *= access.load(key_scales, (page, 0, slot), written)[None]
                logits = jnp.where(written[None], scoring.logits(latent_products + rotary_products), -jnp.inf)
                peak = jnp.maximum(softmax.peak, logits.max(1))
                decay, weights = jnp.exp2(softmax.peak - peak), jnp.exp2(logits - peak[:, None])
                total = softmax.total * decay + weights.sum(1)
                if latent_scales is not None:
                    weights *= scales
                update = access.dot(weights.astype(dtype), latents, 0)
                return Softmax(peak, total, softmax.weighted * decay[:, None] + update)

            softmax = lax.fori_loop(start, end, add_keys, Softmax.empty(*latent_part.shape))
            lane, inside = _lanes(rank)
            if splits == 1:
                access.store(outs[0], (token, head[:, None], lane), softmax.result(), both(is_head, inside))
            else:
                access.store(outs[0], (token, 0, split, head[:, None], lane), softmax.result(), both(is_head, inside))
                log_totals = softmax.peak + jnp.log2(softmax.total)
                access.store(outs[1], (token, 0, split, head), log_totals, below(head, heads, tile.rows))

    whole = jax.ShapeDtypeStruct(latent_queries.shape, dtype)
    shape = (tokens, 1, splits, heads)
    partial_sums = [jax.ShapeDtypeStruct((*shape, rank), jnp.float32), jax.ShapeDtypeStruct(shape, jnp.float32)]
    out, grid = [whole] if splits == 1 else partial_sums, (tokens * head_tiles, splits)
    call = access.launch(kernel, "latent_attention", grid, out, target, tile.warps, tile.stages)
    results = call(latent_queries, rotary_queries, pool, lengths, sequence_ids, page_table)
    if splits == 1:
        return results[0]
    decodes = Decodes(jnp.arange(tokens), lengths, page_table)
    return merge(results[0], results[1], decodes, whole, KEYS_AT_ONCE, sinks=None, scoring=scoring, target=target)


def _lanes(size: int) -> tuple[Int[Array, "1 lanes"], Mask]:
    lanes = max(pl.next_power_of_2(size), 16)
    lane = jnp.arange(lanes)[None]
    return lane, below(lane, size, lanes)


def _load_rows(ref: Ref, index: tuple[Array | int, ...], mask: Mask) -> Array:
    lane, inside = _lanes(ref.shape[-1])
    return access.load(ref, (*index, lane), both(mask, inside))


def _decoded(codes: Array, dtype: jnp.dtype, target: Target) -> Array:
    if codes.dtype == jnp.float8_e4m3fn and not target.native_fp8:
        codes = fp8_to_float(lax.bitcast_convert_type(codes, jnp.uint8))
    return codes.astype(dtype)
