"""Comparing ops with the reference on seeded inputs: at start-up, in the tests, and in the GPU scripts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallasite.model.attention import CACHE_DTYPES, LARGEST_CACHE_CODE, AttentionSpec, KVPages, Rotation
from pallasite.model.matrix import FLOAT_FORMATS, GROUP, Matrix
from pallasite.model.ops.batch import ExpertBatch, FlatBatch, RowBatch
from pallasite.model.ops.reference import Activation, Ops

# The largest error of a row, relative to its size: a few roundings of the activations' dtype.
TOLERANCES = {"float32": 1e-4, "float16": 3e-3, "bfloat16": 2e-2}


@dataclass(frozen=True)
class PagedOps(Ops):
    """The reference, on pages of a given size."""

    page: int = 64

    @property
    def page_size(self) -> int:
        return self.page


def row_error(got: ArrayLike, expected: ArrayLike) -> float:
    """The worst row's relative error; infinite if there is a NaN."""
    got, expected = np.asarray(got).astype(np.float64), np.asarray(expected).astype(np.float64)
    errors = np.linalg.norm(got - expected, axis=-1) / np.maximum(np.linalg.norm(expected, axis=-1), 1e-30)
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max(initial=0))


def random_matrix(shape: tuple[int, ...], format: str, seed: int = 0) -> Matrix:
    """Random codes in the plain layout, on the host. Products with unit inputs are of about unit size."""
    rng, size = np.random.default_rng(seed), shape[-1] ** -0.5
    if format in FLOAT_FORMATS:
        return Matrix.of((rng.standard_normal(shape) * size).astype(jnp.dtype(format)))
    if format == "int4":
        groups = (*shape[:-1], -(-shape[-1] // GROUP))
        codes = rng.integers(0, 256, (*shape[:-1], groups[-1] * GROUP // 2), np.uint8)
        scales = (rng.uniform(0.1, 0.3, groups) * size).astype(np.float16)
        return Matrix(codes, scales, rng.integers(0, 256, groups, np.uint8), format, shape)
    scales = (rng.uniform(0.5, 1.5, (*shape[:-1], 1)) * size / 64).astype(np.float32)
    return Matrix(rng.uniform(-127, 127, shape).astype(CACHE_DTYPES[format]), scales, None, format, shape)


def linear_error(
    ops: Ops, format: str, rows: int, shape: tuple[int, int], activation: Activation | None = None, biased: bool = False
) -> float:
    """The last quarter of the rows is padding, and holds NaN."""
    rng, matrix, live = np.random.default_rng(rows), random_matrix(shape, format), rows - rows // 4
    x = rng.standard_normal((rows, shape[1])).astype(jnp.dtype(ops.dtype))
    x[live:] = np.nan
    bias = rng.standard_normal(shape[0], np.float32) if biased else None
    packed = jax.block_until_ready(ops.pack(matrix))
    batch = jax.device_get(RowBatch.of(live))
    got = jax.jit(ops.linear, static_argnums=4)(x, packed, batch, bias, activation)
    with jax.default_device(_host()):
        expected = jax.jit(Ops().linear, static_argnums=4)(x, matrix, batch, bias, activation)
    return row_error(np.asarray(got)[:live], np.asarray(expected)[:live])


def norm_error(ops: Ops, width: int = 200, centered: bool = False) -> float:
    """Of the norm alone, and after adding two partial sums."""
    (scale, bias, _), x, *parts = np.random.default_rng(width).normal(1, 1, (4, 3, width)).astype(np.float32)

    def run(ops: Ops, x: jax.Array, parts: jax.Array, scale: jax.Array, bias: jax.Array | None) -> jax.Array:
        rest = (scale, bias, 1e-5, centered, RowBatch.of(3))
        return jnp.stack([ops.norm(x, *rest), *ops.add_norm(x, parts, *rest)], dtype=jnp.float32)

    inputs = (x, np.array(parts), scale, bias if centered else None)
    got = jax.jit(run, static_argnums=0)(ops, *inputs)
    with jax.default_device(_host()):
        return row_error(got, jax.jit(run, static_argnums=0)(Ops(), *inputs))


def experts_error(ops: Ops, format: str, sizes: Sequence[int], shape: tuple[int, int]) -> float:
    matrices, live = random_matrix((len(sizes), *shape), format), sum(sizes)
    x = np.random.default_rng(0).standard_normal((live + 3, shape[1])).astype(jnp.dtype(ops.dtype))
    group_sizes: Any = np.array(sizes, np.int32)
    batch = ExpertBatch.of(group_sizes)
    got = jax.jit(ops.grouped_linear)(x, ops.pack(matrices), batch)
    with jax.default_device(_host()):
        expected = jax.jit(Ops().grouped_linear)(x, matrices, batch)
    return row_error(np.asarray(got)[:live], np.asarray(expected)[:live])


def flat_batch(runs: Sequence[tuple[int, int]], tokens: int, page_size: int, max_pages: int = 0) -> FlatBatch:
    """Sequences of (cached, new) tokens on shuffled pages, padded to a bucket. Page 0 belongs to none."""
    needs = [-(-(cached + new) // page_size) for cached, new in runs]
    free = iter(np.random.default_rng(tokens).permutation(sum(needs)) + 1)
    sequences = max(min(tokens, 256), len(runs))
    positions, owners, pages = np.zeros(tokens, np.int32), np.zeros(tokens, np.int32), np.full(tokens, -1, np.int32)
    starts, lengths = np.zeros(sequences + 1, np.int32), np.zeros(sequences, np.int32)
    table = np.zeros((sequences, max(max_pages, max(needs) + 1)), np.int32)
    for sequence, ((cached, new), need) in enumerate(zip(runs, needs, strict=True)):
        rows = slice(starts[sequence], starts[sequence] + new)
        table[sequence, :need] = [next(free) for _ in range(need)]
        positions[rows], owners[rows] = np.arange(cached, cached + new), sequence
        pages[rows] = table[sequence, positions[rows] // page_size]
        starts[sequence + 1 :], lengths[sequence] = rows.stop, cached + new
    return FlatBatch(positions, owners, pages, starts, lengths, table)  # type: ignore[arg-type]


def attention_error(
    ops: Ops, spec: AttentionSpec, cache_dtype: str, runs: Sequence[tuple[int, int]], tokens: int, rotary: bool = True
) -> float:
    """The error of the output or of the pool, whichever is larger. Every slot that no token sees holds NaN."""
    rng, batch = np.random.default_rng(len(runs)), flat_batch(runs, tokens, ops.page_size)
    pages, live = _filled_pages(rng, batch, runs, spec, cache_dtype, ops.page_size), sum(new for _, new in runs)
    qkv = rng.standard_normal((2, tokens, (spec.heads + 2 * spec.kv_heads) * spec.head_size), np.float32) * 0.7
    qkv[:, live:] = np.nan
    # Quarter turns are exact, so both sides round a key to the same code and the pools can be compared.
    angles = rng.integers(0, 4, (tokens, spec.head_size // 2)) * np.pi / 2
    turns: Any = np.round([np.cos(angles), np.sin(angles)]).astype(np.float32)
    rotation = Rotation(*turns) if rotary else None
    got, got_pages = jax.jit(ops.attention, static_argnums=4)(qkv, rotation, pages, batch, spec)
    with jax.default_device(_host()):
        reference = jax.jit(PagedOps(page=ops.page_size).attention, static_argnums=4)
        expected, expected_pages = reference(qkv, rotation, pages, batch, spec)
    output_error = row_error(np.asarray(got)[:live], np.asarray(expected)[:live])
    return max(output_error, row_error(_contents(got_pages), _contents(expected_pages)))


def _filled_pages(
    rng: np.random.Generator,
    batch: FlatBatch,
    runs: Sequence[tuple[int, int]],
    spec: AttentionSpec,
    cache_dtype: str,
    page_size: int,
) -> KVPages:
    stale = np.ones((int(batch.page_table.max()) + 1, spec.kv_heads, page_size), bool)
    for table, (cached, _) in zip(batch.page_table, runs, strict=False):
        seen = np.arange(max(cached - spec.window + 1, 0) if spec.window else 0, cached)
        stale[table[seen // page_size], :, seen % page_size] = False
    quantized = cache_dtype in LARGEST_CACHE_CODE
    noise = rng.uniform(-1.7, 1.7, (2, *stale.shape, spec.head_size)) * (64 if quantized else 1)
    codes = np.where(stale[..., None], 99 if cache_dtype == "int8" else np.nan, noise).astype(CACHE_DTYPES[cache_dtype])
    scales = np.where(stale, np.nan, rng.uniform(0.01, 0.02, (2, *stale.shape))).astype(np.float32)
    return KVPages(*codes, *(scales if quantized else ()))


def _contents(pages: KVPages) -> np.ndarray:
    """Keys and values as one row each, with NaN as zero."""
    values = np.array([np.asarray(codes).astype(np.float32) for codes in pages[:2]])
    if pages.key_scales is not None:
        values *= np.array(pages[2:])[..., None]
    return np.nan_to_num(values).reshape(2, -1)


def _host() -> jax.Device | None:
    """The reference compiles far sooner for the CPU than for a GPU."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves it out
        return None
