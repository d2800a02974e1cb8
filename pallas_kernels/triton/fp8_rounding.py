"""Rounding each row of activations to e4m3, in the order that packed fp8 weights have their inputs."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, UInt16

from pallasite.pallas_kernels.tiles import Target
from pallasite.pallas_kernels.triton import access
from pallasite.pallas_kernels.triton.access import Ref, below
from pallasite.pallas_kernels.weight_layout import CHUNK

LARGEST_FP8 = 448
SMALLEST_PEAK = 1e-30  # so that a row of zeros is not divided by zero
FIELD = CHUNK // 2


def to_fp8(x: Float[Array, "*shape"], peak: Float[Array, "*#shape"]) -> Float[Array, "*shape"]:
    """Scaled so that `peak` becomes the largest code."""
    return (x * (LARGEST_FP8 / peak)).astype(jnp.float8_e4m3fn)


@partial(jax.jit, static_argnames="target")
def round_to_words(
    x: Float[Array, "rows inputs"], *, target: Target
) -> tuple[UInt16[Array, "rows inputs//2"], Float[Array, "rows"]]:
    """Words of two codes, as in `weight_layout.py`, and a scale for each row. The inputs must be whole chunks."""
    rows, chunks = len(x), x.shape[1] // CHUNK
    padded_chunks = pl.next_power_of_2(chunks)

    def kernel(x_ref: Ref, words_ref: Ref, scales_ref: Ref) -> None:
        [row], chunk, lane = access.block_index(target, 1), jnp.arange(padded_chunks)[:, None], jnp.arange(FIELD)[None]
        inside = below(chunk, chunks, padded_chunks)
        fields = [access.load(x_ref, (row, chunk * CHUNK + start + lane), inside) for start in (0, FIELD)]
        low, high = (field.astype(jnp.float32) for field in fields)
        peak = jnp.maximum(jnp.maximum(jnp.abs(low), jnp.abs(high)).max(1).max(), SMALLEST_PEAK)

        def codes(field: Float[Array, "chunks lanes"]) -> UInt16[Array, "chunks lanes"]:
            return lax.bitcast_convert_type(to_fp8(field, peak), jnp.uint8).astype(jnp.uint16)

        access.store(words_ref, (row, chunk * FIELD + lane), codes(low) | codes(high) << 8, inside)
        access.store(scales_ref, (row,), peak / LARGEST_FP8)

    out = [jax.ShapeDtypeStruct((rows, chunks * FIELD), jnp.uint16), jax.ShapeDtypeStruct((rows,), jnp.float32)]
    warps = min(max(padded_chunks // 8, 1), 16)
    words, scales = access.launch(kernel, "round_to_fp8", (rows,), out, target, warps)(x)
    return words, scales
