"""Paged attention: an online softmax over pages read through the table, a KV head once for its whole group."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallasite.pallas_kernels.conversions import fp8_to_float
from pallasite.pallas_kernels.runs import tiles_of_runs
from pallasite.pallas_kernels.scores import LOG2_E, MASKED, Decodes, Scoring, share_of_pages
from pallasite.pallas_kernels.tiles import AttentionTile, Target
from pallasite.pallas_kernels.triton import access
from pallasite.pallas_kernels.triton.access import Mask, Ref, below, both
from pallasite.pallas_kernels.triton.cache import Pool

STATIC = ("scoring", "tile", "target")


class Softmax(NamedTuple):
    peak: Float[Array, "rows"]
    total: Float[Array, "rows"]
    weighted: Float[Array, "rows head"]

    @classmethod
    def empty(cls, rows: int, lanes: int) -> "Softmax":
        return cls(
            jnp.full(rows, MASKED, jnp.float32), jnp.zeros(rows, jnp.float32), jnp.zeros((rows, lanes), jnp.float32)
        )

    def with_sinks(self, sinks_ref: Ref, heads: Int[Array, "rows"], mask: Mask = None) -> "Softmax":
        """A sink is the score of a key whose value is zero."""
        if sinks_ref is None:
            return self
        sinks = access.load(sinks_ref, (heads,), mask) * LOG2_E
        peak = jnp.maximum(self.peak, sinks)
        decay = jnp.exp2(self.peak - peak)
        return Softmax(peak, self.total * decay + jnp.exp2(sinks - peak), self.weighted * decay[:, None])

    def result(self) -> Float[Array, "rows head"]:
        return self.weighted * (1 / jnp.maximum(self.total, 1e-30))[:, None]


class Block(NamedTuple):
    """Query rows of one sequence and one KV head, and where their context lies."""

    queries: Float[Array, "rows head"]
    positions: Int[Array, "rows"]
    slopes: Float[Array, "rows"] | None
    seen: tuple[Array, Array]  # the first and last position that any row sees
    table: Ref
    sequence: Array
    kv_head: Array
    pool: Pool
    scoring: Scoring
    target: Target

    def add_page(self, entry: Array, softmax: Softmax, masked: bool = True) -> Softmax:
        keys_ref, values_ref, key_scales, value_scales = self.pool
        page_size, dtype = keys_ref.shape[2], self.queries.dtype
        page, slot = access.load(self.table, (self.sequence, entry)), jnp.arange(page_size)
        key_positions = entry * page_size + slot
        # Values are masked as well as scores: zero times a stale NaN is NaN.
        written = (key_positions >= self.seen[0]) & (key_positions <= self.seen[1]) if masked else None
        products = access.dot(self.queries, self._read(keys_ref, page, written), 1)
        if key_scales is not None:
            products *= access.load(key_scales, (page, self.kv_head, slot))[None]
        logits, distances = self.scoring.logits(products), key_positions[None] - self.positions[:, None]
        if self.slopes is not None:
            logits += (self.slopes * LOG2_E)[:, None] * distances.astype(jnp.float32)
        if masked:
            visible = distances <= 0
            if self.scoring.window is not None:
                visible &= distances > -self.scoring.window
            logits = jnp.where(visible, logits, -jnp.inf)
        peak = jnp.maximum(softmax.peak, logits.max(1))
        decay, weights = jnp.exp2(softmax.peak - peak), jnp.exp2(logits - peak[:, None])
        total = softmax.total * decay + weights.sum(1)
        if value_scales is not None:
            weights *= access.load(value_scales, (page, self.kv_head, slot), written)[None]
        update = access.dot(weights.astype(dtype), self._read(values_ref, page, written), 0)
        return Softmax(peak, total, softmax.weighted * decay[:, None] + update)

    def _read(self, ref: Ref, page: Array, written: Mask) -> Float[Array, "page head"]:
        lane, inside = _lanes(ref.shape[3])
        mask = both(None if written is None else written[:, None], inside)
        codes = access.load(ref, (page, self.kv_head, jnp.arange(ref.shape[2])[:, None], lane), mask)
        if codes.dtype == jnp.float8_e4m3fn and not self.target.native_fp8:
            codes = fp8_to_float(lax.bitcast_convert_type(codes, jnp.uint8))
        return codes.astype(self.queries.dtype)


@partial(jax.jit, static_argnames=STATIC)
def decode(
    queries: Float[Array, "tokens kv_heads padded_group head"],
    pool: Pool,
    decodes: Decodes,
    *,
    slopes: Float[Array, "heads"] | None,
    sinks: Float[Array, "heads"] | None = None,
    scoring: Scoring,
    tile: AttentionTile,
    target: Target,
) -> Float[Array, "tokens heads head"]:
    """Fill the rows of `decodes`. Few contexts are split across blocks, so that even one fills the GPU."""
    tokens, kv_heads, _, head_size = queries.shape
    (slots, max_pages), group = decodes.page_table.shape, scoring.group
    splits, rows = tile.splits(slots * kv_heads, max_pages), max(pl.next_power_of_2(group), tile.rows)

    def kernel(
        queries_ref: Ref, pool_refs: Pool, decode_refs: Decodes, slopes_ref: Ref, sinks_ref: Ref, *outs: Ref
    ) -> None:
        kv_head, split, slot = access.block_index(target, 3)
        length, token = access.load(decode_refs.lengths, (slot,)), access.load(decode_refs.rows, (slot,))
        start, end = share_of_pages(length, split, splits, pool[0].shape[2], scoring)

        @pl.when(start < end)
        def attend() -> None:
            member, (lane, inside) = jnp.arange(rows), _lanes(head_size)
            mask = both(member[:, None] < group, inside)
            block = Block(
                access.load(queries_ref, (token, kv_head, member[:, None], lane), mask),
                jnp.full(rows, length - 1),
                None if slopes_ref is None else access.load(slopes_ref, (kv_head * group + member,), member < group),
                (scoring.oldest(length - 1), length - 1),
                decode_refs.page_table,
                slot,
                kv_head,
                pool_refs,
                scoring,
                target,
            )
            softmax = lax.fori_loop(start, end, block.add_page, Softmax.empty(*block.queries.shape))
            if splits == 1:
                softmax = softmax.with_sinks(sinks_ref, kv_head * group + member, member < group)
                access.store(outs[0], (token, kv_head * group + member[:, None], lane), softmax.result(), mask)
            else:
                access.store(outs[0], (slot, kv_head, split, member[:, None], lane), softmax.result(), mask)
                access.store(
                    outs[1], (slot, kv_head, split, member), softmax.peak + jnp.log2(softmax.total), member < group
                )

    shape = (slots, kv_heads, splits, group)
    whole = [jax.ShapeDtypeStruct((tokens, kv_heads * group, head_size), queries.dtype)]
    partial_sums = [jax.ShapeDtypeStruct((*shape, head_size), jnp.float32), jax.ShapeDtypeStruct(shape, jnp.float32)]
    out, grid = whole if splits == 1 else partial_sums, (kv_heads, splits, slots)
    call = access.launch(kernel, "decode_attention", grid, out, target, tile.warps, tile.stages)
    results = call(queries, pool, decodes, slopes, sinks)
    if splits == 1:
        return results[0]
    return merge(results[0], results[1], decodes, whole[0], pool[0].shape[2], sinks, scoring, target)


def merge(
    results: Float[Array, "slots kv_heads splits _group head"],
    log_totals: Float[Array, "slots kv_heads splits _group"],
    decodes: Decodes,
    out: jax.ShapeDtypeStruct,
    page_size: int,
    sinks: Float[Array, "heads"] | None,
    scoring: Scoring,
    target: Target,
) -> Float[Array, "tokens heads head"]:
    """Weigh the splits of each context by their share of its softmax. Splits that had no pages hold junk."""
    slots, kv_heads, splits, _, head_size = results.shape

    def kernel(
        results_ref: Ref, totals_ref: Ref, lengths_ref: Ref, rows_ref: Ref, sinks_ref: Ref, out_ref: Ref
    ) -> None:
        member, kv_head, slot = access.block_index(target, 3)
        split, (lane, inside) = jnp.arange(splits)[:, None], _lanes(head_size)
        # Nothing here waits for the length, so all four loads are in flight together.
        length, token = access.load(lengths_ref, (slot,)), access.load(rows_ref, (slot,))
        parts = access.load(results_ref, (slot, kv_head, split, member, lane), inside)
        totals = access.load(totals_ref, (slot, kv_head, split, member))
        start, end = share_of_pages(length, split, splits, page_size, scoring)
        totals = jnp.where(start < end, totals, MASKED)
        peak = totals.max(0)[None]
        weights = jnp.exp2(totals - peak)
        total = weights.sum(0)[None]
        if sinks_ref is not None:
            total += jnp.exp2(access.load(sinks_ref, (kv_head * scoring.group + member,)) * LOG2_E - peak)
        merged = (jnp.where(start < end, parts, 0.0) * weights).sum(0)[None] / total
        pl.when(length > 0)(
            lambda: access.store(out_ref, (token, kv_head * scoring.group + member, lane), merged, inside)
        )

    call = access.launch(kernel, "merge_splits", (scoring.group, kv_heads, slots), out, target, 4 if splits > 8 else 1)
    return call(results, log_totals, decodes.lengths, decodes.rows, sinks)


@partial(jax.jit, static_argnames=STATIC)
def prefill(
    out: Float[Array, "tokens heads head"],
    queries: Float[Array, "tokens kv_heads padded_group head"],
    pool: Pool,
    query_starts: Int[Array, "sequences+1"],
    context_lengths: Int[Array, "sequences"],
    page_table: Int[Array, "sequences max_pages"],
    *,
    slopes: Float[Array, "heads"] | None,
    sinks: Float[Array, "heads"] | None = None,
    scoring: Scoring,
    tile: AttentionTile,
    target: Target,
) -> Float[Array, "tokens heads head"]:
    """Fill, in place, the rows of sequences with several tokens. A tile's rows are (token, head of the group) pairs."""
    tokens, kv_heads, _, head_size = queries.shape
    group, page_size = scoring.group, pool[0].shape[2]
    counts = jnp.diff(query_starts)
    counts = jnp.where(counts > 1, counts, 0)
    tile_count = tokens * group // tile.rows + min(len(counts), tokens // 2)
    owners, offsets = tiles_of_runs(counts * group, tile.rows, tile_count)
    # Later tiles have longer contexts, so they start first.
    plan = jnp.stack([owners, offsets, query_starts[owners], counts[owners], context_lengths[owners]])[:, ::-1]

    def kernel(
        _: Ref,
        queries_ref: Ref,
        pool_refs: Pool,
        plan_ref: Ref,
        table: Ref,
        slopes_ref: Ref,
        sinks_ref: Ref,
        out_ref: Ref,
    ) -> None:
        kv_head = pl.program_id(0)
        sequence, offset, first_token, count, length = (access.load(plan_ref, (i, pl.program_id(1))) for i in range(5))

        @pl.when(offset < count * group)
        def attend() -> None:
            pair, (lane, inside) = offset + jnp.arange(tile.rows), _lanes(head_size)
            token, member = lax.div(pair, group), lax.rem(pair, group)
            mask, row = both(token[:, None] < count, inside), (first_token + token)[:, None]
            first = length - count + lax.div(offset, group)
            last = jnp.minimum(length - count + lax.div(offset + (tile.rows - 1), group), length - 1)
            block = Block(
                access.load(queries_ref, (row, kv_head, member[:, None], lane), mask),
                length - count + token,
                None if slopes_ref is None else access.load(slopes_ref, (kv_head * group + member,)),
                (scoring.oldest(first), last),
                table,
                sequence,
                kv_head,
                pool_refs,
                scoring,
                target,
            )
            softmax, edge = Softmax.empty(*block.queries.shape), lax.div(block.seen[0], page_size)
            if scoring.window is None:  # every row sees all of the pages before the first row's
                edge = lax.div(first, page_size)
                softmax = lax.fori_loop(0, edge, partial(block.add_page, masked=False), softmax)
            softmax = lax.fori_loop(edge, lax.div(last, page_size) + 1, block.add_page, softmax)
            softmax = softmax.with_sinks(sinks_ref, kv_head * group + member)
            access.store(out_ref, (row, kv_head * group + member[:, None], lane), softmax.result(), mask)

    like, grid = jax.ShapeDtypeStruct(out.shape, out.dtype), (kv_heads, tile_count)
    call = access.launch(kernel, "prefill_attention", grid, like, target, tile.warps, tile.stages, {0: 0})
    return call(out, queries, pool, plan, page_table, slopes, sinks)


def _lanes(head_size: int) -> tuple[Int[Array, "1 lanes"], Mask]:
    lanes = max(pl.next_power_of_2(head_size), 16)
    lane = jnp.arange(lanes)[None]
    return lane, below(lane, head_size, lanes)
