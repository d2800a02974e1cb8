"""Rounding to MXFP4 and NVFP4. Each group tries a few scales, and keeps the one with the least squared error."""

import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from pallasite.model.formats.decoding import decode_scales
from pallasite.model.formats.rounding import fp8_bits, join_nibbles, reciprocal
from pallasite.model.formats.weight_format import E2M1, RUN, WeightFormat

LARGEST_LEVEL = max(E2M1)
LARGEST_E4M3 = 448
REACHES = (4.0, 5.0, 5.5, 6.0, 6.5)  # NVFP4 tries a group's largest weight at each of these levels


def round_to_fp4(rows: Float[Array, "rows padded_inputs"], format: WeightFormat) -> dict[str, Array]:
    """The arrays of the plain layout, by name."""
    assert format.group_size, f"{format} has no groups"
    groups = rows.reshape(len(rows), -1, format.group_size)
    largest = jnp.abs(groups).max(-1)
    if format.block:
        factors = largest.max(-1, keepdims=True) / (min(REACHES) * LARGEST_E4M3)
        wanted = largest * reciprocal(factors) / jnp.array(REACHES)[:, None, None]
        candidates = fp8_bits(jnp.minimum(wanted, LARGEST_E4M3))
    else:
        factors = jnp.ones((len(rows), 1))
        # The largest weight lies between 4 and 8 times the first, and so may be clipped; it always fits the second.
        exponents = (largest.view(jnp.int32) >> 23) - jnp.array([2, 1])[:, None, None]
        candidates = jnp.maximum(exponents, 1).astype(jnp.uint8)

    steps = (decode_scales(candidates, format) * factors)[..., None]
    misses = _nearest_size(jnp.abs(groups) * reciprocal(steps)) * steps - jnp.abs(groups)
    best = jnp.square(misses * reciprocal(largest)[..., None]).sum(-1).argmin(0)
    scales = jnp.take_along_axis(candidates, best[None], 0)[0]

    codes = _codes(groups * reciprocal(decode_scales(scales, format) * factors)[..., None])
    arrays = {"codes": join_nibbles(codes.reshape(-1, RUN).T).T, "scales": scales}
    return arrays | {"block_scales": factors} if format.block else arrays


def _nearest_size(sizes: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    spacing = jnp.where(sizes < 2, 0.5, jnp.where(sizes < 4, 1.0, 2.0))
    return jnp.minimum(jnp.round(sizes / spacing) * spacing, LARGEST_LEVEL)


def _codes(levels: Float[Array, "*shape"]) -> UInt8[Array, "*shape"]:
    size = _nearest_size(jnp.abs(levels))
    index = jnp.where(size <= 2, 2 * size, jnp.minimum(size + 2, 7))
    return (index + 8 * (levels < 0)).astype(jnp.uint8)
