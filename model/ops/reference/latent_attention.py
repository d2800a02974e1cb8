"""Latent attention in plain XLA, in the absorbed form: no head's keys or values are ever made.

A query is projected into the latents' space and attends there. Only the weighted sum of latents becomes a value.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallasite.model.ops.attention_types import KVPages, Rotation
from pallasite.model.ops.batch import FlatBatch
from pallasite.model.ops.latent_types import LatentInputs, LatentSpec
from pallasite.model.ops.reference.attention import KEYS_AT_ONCE, MASKED, rotate
from pallasite.model.ops.reference.pages import code_type, write_pages

TOKENS_AT_ONCE = 16

Latents = Float[Array, "tokens heads rank"]


class AbsorbedQueries(NamedTuple):
    latent: Latents  # meets the latents
    rotary: Float[Array, "tokens heads rotary"]  # meets the rotary keys


Attend = Callable[[AbsorbedQueries, KVPages, FlatBatch, float], Latents]


class _RunningSoftmax(NamedTuple):
    peak: Float[Array, "tokens heads 1"]  # the largest score so far, which the other two are relative to
    total: Float[Array, "tokens heads 1"]
    weighted: Latents


def latent_attention(
    inputs: LatentInputs,
    up: Float[Array, "heads*(key+value) rank"],
    rotation: Rotation,
    pages: KVPages,
    batch: FlatBatch,
    spec: LatentSpec,
    attend: Attend,
) -> tuple[Float[Array, "tokens heads*value"], KVPages]:
    """`up` comes in the activations' dtype. `attend` is this module's, or a kernel."""
    tokens, dtype = len(inputs.queries), up.dtype
    key_weights, value_weights = jnp.split(up.reshape(spec.heads, -1, spec.rank), [spec.key_size], axis=1)
    plain, rotary = jnp.split(inputs.queries.reshape(tokens, spec.heads, -1), [spec.key_size], axis=2)
    queries = AbsorbedQueries(
        latent=_einsum("thk,hkr->thr", plain.astype(dtype), key_weights, dtype),
        rotary=rotate_pairs(rotary, rotation, spec).astype(dtype),
    )
    rotary_keys = rotate_pairs(inputs.rotary_keys[:, None], rotation, spec)
    pages = write_pages(pages, rotary_keys, inputs.latents[:, None], batch)
    attended = attend(queries, pages, batch, spec.scale)
    values = _einsum("thr,hvr->thv", attended, value_weights, dtype)
    return values.reshape(tokens, -1), pages


def rotate_pairs(
    x: Float[Array, "tokens heads rotary"], rotation: Rotation, spec: LatentSpec
) -> Float[Array, "tokens heads rotary"]:
    """Interleaved pairs are parted and stay so, which changes no product of a query and a key."""
    if spec.interleaved:
        x = jnp.concatenate([x[..., 0::2], x[..., 1::2]], axis=-1)
    return rotate(x, rotation)


def attend(queries: AbsorbedQueries, pages: KVPages, batch: FlatBatch, scale: float) -> Latents:
    """Attend to pages that already hold this step's tokens. The loops run only to the live rows and their contexts."""
    tokens = len(batch.positions)
    at_once = min(tokens, TOKENS_AT_ONCE)
    [live_rows] = batch.live_rows

    def fill(group: Int[Array, ""], out: Latents) -> Latents:
        start = jnp.minimum(group * at_once, tokens - at_once)
        rows = start + jnp.arange(at_once)
        lengths = jnp.where(rows < live_rows, batch.positions[rows] + 1, 0)
        own = AbsorbedQueries(queries.latent[rows], queries.rotary[rows])
        attended = _online_softmax(own, lengths, batch.page_table[batch.sequence_ids[rows]], pages, scale)
        return lax.dynamic_update_slice_in_dim(out, attended.astype(out.dtype), start, 0)

    return lax.fori_loop(0, -(-live_rows // at_once), fill, jnp.zeros_like(queries.latent))


def _online_softmax(
    queries: AbsorbedQueries,
    lengths: Int[Array, "tokens"],
    table: Int[Array, "tokens max_pages"],
    pages: KVPages,
    scale: float,
) -> Latents:
    tokens, heads, _ = queries.latent.shape
    page_size, dtype = pages.keys.shape[2], queries.latent.dtype
    pages_at_once = max(1, KEYS_AT_ONCE // page_size)
    span = pages_at_once * page_size

    def gather(pool: Array, scales: Array | None, page_ids: Int[Array, "tokens pages"]) -> Array:
        block = pool[page_ids].view(code_type(pool))
        block = block if scales is None else block.astype(jnp.float32) * scales[page_ids][..., None]
        return block.astype(dtype).reshape(tokens, span, -1)

    def add_block(block: Int[Array, ""], so_far: _RunningSoftmax) -> _RunningSoftmax:
        page_ids = jnp.take(table, block * pages_at_once + jnp.arange(pages_at_once), axis=1, mode="clip")
        visible = block * span + jnp.arange(span) < lengths[:, None]
        # Latents are masked as well as scores: zero times a stale NaN is NaN.
        latents = jnp.where(visible[..., None], gather(pages.values, pages.value_scales, page_ids), 0)
        rotary_keys = gather(pages.keys, pages.key_scales, page_ids)
        products = _einsum("thr,tkr->thk", queries.latent, latents)
        products += _einsum("thr,tkr->thk", queries.rotary, rotary_keys)
        scores = jnp.where(visible[:, None], products * scale, MASKED)
        peak = jnp.maximum(so_far.peak, scores.max(-1, keepdims=True))
        decay = jnp.exp(so_far.peak - peak)
        weights = jnp.exp(scores - peak)
        total = so_far.total * decay + weights.sum(-1, keepdims=True)
        update = _einsum("thk,tkr->thr", weights.astype(dtype), latents)
        return _RunningSoftmax(peak, total, weighted=so_far.weighted * decay + update)

    shape = (tokens, heads, 1)
    start = _RunningSoftmax(jnp.full(shape, MASKED), jnp.zeros(shape), jnp.zeros(queries.latent.shape))
    end = lax.fori_loop(0, -(-lengths.max() // span), add_block, start)
    return end.weighted / end.total


def _einsum(subscripts: str, left: Array, right: Array, result_dtype: DTypeLike = jnp.float32) -> Array:
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=result_dtype)
