"""How a kernel turns the words of `weight_layout.py` into 16-bit floats: in PTX, and in a plain equivalent."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, UInt16, UInt32

from pallasite.pallas_kernels.conversions import fp8_to_float
from pallasite.pallas_kernels.weight_layout import Format

# Decoded weights come out this many times too small, since no 16-bit float is large enough to undo a subnormal.
SHRINK = {"bfloat16": 2.0**6, "float16": 2.0**9, "float32": 1.0}


def group_grid(
    scale_pair: UInt32[Array, "outputs"], zero_quad: UInt32[Array, "outputs"], field: int, format: Format, dtype: Any
) -> tuple[Float[Array, "outputs"], Float[Array, "outputs"]]:
    """The offset and the factor that `decode` wants for one group of each output."""
    shrink = SHRINK[jnp.dtype(dtype).name]
    scale = lax.bitcast_convert_type((scale_pair >> 16 * (field % 2)).astype(jnp.uint16), jnp.float16)
    # In the mantissa of 2**23, a byte is a float without a conversion, which is slow.
    biased = lax.bitcast_convert_type((zero_quad >> 8 * field) & 255 | 0x4B000000, jnp.float32)
    offset = (2.0**23 - biased) * (format.offset.step / shrink)
    return offset.astype(dtype), (scale.astype(jnp.float32) * shrink).astype(dtype)


def decode(
    words: UInt16[Array, "outputs lanes"], grid: tuple[Array, ...], field: int, format: Format, dtype: Any
) -> Float[Array, "outputs lanes"]:
    """One field as floats: the weights of a group, or the codes over `SHRINK` where a row's scale comes later."""
    shrink = SHRINK[jnp.dtype(dtype).name]
    codes = (words.astype(jnp.int32) >> format.code_bits * field) & (2**format.code_bits - 1)
    match format.code_type:
        case "float8_e4m3fn":
            return (fp8_to_float(codes) / shrink).astype(dtype)
        case "int8":
            return ((codes - 128).astype(jnp.float32) / shrink).astype(dtype)
        case "uint4":
            offset, factor = (part.astype(jnp.float32) for part in grid)
            return ((codes.astype(jnp.float32) / shrink + offset) * factor).astype(dtype)
    raise NotImplementedError(f"the GPU kernels cannot decode weights in {format.name}")


def decode_ptx(field: int, format: Format, dtype: Any) -> str:
    """`decode` of two words ($1) at once, given pairs of offsets ($2) and factors ($3) where the format has groups.

    A masked code, read as a float, is a subnormal proportional to it. One fused multiply-add makes it normal and
    removes the zero point, exactly, where a conversion instruction would run at an eighth of the rate.
    """
    write = {"uint4": _uint4_ptx, "int8": _int8_ptx, "float8_e4m3fn": _fp8_ptx}[format.code_type]
    instructions = " ".join(f"{instruction};" for instruction in write(field, jnp.dtype(dtype).name))
    return f"{{ .reg .b32 t, a, b; {instructions} }}"


_FMA = {"bfloat16": "fma.rn.bf16x2", "float16": "fma.rn.f16x2"}
_LARGEST_POWER = {"bfloat16": 2.0**127, "float16": 2.0**15}


def _uint4_ptx(field: int, dtype: str) -> list[str]:
    byte, nibble = divmod(field, 2)
    return [
        f"shr.u32 t, $1, {byte * 8}",
        f"and.b32 t, t, {hex(0x000F000F << nibble * 4)}",
        f"mov.b32 a, {_pair(_LARGEST_POWER[dtype] / 16**nibble, dtype)}",
        f"{_FMA[dtype]} t, t, a, $2",
        f"mov.b32 b, {_pair(-0.0, dtype)}",
        f"{_FMA[dtype]} $0, t, $3, b",
    ]


def _int8_ptx(field: int, dtype: str) -> list[str]:
    zero_extended = ("0x4240", "0x4341")[field]
    return [
        f"prmt.b32 t, $1, 0, {zero_extended}",
        f"mov.b32 a, {_pair(_LARGEST_POWER[dtype], dtype)}",
        f"mov.b32 b, {_pair(-128 / SHRINK[dtype], dtype)}",
        f"{_FMA[dtype]} $0, t, a, b",
    ]


def _fp8_ptx(field: int, dtype: str) -> list[str]:
    """Each byte is sign-extended, and then its exponent and mantissa are slid under those of the wider float."""
    sign_extended = ("0xa280", "0xb391")[field]
    shift, mask, factor = (4, 0x87F087F0, 2.0**114) if dtype == "bfloat16" else (7, 0xBF80BF80, 0.5)
    return [
        f"prmt.b32 t, $1, 0, {sign_extended}",
        f"shl.b32 t, t, {shift}",
        f"and.b32 t, t, {hex(mask)}",
        f"mov.b32 a, {_pair(factor, dtype)}",
        f"mov.b32 b, {_pair(-0.0, dtype)}",
        f"{_FMA[dtype]} $0, t, a, b",
    ]


def _pair(value: float, dtype: str) -> str:
    """The bits of a register that holds `value` twice."""
    return hex(int(jnp.dtype(dtype).type(value).view("uint16")) * 0x10001)
