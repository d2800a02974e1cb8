"""The kernels of attention.h."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from pallasite.cpu_kernels.calls.buffers import floats, optional
from pallasite.cpu_kernels.library import Library

PAGE_SIZE = 32


class CacheType(NamedTuple):
    """XLA sees only the bits of the narrow floats. The integers that hold them are chosen to tell the types apart."""

    number: int  # in attention.h's `CacheType`
    keys: type
    values: type
    has_scales: bool = False


# model/ops/choice.py says which builds and models take bfloat16, int16 and scaled_int16.
CACHE_TYPES = {
    "float32": CacheType(0, np.float32, np.float32),
    "bfloat16": CacheType(1, np.int16, np.uint16),
    "float16": CacheType(2, np.uint16, np.uint16),
    "int8": CacheType(3, np.int8, np.int8, has_scales=True),
    "int16": CacheType(4, np.int16, np.int16),
    "fp8": CacheType(5, np.uint8, np.uint8, has_scales=True),
    "scaled_int16": CacheType(6, np.int16, np.int16, has_scales=True),
}


def cache_type_of(pool: Sequence[Array]) -> CacheType:
    keys, values, *scales = pool
    held = (keys.dtype, values.dtype, bool(scales))
    return next(each for each in CACHE_TYPES.values() if (each.keys, each.values, each.has_scales) == held)


def attention(
    library: Library,
    qkv: Float[Array, "tokens fused"],
    pool: Sequence[Array],
    *,
    cos: Float[Array, "tokens pairs"] | None,
    sin: Float[Array, "tokens pairs"] | None,
    slopes: Float[Array, "heads"] | None,
    sinks: Float[Array, "heads"] | None,
    positions: Int[Array, "tokens"],
    token_pages: Int[Array, "tokens"],
    query_starts: Int[Array, "sequences+1"],
    page_table: Int[Array, "sequences max_pages"],
    heads: int,
    kv_heads: int,
    head_size: int,
    scale: float,
    window: int | None,
    soft_cap: float | None,
) -> tuple[Float[Array, "tokens heads*head"], list[Array]]:
    """The result and the pool, updated in place. `pool` is keys and values, and then their scales if they have any."""
    keys = pool[0]
    parts = keys.shape[1] * keys.shape[2] // (kv_heads * head_size)  # each page of the arrays may be several of ours
    inputs = [qkv, *map(optional, (cos, sin, slopes, sinks)), positions, token_pages, query_starts, page_table]
    results = [floats(len(qkv), heads * head_size), *(jax.ShapeDtypeStruct(part.shape, part.dtype) for part in pool)]
    pool_aliases = {len(inputs) + index: 1 + index for index in range(len(pool))}
    call = jax.ffi.ffi_call(library.target("attention"), results, input_output_aliases=pool_aliases)
    attended, *updated_pool = call(
        *inputs,
        *pool,
        format=np.int32(cache_type_of(pool).number),
        kv_heads=np.int32(kv_heads),
        head_size=np.int32(head_size),
        value_width=np.int32(head_size + -head_size % library.panel_width),
        scale_heads=np.int32(keys.shape[1] // parts),
        scale=np.float32(scale),
        window=np.int32(window or 0),
        soft_cap=np.float32(soft_cap or 0),
    )
    return attended, updated_pool
