"""Number conversions that Pallas, or an older GPU, has no instruction for."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Shaped, UInt8


def fp8_to_float(bits: Shaped[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The value of e4m3 bytes, by integer arithmetic: GPUs before Ada have no instruction for it."""
    wide = bits.astype(jnp.int32)
    half = lax.bitcast_convert_type(((wide & 128) << 8 | (wide & 127) << 7).astype(jnp.uint16), jnp.float16)
    return half.astype(jnp.float32) * 256


def float_to_fp8(x: Float[Array, "*shape"]) -> UInt8[Array, "*shape"]:
    """The nearest e4m3 bytes to float32 values that lie within its range."""
    bits = lax.bitcast_convert_type(jnp.abs(x), jnp.int32)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    magnitude = jnp.where(jnp.abs(x) < 2.0**-6, round_to_int(jnp.abs(x) * 512), normal)
    return jnp.where(x < 0, magnitude | 128, magnitude).astype(jnp.uint8)


def round_to_int(x: Float[Array, "*shape"]) -> Shaped[Array, "*shape"]:
    """Round small float32 values half to even. Pallas has no `round` on Triton."""
    return lax.bitcast_convert_type(x + 1.5 * 2.0**23, jnp.int32) - 0x4B400000
