"""The error of paged attention, and batches to measure it on."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import jax
import numpy as np

from pallasite.model.ops.attention_types import (
    CACHE_DTYPES,
    LARGEST_CACHE_CODE,
    AttentionSpec,
    KVPages,
    KVShape,
    Rotation,
)
from pallasite.model.ops.batch import FlatBatch
from pallasite.model.ops.checks.comparing import host_device, row_error
from pallasite.model.ops.reference import Ops


@dataclass(frozen=True)
class PagedOps(Ops):
    """The reference, on pages of a given size."""

    page: int = 64

    @property
    def page_size(self) -> int:
        return self.page


def flat_batch(runs: Sequence[tuple[int, int]], tokens: int, page_size: int, max_pages: int = 0) -> FlatBatch:
    """Sequences of (cached, new) tokens on shuffled pages, padded to a bucket. Page 0 belongs to none."""
    page_counts = [-(-(cached + new) // page_size) for cached, new in runs]
    free_pages = iter(np.random.default_rng(tokens).permutation(sum(page_counts)) + 1)
    sequences = max(min(tokens, 256), len(runs))
    arrays: Any = {
        "positions": np.zeros(tokens, np.int32),
        "sequence_ids": np.zeros(tokens, np.int32),
        "token_pages": np.full(tokens, -1, np.int32),
        "query_starts": np.zeros(sequences + 1, np.int32),
        "context_lengths": np.zeros(sequences, np.int32),
        "page_table": np.zeros((sequences, max(max_pages, max(page_counts) + 1)), np.int32),
    }
    first_row = 0
    for sequence, (cached, new) in enumerate(runs):
        rows = slice(first_row, first_row + new)
        positions = np.arange(cached, cached + new)
        pages = np.array([next(free_pages) for _ in range(page_counts[sequence])], np.int32)
        arrays["positions"][rows] = positions
        arrays["sequence_ids"][rows] = sequence
        arrays["token_pages"][rows] = pages[positions // page_size]
        arrays["query_starts"][sequence + 1 :] = rows.stop
        arrays["context_lengths"][sequence] = cached + new
        arrays["page_table"][sequence, : len(pages)] = pages
        first_row = rows.stop
    return FlatBatch(**arrays)


def attention_error(
    ops: Ops,
    spec: AttentionSpec,
    cache_dtype: str,
    runs: Sequence[tuple[int, int]],
    tokens: int,
    rotary: bool = True,
    rotary_share: float = 1.0,
    with_sinks: bool = False,
) -> float:
    """The error of the output or of the pool, whichever is larger. Every slot that no token sees holds NaN."""
    rng = np.random.default_rng(len(runs))
    batch = flat_batch(runs, tokens, ops.page_size)
    pages = _filled_pages(rng, batch, runs, spec, cache_dtype, ops.page_size)
    live = sum(new for _, new in runs)
    qkv = rng.standard_normal((2, tokens, spec.fused_heads * spec.head_size), np.float32) * 0.7
    qkv[:, live:] = np.nan
    # Quarter turns are exact, so both sides round a key to the same code and the pools can be compared.
    angles = rng.integers(0, 4, (tokens, int(spec.head_size * rotary_share) // 2)) * np.pi / 2
    turns: Any = np.round([np.cos(angles), np.sin(angles)]).astype(np.float32)
    rotation = Rotation(*turns) if rotary else None
    sinks = rng.uniform(-2, 6, spec.heads).astype(np.float32) if with_sinks else None
    got, got_pages = jax.jit(ops.attention, static_argnums=4)(qkv, rotation, pages, batch, spec, sinks)
    with jax.default_device(host_device()):
        reference = jax.jit(PagedOps(page=ops.page_size).attention, static_argnums=4)
        expected, expected_pages = reference(qkv, rotation, pages, batch, spec, sinks)
    output_error = row_error(np.asarray(got)[:live], np.asarray(expected)[:live])
    return max(output_error, row_error(_contents(got_pages), _contents(expected_pages)))


def chunked_attention_error(ops: Ops, spec: AttentionSpec, cache_dtype: str, chunks: Sequence[int]) -> float:
    """Of one sequence that is written a chunk at a time, so the pages may have any layout."""
    length = sum(chunks)
    whole = flat_batch([(0, length)], length, ops.page_size)
    qkv = np.random.default_rng(length).standard_normal((length, spec.fused_heads * spec.head_size), np.float32)
    num_pages, shape = whole.page_table.shape[1], KVShape(spec.kv_heads, spec.head_size)

    def attend(ops: Ops, cache_dtype: str, chunks: Sequence[int]) -> np.ndarray:
        pages, outputs = ops.new_pages(num_pages, shape, cache_dtype), []
        for start, end in pairwise([0, *accumulate(chunks)]):
            batch = _rows_of_lone_sequence(whole, start, end)
            output, pages = jax.jit(ops.attention, static_argnums=4)(qkv[start:end], None, pages, batch, spec)
            outputs.append(output)
        return np.concatenate(outputs)

    return row_error(attend(ops, cache_dtype, chunks), attend(PagedOps(page=ops.page_size), "float32", [length]))


def _rows_of_lone_sequence(whole: FlatBatch, start: int, end: int) -> FlatBatch:
    arrays: Any = {
        "positions": whole.positions[start:end],
        "sequence_ids": whole.sequence_ids[start:end],
        "token_pages": whole.token_pages[start:end],
        "query_starts": np.array([0, end - start], np.int32),
        "context_lengths": np.array([end], np.int32),
        "page_table": whole.page_table[:1],
    }
    return FlatBatch(**arrays)


def _filled_pages(
    rng: np.random.Generator,
    batch: FlatBatch,
    runs: Sequence[tuple[int, int]],
    spec: AttentionSpec,
    cache_dtype: str,
    page_size: int,
) -> KVPages:
    stale = np.ones((int(batch.page_table.max()) + 1, spec.kv_heads, page_size), bool)
    for table, (cached, new) in zip(batch.page_table, runs, strict=False):
        written = cached + new if spec.borrows_cache else cached
        seen = np.arange(max(cached - spec.window + 1, 0) if spec.window else 0, written)
        stale[table[seen // page_size], :, seen % page_size] = False
    quantized = cache_dtype in LARGEST_CACHE_CODE
    noise = rng.uniform(-1.7, 1.7, (2, *stale.shape, spec.head_size)) * (64 if quantized else 1)
    codes = np.where(stale[..., None], 99 if cache_dtype == "int8" else np.nan, noise).astype(CACHE_DTYPES[cache_dtype])
    scales = np.where(stale, np.nan, rng.uniform(0.01, 0.02, (2, *stale.shape))).astype(np.float32)
    return KVPages(*codes, *(scales if quantized else ()))


def _contents(pages: KVPages) -> np.ndarray:
    """Keys and values as one row each, with NaN as zero."""
    values = np.array([np.asarray(codes).astype(np.float32) for codes in (pages.keys, pages.values)])
    if pages.key_scales is not None:
        values *= np.array([pages.key_scales, pages.value_scales])[..., None]
    return np.nan_to_num(values).reshape(2, -1)
