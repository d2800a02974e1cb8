"""The pool of keys and values in the reference's layout: making it, and writing a step's tokens to it in place."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from pallasite.model.ops.attention_types import CACHE_DTYPES, LARGEST_CACHE_CODE, KVPages, KVShape
from pallasite.model.ops.batch import FlatBatch


def new_pages(count: int, page_size: int, shape: KVShape, cache_dtype: str) -> KVPages:
    slots = (count, shape.kv_heads, page_size)
    keys = jnp.zeros((*slots, shape.head_size), CACHE_DTYPES[cache_dtype])
    values = jnp.zeros((*slots, shape.head_size), CACHE_DTYPES[cache_dtype])
    if cache_dtype not in LARGEST_CACHE_CODE:
        return KVPages(keys, values)
    return KVPages(keys, values, jnp.zeros(slots, jnp.float32), jnp.zeros(slots, jnp.float32))


def write_pages(
    pages: KVPages,
    keys: Float[Array, "tokens kv_heads head"],
    values: Float[Array, "tokens kv_heads head"],
    batch: FlatBatch,
) -> KVPages:
    parts = _parts(pages, KVShape(*keys.shape[1:]))

    def written(pool: Array, update: Array) -> Array:
        return _scatter(pool, batch, update.reshape(len(update), -1, *pool.shape[3:]), parts)

    if pages.key_scales is None or pages.value_scales is None:
        return KVPages(written(pages.keys, keys), written(pages.values, values))
    key_codes, key_scales = _encode(keys, pages.keys.dtype)
    value_codes, value_scales = _encode(values, pages.values.dtype)
    new = KVPages(key_codes, value_codes, key_scales, value_scales)
    return jax.tree.map(written, pages, new)


def read_pages(pages: KVPages, page_ids: Int[Array, "tiles pages"], shape: KVShape) -> KVPages:
    """Each array has the axes of `page_ids`, and then those of one of the layer's pages."""
    if pages.keys.shape[1::2] == shape:
        return jax.tree.map(lambda pool: pool[page_ids], pages)
    parts = _parts(pages, shape)

    def read(pool: Array) -> Array:
        heads = _first_head(pool, page_ids, parts)[..., None] + jnp.arange(pool.shape[1] // parts)
        found = pool[page_ids[..., None] // parts, heads]
        if pool.ndim == 3:  # scales, which have room for more heads than the layer's
            return found[:, :, : shape.kv_heads]
        pieces = found.reshape(*page_ids.shape, shape.kv_heads, -1, *pool.shape[2:])  # of each of the layer's heads
        return pieces.swapaxes(3, 4).reshape(*page_ids.shape, shape.kv_heads, -1, shape.head_size)

    return jax.tree.map(read, pages)


def _parts(pages: KVPages, shape: KVShape) -> int:
    """How many of a layer's pages make one of the arrays', which layers with other heads may share."""
    _, kv_heads, _, head_size = pages.keys.shape
    return kv_heads * head_size // (shape.kv_heads * shape.head_size)


def _first_head(pool: Array, page_ids: Int[Array, "*ids"], parts: int) -> Int[Array, "*ids"]:
    return page_ids % parts * (pool.shape[1] // parts)


def _encode(
    x: Float[Array, "tokens kv_heads head"], dtype: jnp.dtype
) -> tuple[Float[Array, "tokens kv_heads head"], Float[Array, "tokens kv_heads"]]:
    largest = LARGEST_CACHE_CODE["int8" if dtype == jnp.int8 else "fp8"]
    wide = x.astype(jnp.float32)
    scales = jnp.abs(wide).max(-1) / largest
    codes = jnp.clip(wide / jnp.where(scales == 0, 1, scales)[..., None], -largest, largest)
    return (jnp.round(codes) if dtype == jnp.int8 else codes), scales


def _scatter(
    pool: Shaped[Array, "pages kv_heads page *head"],
    batch: FlatBatch,
    update: Float[Array, "tokens kv_heads *head"],
    parts: int = 1,
) -> Shaped[Array, "pages kv_heads page *head"]:
    page_count, page_size = len(pool) * parts, pool.shape[2]
    kv_heads = update.shape[1]  # scales may have room for more
    pages = jnp.where(batch.token_pages < 0, page_count, batch.token_pages)  # a write past the last page is dropped
    offsets = batch.positions % page_size
    update = update.astype(code_type(pool)).view(pool.dtype)
    if len(update) * kv_heads == 1:  # XLA's CPU back end turns a one-row scatter into a copy of the pool
        pages = jnp.append(pages, page_count)
        offsets = offsets.repeat(2)
        update = update.repeat(2, axis=0)
    # An index for each leading axis, and no reshape: otherwise XLA transposes or copies the pool.
    heads = jnp.arange(kv_heads)
    if parts > 1:
        pages, heads = pages // parts, _first_head(pool, pages, parts)[:, None] + heads
    return pool.at[pages[:, None], heads, offsets[:, None]].set(update, mode="drop")


def code_type(pool: Shaped[Array, "*shape"]) -> jnp.dtype:
    """Unsigned bytes are the bits of fp8 codes."""
    return jnp.dtype(jnp.float8_e4m3fn) if pool.dtype == jnp.uint8 else pool.dtype
