"""Decode attention on Hopper: a block streams its share of a context's pages through a ring of buffers."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallasite.pallas_kernels.mosaic.ring import ROW, TILE, Ref, await_inputs, launch, spread, swizzled
from pallasite.pallas_kernels.scores import MASKED, Decodes, Scoring, share_of_pages
from pallasite.pallas_kernels.tiles import AttentionTile, Target
from pallasite.pallas_kernels.triton.attention import merge

ROWS = 64  # the fewest that wgmma takes; those past the group hold junk, which never mixes with the others


@partial(jax.jit, static_argnames=("scoring", "tile", "target"))
def decode(
    queries: Float[Array, "tokens kv_heads padded_group head"],
    keys: Float[Array, "pages kv_heads page head"],
    values: Float[Array, "pages kv_heads page head"],
    decodes: Decodes,
    *,
    sinks: Float[Array, "heads"] | None = None,
    scoring: Scoring,
    tile: AttentionTile,
    target: Target,
) -> Float[Array, "tokens heads head"]:
    """As Triton's `decode`, for a 16-bit cache whose head size is a multiple of 64, without ALiBi."""
    (tokens, kv_heads, group, head_size), dtype = queries.shape, queries.dtype
    (slots, max_pages), page_size, stages = decodes.page_table.shape, keys.shape[2], tile.stages
    splits = tile.splits(slots * kv_heads, max_pages)

    def kernel(queries_ref: Ref, keys_ref: Ref, values_ref: Ref, decode_refs: Decodes, *refs: Ref) -> None:
        results_ref, totals_ref, query_tile, result_tile, key_ring, value_ring, queries_arrived, arrived = refs
        slot, split, kv_head = (lax.axis_index(name) for name in ("slots", "splits", "kv_heads"))
        await_inputs(target)
        length, token = decode_refs.lengths[slot], decode_refs.rows[slot]
        start, end = share_of_pages(length, split, splits, page_size, scoring)
        oldest = scoring.oldest(length - 1)

        def fetch(entry: Array) -> None:
            page, stage = decode_refs.page_table[slot, entry], lax.rem(entry - start, stages)
            plgpu.copy_gmem_to_smem(keys_ref.at[page, kv_head], key_ring.at[stage], arrived.at[stage])
            plgpu.copy_gmem_to_smem(values_ref.at[page, kv_head], value_ring.at[stage], arrived.at[stage])

        def visible(entry: Array, shape: tuple[int, ...], axis: int) -> Array:
            positions = plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=TILE) + entry * page_size
            return (positions >= oldest) & (positions < length)

        def add_page(entry: Array, softmax: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            (old_peak, total, weighted), stage = softmax, lax.rem(entry - start, stages)
            plgpu.barrier_wait(arrived.at[stage])

            @pl.when((entry * page_size < oldest) | ((entry + 1) * page_size > length))
            def _() -> None:  # zero times a stale NaN is NaN
                page = plgpu.load(value_ring.at[stage], layout=TILE)
                value_ring[stage] = jnp.where(visible(entry, page.shape, 0), page, jnp.zeros((), dtype))
                plgpu.commit_smem()

            logits = scoring.logits(_product(query_tile, key_ring.at[stage].T))
            logits = jnp.where(visible(entry, logits.shape, 1), logits, MASKED)
            peak = jnp.maximum(old_peak, logits.max(1))
            decay, weights = jnp.exp2(old_peak - peak), jnp.exp2(logits - spread(peak, logits.shape))
            update = _product(weights.astype(dtype), value_ring.at[stage])
            pl.when(entry + stages < end)(lambda: fetch(entry + stages))
            return peak, total * decay + weights.sum(1), weighted * spread(decay, weighted.shape) + update

        @pl.when(start < end)
        def _() -> None:
            plgpu.copy_gmem_to_smem(queries_ref.at[token, kv_head], query_tile.at[:group], queries_arrived)
            pl.loop(start, jnp.minimum(start + stages, end))(fetch)
            plgpu.barrier_wait(queries_arrived)
            peak, total = (plgpu.layout_cast(jnp.full(ROWS, value, jnp.float32), ROW) for value in (MASKED, 0))
            weighted = plgpu.layout_cast(jnp.zeros((ROWS, head_size), jnp.float32), TILE)
            peak, total, weighted = lax.fori_loop(start, end, add_page, (peak, total, weighted))
            result_tile[...] = weighted * spread(1 / total, weighted.shape)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(result_tile.at[:group], results_ref.at[slot, kv_head, split])
            totals_ref[slot, kv_head, split] = peak + jnp.log2(total)
            plgpu.wait_smem_to_gmem(0)

    ring, shape = swizzled((stages, page_size, head_size), dtype), (slots, kv_heads, splits)
    scratch = [swizzled((ROWS, head_size), dtype), swizzled((ROWS, head_size), jnp.float32), ring, ring]
    scratch += [plgpu.Barrier(), plgpu.Barrier(num_arrivals=2, num_barriers=stages)]
    out = [jax.ShapeDtypeStruct((*shape, *tail), jnp.float32) for tail in ((group, head_size), (ROWS,))]
    grid = {"slots": slots, "splits": splits, "kv_heads": kv_heads}
    results, totals = launch(kernel, "hopper_decode_attention", grid, out, scratch, target.interpret)(
        queries, keys, values, decodes
    )
    merged = jax.ShapeDtypeStruct((tokens, kv_heads * scoring.group, head_size), dtype)
    return merge(results, totals, decodes, merged, page_size, sinks, scoring, target)


def _product(a: Any, b: Ref) -> Float[Array, "rows columns"]:
    def run(total: Ref) -> Array:
        plgpu.wgmma(total, a, b)
        return total[...]

    return pl.run_scoped(run, plgpu.WGMMAAccumulatorRef((ROWS, b.shape[1]), jnp.float32))
