"""The kernel of latent.h."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from pallasite.cpu_kernels.calls.attention import cache_type_of
from pallasite.cpu_kernels.calls.buffers import floats
from pallasite.cpu_kernels.library import Library

WEIGHT_TYPES = {"float32": 0, "bfloat16": 1, "float16": 2}  # the numbers of latent.h's `FloatType`


def latent_attention(
    library: Library,
    queries: Float[Array, "tokens heads*(key+rotary)"],
    latents: Float[Array, "tokens rank"],
    rotary_keys: Float[Array, "tokens rotary"],
    up: Float[Array, "heads*(key+value) rank"],
    pool: Sequence[Array],
    *,
    cos: Float[Array, "tokens half_rotary"],
    sin: Float[Array, "tokens half_rotary"],
    positions: Int[Array, "tokens"],
    token_pages: Int[Array, "tokens"],
    query_starts: Int[Array, "sequences+1"],
    page_table: Int[Array, "sequences max_pages"],
    heads: int,
    value_size: int,
    scale: float,
    interleaved: bool,
    shifts: Float[Array, "heads tokens rank"] | None = None,
) -> tuple[Float[Array, "tokens heads*value"], list[Array]]:
    """The result and the pool, updated in place. `pool` is rotary keys and latents, and then any scales of theirs.

    With `shifts`, the pool is followed by what each head attended to in the latents' space, in their shape.
    """
    inputs = [queries, latents, rotary_keys, up, cos, sin, positions, token_pages, query_starts, page_table]
    kernel = "latent_attention" if shifts is None else "shifted_latent_attention"
    cache_type = cache_type_of(pool)
    pool = pool if shifts is None else [*pool, shifts]
    pool_shapes = [jax.ShapeDtypeStruct(part.shape, part.dtype) for part in pool]
    results = [floats(len(queries), heads * value_size), *pool_shapes]
    pool_aliases = {len(inputs) + index: 1 + index for index in range(len(pool))}
    call = jax.ffi.ffi_call(library.target(kernel), results, input_output_aliases=pool_aliases)
    attended, *updated_pool = call(
        *inputs,
        *pool,
        heads=np.int32(heads),
        scale=np.float32(scale),
        interleaved=np.bool_(interleaved),
        weight_type=np.int32(WEIGHT_TYPES[up.dtype.name]),
        format=np.int32(cache_type.number),
        may_round=np.bool_(library.may_round_inputs),
    )
    return attended, updated_pool
