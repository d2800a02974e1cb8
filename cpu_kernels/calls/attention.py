"""The kernels of attention.h."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from pallasite.cpu_kernels.builds import BFLOAT16_BUILDS, INSTRUCTION_SETS, INTEGER_CACHE_BUILDS, INTEGER_LATENT_BUILDS
from pallasite.cpu_kernels.calls.buffers import floats, optional
from pallasite.cpu_kernels.library import Library

PAGE_SIZE = 32


class CacheType(NamedTuple):
    number: int  # in attention.h's `CacheType`
    held_as: type  # XLA sees only the bits of the narrow floats
    builds: Sequence[str] = INSTRUCTION_SETS  # that take it; bfloat16 and int16 need heads of whole panels
    has_scales: bool = False


CACHE_TYPES = {
    "float32": CacheType(number=0, held_as=np.float32),
    "bfloat16": CacheType(number=1, held_as=np.int16, builds=BFLOAT16_BUILDS),
    "float16": CacheType(number=2, held_as=np.uint16),
    "int8": CacheType(number=3, held_as=np.int8, has_scales=True),
    "int16": CacheType(number=4, held_as=np.int16, builds=INTEGER_CACHE_BUILDS),
    "fp8": CacheType(number=5, held_as=np.uint8, has_scales=True),
    "scaled_int16": CacheType(number=6, held_as=np.int16, builds=INTEGER_LATENT_BUILDS, has_scales=True),  # of latents
}


def cache_type_of(library: Library, pool: Sequence[Array]) -> CacheType:
    keys, _, *scales = pool
    taken = (each for each in CACHE_TYPES.values() if library.instruction_set in each.builds)
    return next(each for each in taken if each.held_as == keys.dtype and each.has_scales == bool(scales))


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
        format=np.int32(cache_type_of(library, pool).number),
        kv_heads=np.int32(kv_heads),
        head_size=np.int32(head_size),
        value_width=np.int32(head_size + -head_size % library.panel_width),
        scale_heads=np.int32(keys.shape[1] // parts),
        scale=np.float32(scale),
        window=np.int32(window or 0),
        soft_cap=np.float32(soft_cap or 0),
    )
    return attended, updated_pool
