"""The formats that hold other tools' weights exactly, and every format by its name."""

from itertools import product

from pallasite.model.formats.weight_format import (
    DIVIDED,
    FORMATS,
    Block,
    Minimum,
    WeightFormat,
    ZeroPoint,
)

INTEGER_BITS = (2, 3, 4, 8)
GROUP_SIZES = (16, 32, 64, 128)  # a larger group repeats its scale
SCALE_TYPES = ("float16", "bfloat16", "float32")


def integer_format(bits: int, group_size: int, scale_type: str, has_zeros: bool) -> WeightFormat:
    """The format of AWQ, GPTQ and compressed-tensors. Without zero points, the middle code stands for zero."""
    name = f"int{bits}_g{group_size}_{scale_type}" + "_zeros" * has_zeros
    if bits == 8:
        return WeightFormat(name, "int8", scale_type, group_size, ZeroPoint("int8", 1) if has_zeros else None)
    if has_zeros:
        return WeightFormat(name, f"uint{bits}", scale_type, group_size, ZeroPoint("uint8", 1))
    return WeightFormat(name, f"uint{bits}", scale_type, group_size, center=2 ** (bits - 1))


def _mirrored(*sizes: float) -> tuple[float, ...]:
    """Sixteen levels in rising order: these sizes with both signs, and the largest again where any are left."""
    levels = (*(-size for size in reversed(sizes)), *sizes)
    return levels + levels[-1:] * (16 - len(levels))


FP8_BLOCKS = WeightFormat("fp8_g128", "float8_e4m3fn", "float32", group_size=128)

_NORMAL_QUANTILES = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
NF4 = WeightFormat("nf4", "uint4", "float32", group_size=64, levels=_NORMAL_QUANTILES)

# GGUF's types. Where a file packs scales into 4 or 6 bits, these give each a byte.
_SUPER_BLOCK = Block("float16", 256)
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
Q8_0 = WeightFormat("q8_0", "int8", "float16", 32)
Q4_0 = WeightFormat("q4_0", "uint4", "float16", 32, center=8)
Q5_0 = WeightFormat("q5_0", "uint5", "float16", 32, center=16)
Q4_1 = WeightFormat("q4_1", "uint4", "float16", 32, Minimum("float16"))
Q5_1 = WeightFormat("q5_1", "uint5", "float16", 32, Minimum("float16"))
Q2_K = WeightFormat("q2_k", "uint2", "uint8", 16, Minimum("uint8"), block=_SUPER_BLOCK)
Q3_K = WeightFormat("q3_k", "uint3", "int8", 16, center=4, block=_SUPER_BLOCK)
Q4_K = WeightFormat("q4_k", "uint4", "uint8", 32, Minimum("uint8"), block=_SUPER_BLOCK)
Q5_K = WeightFormat("q5_k", "uint5", "uint8", 32, Minimum("uint8"), block=_SUPER_BLOCK)
Q6_K = WeightFormat("q6_k", "uint6", "int8", 16, center=32, block=_SUPER_BLOCK)
IQ4_NL = WeightFormat("iq4_nl", "uint4", "float16", 32, levels=_IQ4_LEVELS)
IQ4_XS = WeightFormat("iq4_xs", "uint4", "int8", 32, levels=_IQ4_LEVELS, block=_SUPER_BLOCK)
# These types pick several weights at once from a grid, whose entries take at most 16 values.
IQ1 = WeightFormat("iq1", "uint4", "int8", 16, levels=_mirrored(1 / 8, 7 / 8, 9 / 8), block=_SUPER_BLOCK)
IQ2 = WeightFormat("iq2", "uint4", "int8", 16, levels=_mirrored(1, 25 / 8, 43 / 8), block=_SUPER_BLOCK)
IQ3_XXS = WeightFormat("iq3_xxs", "uint4", "int8", 32, levels=_mirrored(*range(1, 15, 2), 15.5), block=_SUPER_BLOCK)
IQ3_S = WeightFormat("iq3_s", "uint4", "int8", 32, levels=_mirrored(*range(1, 17, 2)), block=_SUPER_BLOCK)
GGUF_FORMATS = (Q8_0, Q4_0, Q5_0, Q4_1, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, IQ1, IQ2, IQ3_XXS, IQ3_S)

_INTEGER_FORMATS = [integer_format(*kind) for kind in product(INTEGER_BITS, GROUP_SIZES, SCALE_TYPES, (False, True))]
_BY_NAME = FORMATS | {format.name: format for format in (NF4, FP8_BLOCKS, *GGUF_FORMATS, *_INTEGER_FORMATS)}


def format_named(name: str) -> WeightFormat:
    """Raises `KeyError` for a name that this release does not know."""
    whole, _, stride = name.partition(DIVIDED)
    return _BY_NAME[whole].divided(int(stride)) if stride.isdigit() else _BY_NAME[name]
