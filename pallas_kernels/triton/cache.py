"""One launch that rotates queries and keys, and writes keys and values to their pages in place."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallasite.pallas_kernels.conversions import float_to_fp8, round_to_int
from pallasite.pallas_kernels.tiles import Target
from pallasite.pallas_kernels.triton import access
from pallasite.pallas_kernels.triton.access import Ref, below, both

Pool = tuple[Array, Array, Array | None, Array | None]  # keys, values, and the scales of each if they are 8-bit


@partial(jax.jit, static_argnames=("heads", "dtype", "target"))
def rotate_and_write(
    qkv: Float[Array, "parts tokens fused"],
    rotation: tuple[Float[Array, "tokens pairs"], Float[Array, "tokens pairs"]] | None,
    pool: Pool,
    positions: Int[Array, "tokens"],
    token_pages: Int[Array, "tokens"],
    *,
    heads: int,
    dtype: Any,
    target: Target,
) -> tuple[Float[Array, "tokens kv_heads padded_group head"], Pool]:
    """Also returns the rotated queries, each group padded with junk to the 8 rows that a TMA copy moves.

    If `qkv` holds only the queries, the pool stays as it is.
    """
    tokens, (_, kv_heads, page_size, head_size) = qkv.shape[1], pool[0].shape
    fused_heads, half = qkv.shape[2] // head_size, head_size // 2
    pairs = half if rotation is None else rotation[0].shape[1]
    group, tile, lanes = heads // kv_heads, min(pl.next_power_of_2(tokens), 16), pl.next_power_of_2(half)

    def kernel(_: Any, qkv_ref: Ref, angles: Any, positions_ref: Ref, pages_ref: Ref, out: Any, queries: Ref) -> None:
        keys, values, key_scales, value_scales = (*out, None, None)[:4]
        token_tile, head = access.block_index(target, 2)
        token = (token_tile * tile + jnp.arange(tile))[:, None]
        lane, exists = jnp.arange(lanes)[None], below(token, tokens, tile)
        inside = both(exists, below(lane, half, lanes))
        # A lane holds two elements: a pair that turns together, or one from each half of those that stay.
        elements = [lane, half + lane]
        if pairs < half:
            elements = [jnp.where(lane < pairs, lane, pairs + lane), jnp.where(lane < pairs, pairs + lane, half + lane)]
        low, high = (access.load_total(qkv_ref, (token, head * head_size + element), inside) for element in elements)
        page = access.load(pages_ref, (token,), exists)
        slot = access.load(positions_ref, (token,), exists) & (page_size - 1)
        live = page >= 0 if exists is None else exists & (page >= 0)
        turned = [low, high]
        if angles is not None:
            cos, sin = (access.load(ref, (token, lane), both(exists, below(lane, pairs, lanes))) for ref in angles)
            cos = jnp.where(lane < pairs, cos, 1.0)  # and a masked sine is zero
            turned = [low * cos - high * sin, high * cos + low * sin]

        def write(codes_ref: Ref, scales_ref: Ref, kv_head: Array, halves: list[Array]) -> None:
            # Padding aims at a page past the pool: it is masked on a GPU, and dropped by the interpreter.
            index = (jnp.where(live, page, codes_ref.shape[0]), kv_head, slot)
            if scales_ref is not None:
                halves, scales = _encode(halves, codes_ref.dtype)
                access.store(scales_ref, index, scales, live)
            for element, part in zip(elements, halves, strict=True):
                access.store(codes_ref, (*index, element), part, both(live, inside))

        @pl.when(head < heads)
        def store_query() -> None:
            for element, part in zip(elements, turned, strict=True):
                access.store(queries, (token, lax.div(head, group), lax.rem(head, group), element), part, inside)

        pl.when((head >= heads) & (head < heads + kv_heads))(lambda: write(keys, key_scales, head - heads, turned))
        pl.when(head >= heads + kv_heads)(lambda: write(values, value_scales, head - heads - kv_heads, [low, high]))

    arrays = [array for array in pool if array is not None]
    queries = jax.ShapeDtypeStruct((tokens, kv_heads, pl.cdiv(group, 8) * 8, head_size), dtype)
    out = ([jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays], queries)
    grid, aliases = (pl.cdiv(tokens, tile), fused_heads), {i: i for i in range(len(arrays))}
    call = access.launch(kernel, "rotate_and_write", grid, out, target, min(tile, 4), aliases=aliases)
    written, rotated = call(arrays, qkv, rotation, positions, token_pages)
    key_scales, value_scales = written[2:] or (None, None)
    return rotated, (written[0], written[1], key_scales, value_scales)


def _encode(halves: list[Float[Array, "tokens lanes"]], dtype: Any) -> tuple[list[Array], Float[Array, "tokens 1"]]:
    largest = 127.0 if dtype == jnp.int8 else 448.0
    scales = jnp.maximum(jnp.abs(halves[0]), jnp.abs(halves[1])).max(1)[:, None] / largest
    scaled = [jnp.clip(part / jnp.where(scales == 0, 1.0, scales), -largest, largest) for part in halves]
    if dtype == jnp.int8:
        return [round_to_int(part) for part in scaled], scales
    return [lax.bitcast_convert_type(float_to_fp8(part), dtype) for part in scaled], scales
