"""The error of latent attention."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from pallasite.model.formats.matrix import Matrix
from pallasite.model.layers.cache import PagedLatents
from pallasite.model.ops.attention_types import KVPages, Rotation
from pallasite.model.ops.checks.attention import PagedOps, flat_batch
from pallasite.model.ops.checks.comparing import host_device, row_error
from pallasite.model.ops.latent_types import LatentInputs, LatentSpec
from pallasite.model.ops.reference import Ops

Runs = Sequence[tuple[int, int]]  # the cached and the new tokens of each sequence


def latent_attention_error(ops: Ops, spec: LatentSpec, cache_dtype: str, runs: Runs, tokens: int) -> float:
    got = attend_after_caching(ops, spec, cache_dtype, runs, tokens)
    with jax.default_device(host_device()):
        return row_error(got, attend_after_caching(PagedOps(page=ops.page_size), spec, cache_dtype, runs, tokens))


def attend_after_caching(
    ops: Ops, spec: LatentSpec, cache_dtype: str, runs: Runs, tokens: int, weight_dtype: str = "bfloat16"
) -> Float[np.ndarray, "live heads*value"]:
    """One step caches every context, and a second of `tokens` rows attends. Every other slot holds NaN."""
    whole = flat_batch([(0, cached + new) for cached, new in runs], sum(map(sum, runs)), ops.page_size)
    inputs, up, rotation = random_inputs(spec, len(whole.positions), weight_dtype)
    attend = jax.jit(ops.latent_attention, static_argnums=5)
    pages = PagedLatents(spec.shape).new_pages(ops, int(whole.page_table.max()) + 1, cache_dtype)
    pages = jax.tree.map(_stale, pages)

    def step(runs: Runs, tokens: int, pages: KVPages) -> tuple[jax.Array, KVPages]:
        batch = flat_batch(runs, tokens, ops.page_size)
        is_live = batch.token_pages >= 0
        rows = np.where(is_live, whole.query_starts[batch.sequence_ids] + batch.positions, 0)
        table = whole.page_table[: len(runs)]
        batch = batch._replace(
            token_pages=np.where(is_live, whole.token_pages[rows], -1),  # type: ignore[arg-type]
            page_table=np.pad(table, [(0, len(batch.page_table) - len(table)), (0, 0)]),  # type: ignore[arg-type]
        )
        own = jax.tree.map(lambda array: np.where(is_live[:, None], array[rows], np.nan), (inputs, rotation))
        return attend(own[0], up, own[1], pages, batch, spec)

    if cached_tokens := sum(cached for cached, _ in runs):
        _, pages = step([(0, cached) for cached, _ in runs], cached_tokens, pages)
    attended, _ = step(runs, tokens, pages)
    return np.asarray(attended, np.float32)[: sum(new for _, new in runs)]


def random_inputs(spec: LatentSpec, tokens: int, weight_dtype: str) -> tuple[LatentInputs, Matrix, Rotation]:
    rng = np.random.default_rng(tokens)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    queries = normal(tokens, spec.heads * (spec.key_size + spec.rotary_size))
    inputs = LatentInputs(queries, normal(tokens, spec.rank), 2 * normal(tokens, spec.rotary_size))  # type: ignore[arg-type]
    up = normal(spec.heads * (spec.key_size + spec.value_size), spec.rank) / spec.rank**0.5
    # Quarter turns are exact, so that both sides round a rotary key to the same code.
    angles = rng.integers(0, 4, (tokens, spec.rotary_size // 2)) * np.pi / 2
    rotation = Rotation(*np.round([np.cos(angles), np.sin(angles)]).astype(np.float32))
    return inputs, Matrix.of(up.astype(weight_dtype)), rotation


def _stale(array: jax.Array) -> jax.Array:
    """Unsigned integers hold the bits of floats, and all ones are a NaN."""
    return jnp.full_like(array, jnp.iinfo(array.dtype).max if jnp.issubdtype(array.dtype, jnp.integer) else jnp.nan)
