"""From a format's codes to its weights, in plain XLA. Every kernel's own decoding is tested against this one."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Shaped, UInt8

from pallasite.model.formats.weight_format import RUN, Minimum, WeightFormat, ZeroPoint


def decode_rows(arrays: Mapping[str, Array], format: WeightFormat) -> Float[Array, "*rows padded_inputs"]:
    """The float32 weights of quantized rows in the plain layout, whose arrays have the names of `Matrix`'s."""
    codes = split_planes(arrays["codes"], format) if format.planes else arrays["codes"]
    scales = _times_block(decode_scales(arrays["scales"], format), arrays.get("block_scales"))
    zeros = _times_block(arrays["zeros"], arrays.get("block_zeros")) if format.offset else None
    if not format.group_size:
        return decode(codes, scales, zeros, format)
    groups = codes.reshape(*scales.shape, -1)
    return decode(groups, scales[..., None], None if zeros is None else zeros[..., None], format).reshape(codes.shape)


def decode(codes: Shaped[Array, "*shape"], scales: Array, zeros: Array | None, format: WeightFormat) -> Array:
    """The float32 weight of each code. Scales and offsets broadcast against the codes."""
    levels = jnp.array(format.levels, jnp.float32)[codes] if format.levels else codes.astype(jnp.float32)
    steps = levels - format.center
    if isinstance(format.offset, ZeroPoint) and zeros is not None:
        steps = steps - zeros.astype(jnp.float32) * format.offset.step
    weights = steps * scales.astype(jnp.float32)
    if isinstance(format.offset, Minimum) and zeros is not None:
        return weights - zeros.astype(jnp.float32)
    return weights


def decode_scales(scales: Shaped[Array, "*shape"], format: WeightFormat) -> Float[Array, "*shape"]:
    if format.scale_type == "e8m0":  # the smallest, 2**-127, becomes zero, as XLA's subnormal numbers do
        return lax.bitcast_convert_type(scales.astype(jnp.uint32) << 23, jnp.float32)
    if format.scale_type == "e4m3":
        return scales.view(jnp.float8_e4m3fn).astype(jnp.float32)
    return scales.astype(jnp.float32)


def split_planes(packed: UInt8[Array, "*rows bytes"], format: WeightFormat) -> UInt8[Array, "*rows padded_inputs"]:
    """One code a byte.

    A run of 32 codes holds its planes one after another. Field f of a plane's bytes is the f-th stretch of the run, so
    a plane of 4 bits has codes j and j + 16 in its byte j.
    """
    runs = packed.reshape(*packed.shape[:-1], -1, RUN * format.code_bits // 8)
    codes, low_bits = jnp.uint8(0), 0
    for bits in format.planes:
        plane = runs[..., RUN * low_bits // 8 : RUN * (low_bits + bits) // 8]
        fields = (plane[..., None, :] >> jnp.arange(0, 8, bits, dtype=jnp.uint8)[:, None]) & (2**bits - 1)
        codes |= fields.reshape(*packed.shape[:-1], -1) << low_bits
        low_bits += bits
    return codes


def _times_block(by_group: Shaped[Array, "*rows groups"], factors: Float[Array, "*rows blocks"] | None) -> Array:
    if factors is None:
        return by_group
    blocks = by_group.astype(jnp.float32).reshape(*factors.shape, -1)
    return (blocks * factors.astype(jnp.float32)[..., None]).reshape(by_group.shape)
