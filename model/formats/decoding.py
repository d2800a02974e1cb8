"""From a format's codes to its weights, in plain XLA. Every kernel's own decoding is tested against this one."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped, UInt8

from pallasite.model.formats.weight_format import WeightFormat


def decode_rows(
    codes: Shaped[Array, "*rows items"],
    scales: Float[Array, "*rows groups"],
    zeros: Shaped[Array, "*rows groups"] | None,
    format: WeightFormat,
) -> Float[Array, "*rows padded_inputs"]:
    """The float32 weights of quantized rows in the plain layout."""
    if not format.group_size:
        return decode(codes, scales, zeros, format)
    groups = codes.reshape(*scales.shape, -1)
    if format.codes_per_item == 2:
        groups = split_nibbles(groups)
    weights = decode(groups, scales[..., None], None if zeros is None else zeros[..., None], format)
    return weights.reshape(*codes.shape[:-1], -1)


def decode(codes: Shaped[Array, "*shape"], scales: Array, zeros: Array | None, format: WeightFormat) -> Array:
    """The float32 weight of each code. Scales and zero points broadcast against the codes."""
    steps = codes.astype(jnp.float32)
    if format.offset and zeros is not None:
        steps = steps - zeros.astype(jnp.float32) * format.offset.step
    return steps * scales.astype(jnp.float32)


def split_nibbles(pairs: UInt8[Array, "*groups half_group"]) -> UInt8[Array, "*groups group"]:
    """The low halves of a group's bytes are the first half of its codes, and the high halves are the second."""
    halves = (pairs[..., None, :] >> jnp.array([[0], [4]], jnp.uint8)) & 15
    return halves.reshape(*pairs.shape[:-1], -1)
