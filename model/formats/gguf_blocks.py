"""From the blocks of GGUF's types to matrices with the very same weights."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8

from pallasite.model.formats import catalog
from pallasite.model.formats.assembly import join_planes
from pallasite.model.formats.matrix import Matrix
from pallasite.model.formats.weight_format import BFLOAT16, FLOAT16, FLOAT32, MXFP4, NVFP4, WeightFormat

CHUNK_BYTES = 256 << 10  # of a file are converted at a time, within the processor's cache

Blocks = UInt8[np.ndarray, "blocks bytes"]
Arrays = dict[str, np.ndarray]  # by the names of `Matrix`'s arrays, each with a row for each block


class _Conversion(NamedTuple):
    format: WeightFormat
    convert: Callable[[Blocks], Arrays]


def format_of(type_name: str) -> WeightFormat:
    """The format that holds a GGUF type, such as "Q4_K". One that has no conversion here is held in float32."""
    return _CONVERSIONS[type_name].format if type_name in _CONVERSIONS else _FLOATS.get(type_name, FLOAT32)


def matrix_from_blocks(data: UInt8[np.ndarray, "*experts outputs row_bytes"], type_name: str) -> Matrix:
    """Raises `NotImplementedError` for a type that the `gguf` package cannot decode either."""
    import gguf

    if type_name in _FLOATS:
        return Matrix.of(data.view(_FLOATS[type_name].item_type))
    if type_name not in _CONVERSIONS:
        return Matrix.of(_decoded(data, type_name))
    format, convert = _CONVERSIONS[type_name]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    *leading, row_bytes = data.shape
    rows, inputs = np.asarray(data).reshape(-1, row_bytes), row_bytes // block_bytes * block_size
    # A factor that the blocks do not hold stays one.
    arrays = {
        name: (np.ones if name == "block_scales" else np.empty)((len(rows), row.length), row.dtype)
        for name, row in format.row_arrays(inputs).items()
    }
    step = max(1, CHUNK_BYTES // row_bytes)
    for start in range(0, len(rows), step):
        chunk = np.ascontiguousarray(rows[start : start + step])
        for name, array in convert(chunk.reshape(-1, block_bytes)).items():
            arrays[name][start : start + step] = array.reshape(len(chunk), -1)
    return Matrix.from_arrays({name: array.reshape(*leading, -1) for name, array in arrays.items()}, format, inputs)


def _decoded(data: UInt8[np.ndarray, "*rows bytes"], type_name: str) -> np.ndarray:
    import gguf

    return gguf.dequantize(data, gguf.GGMLQuantizationType[type_name])


def _take(blocks: Blocks, start: int, stop: int, dtype: type = np.uint8) -> np.ndarray:
    """Some bytes of each block. They are copied as one item, since numpy is slow along a short axis."""
    return blocks[:, start:stop].view(f"V{stop - start}").copy().view(dtype)


def _half(blocks: Blocks, start: int) -> np.ndarray:
    return _take(blocks, start, start + 2, np.float16)


def _fields(packed: Blocks, bits: int, stretch: int) -> UInt8[np.ndarray, "blocks fields"]:
    """A byte for each bit field: those of the first `stretch` bytes, lowest fields first, then those of the next."""
    fields = [(packed >> shift & 2**bits - 1).view(f"V{stretch}") for shift in range(0, 8, bits)]
    return np.stack(fields, -1).view(np.uint8).reshape(len(packed), -1)


# ---- Blocks of 32 inputs, whose 4-bit codes are packed as ours are.


def _q8_0(blocks: Blocks) -> Arrays:
    return {"scales": _half(blocks, 0), "codes": _take(blocks, 2, 34, np.int8)}


def _q4_0(blocks: Blocks) -> Arrays:
    return {"scales": _half(blocks, 0), "codes": _take(blocks, 2, 18)}


def _q4_1(blocks: Blocks) -> Arrays:
    return {"scales": _half(blocks, 0), "zeros": -_half(blocks, 2), "codes": _take(blocks, 4, 20)}


def _five_bit_codes(blocks: Blocks, start: int) -> np.ndarray:
    high = np.unpackbits(_take(blocks, start, start + 4).ravel(), bitorder="little").reshape(len(blocks), -1)
    return join_planes(_fields(_take(blocks, start + 4, start + 20), 4, 16) | high * 16, catalog.Q5_0)


def _q5_0(blocks: Blocks) -> Arrays:
    return {"scales": _half(blocks, 0), "codes": _five_bit_codes(blocks, 2)}


def _q5_1(blocks: Blocks) -> Arrays:
    return {"scales": _half(blocks, 0), "zeros": -_half(blocks, 2), "codes": _five_bit_codes(blocks, 4)}


def _mxfp4(blocks: Blocks) -> Arrays:
    return {"scales": blocks[:, 0], "codes": _take(blocks, 1, 17)}


def _nvfp4(blocks: Blocks) -> Arrays:
    scales = blocks[:, :4] & 127
    return {"scales": scales * (scales != 127), "codes": join_planes(_fields(_take(blocks, 4, 36), 4, 8), NVFP4)}


# ---- Blocks of 256 inputs, with small integers for the scales of their groups.


def _q2_k(blocks: Blocks) -> Arrays:
    both = _take(blocks, 0, 16)
    codes = join_planes(_fields(_take(blocks, 16, 80), 2, 32), catalog.Q2_K)
    factors = {"block_scales": _half(blocks, 80), "block_zeros": _half(blocks, 82)}
    return {"codes": codes, "scales": both & 15, "zeros": both >> 4, **factors}


def _q3_k(blocks: Blocks) -> Arrays:
    codes = _fields(_take(blocks, 32, 96), 2, 32) | _fields(_take(blocks, 0, 32), 1, 32) * 4
    scales = _fields(_take(blocks, 96, 104), 4, 8) | _fields(_take(blocks, 104, 108), 2, 4) * 16
    return {
        "codes": join_planes(codes, catalog.Q3_K),
        "scales": scales.view(np.int8) - 32,
        "block_scales": _half(blocks, 108),
    }


def _scales_and_minimums(blocks: Blocks) -> Arrays:
    """Of Q4_K and Q5_K. The last four groups keep their top two bits above the six bits of the first four."""
    scales, minimums, last_nibbles = _take(blocks, 4, 16, np.uint32).T

    def of_eight_groups(first: np.ndarray, nibbles: np.ndarray) -> np.ndarray:
        return np.stack([first & 0x3F3F3F3F, nibbles & 0x0F0F0F0F | first >> 2 & 0x30303030], -1).view(np.uint8)

    return {
        "scales": of_eight_groups(scales, last_nibbles),
        "zeros": of_eight_groups(minimums, last_nibbles >> 4),
        "block_scales": _half(blocks, 0),
        "block_zeros": _half(blocks, 2),
    }


def _q4_k(blocks: Blocks) -> Arrays:
    """32 bytes hold one group in their low halves and the next in their high ones, so two nibbles trade places."""
    pairs = _take(blocks, 16, 144).reshape(-1, 32)
    first, second = _take(pairs, 0, 16, np.uint64), _take(pairs, 16, 32, np.uint64)
    traded = (first >> 4 ^ second) & 0x0F0F0F0F0F0F0F0F
    codes = np.stack([(first ^ traded << 4).view("V16"), (second ^ traded).view("V16")], -1)
    return {"codes": codes.view(np.uint8), **_scales_and_minimums(blocks)}


def _q5_k(blocks: Blocks) -> Arrays:
    codes = _fields(_take(blocks, 48, 176), 4, 32) | _fields(_take(blocks, 16, 48), 1, 32) * 16
    return {"codes": join_planes(codes, catalog.Q5_K), **_scales_and_minimums(blocks)}


def _q6_k(blocks: Blocks) -> Arrays:
    codes = _fields(_take(blocks, 0, 128), 4, 64) | _fields(_take(blocks, 128, 192), 2, 32) * 16
    return {
        "codes": join_planes(codes, catalog.Q6_K),
        "scales": _take(blocks, 192, 208, np.int8),
        "block_scales": _half(blocks, 208),
    }


def _iq4_xs(blocks: Blocks) -> Arrays:
    scales = _fields(_take(blocks, 4, 8), 4, 1) | _fields(_take(blocks, 2, 4), 2, 1) * 16
    return {"codes": _take(blocks, 8, 136), "scales": scales.view(np.int8) - 32, "block_scales": _half(blocks, 0)}


# ---- Types whose codes are found from the weights that the `gguf` package decodes.

_TERNARY = catalog.integer_format(2, 128, "float16", has_zeros=False)


def _ternary(blocks: Blocks, type_name: str) -> Arrays:
    scales = _half(blocks, blocks.shape[1] - 2)
    steps = _decoded(blocks, type_name) / np.where(scales == 0, 1, scales)
    # TQ2_0 has room for a fourth value, 2, which ternary weights never take.
    codes = (steps.clip(-1, 1) + _TERNARY.center).astype(np.uint8)
    return {"codes": join_planes(codes, _TERNARY), "scales": scales.repeat(2, -1)}


def _from_grid(
    blocks: Blocks, type_name: str, format: WeightFormat, read_scales: Callable[[Blocks], np.ndarray]
) -> Arrays:
    """A group's scale is an odd number, of which the block holds all but the last bit."""
    factors = _iq1_m_factors(blocks) if type_name == "IQ1_M" else _half(blocks, 0)
    halves = read_scales(blocks).astype(np.int8)
    scales = (2 * halves + 1).repeat(format.group_count(256) // halves.shape[1], -1)
    units = np.where(factors == 0, 1, factors).astype(np.float32) * scales
    levels = _decoded(blocks, type_name).reshape(*scales.shape, -1) / units[..., None]
    codes = np.searchsorted(np.array(format.levels, np.float32), levels).astype(np.uint8)
    return {"codes": join_planes(codes.reshape(len(blocks), -1), format), "scales": scales, "block_scales": factors}


def _iq1_m_factors(blocks: Blocks) -> np.ndarray:
    """The float16 is spread over the top nibbles of four words."""
    nibbles = _take(blocks, 48, 56, np.uint16) >> 12
    return (nibbles << np.arange(0, 16, 4, dtype=np.uint16)).sum(-1, np.uint16, keepdims=True).view(np.float16)


def _iq1_m_scales(blocks: Blocks) -> np.ndarray:
    return (_take(blocks, 48, 56, np.uint16)[..., None] >> np.arange(0, 12, 3) & 7).reshape(len(blocks), -1)


_GRIDS: dict[str, tuple[WeightFormat, Callable[[Blocks], np.ndarray]]] = {
    "IQ1_S": (catalog.IQ1, lambda blocks: blocks[:, 35::2] >> 4 & 7),
    "IQ1_M": (catalog.IQ1, _iq1_m_scales),
    "IQ2_XXS": (catalog.IQ2, lambda blocks: blocks[:, 9::8] >> 4),
    "IQ2_XS": (catalog.IQ2, lambda blocks: _fields(blocks[:, -8:], 4, 1)),
    "IQ2_S": (catalog.IQ2, lambda blocks: _fields(blocks[:, -8:], 4, 1)),
    "IQ3_XXS": (catalog.IQ3_XXS, lambda blocks: blocks[:, 69::4] >> 4),
    "IQ3_S": (catalog.IQ3_S, lambda blocks: _fields(blocks[:, -4:], 4, 1)),
}
_FLOATS = {"F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}
_CONVERSIONS = {
    "Q8_0": _Conversion(catalog.Q8_0, _q8_0),
    "Q4_0": _Conversion(catalog.Q4_0, _q4_0),
    "Q4_1": _Conversion(catalog.Q4_1, _q4_1),
    "Q5_0": _Conversion(catalog.Q5_0, _q5_0),
    "Q5_1": _Conversion(catalog.Q5_1, _q5_1),
    "Q2_K": _Conversion(catalog.Q2_K, _q2_k),
    "Q3_K": _Conversion(catalog.Q3_K, _q3_k),
    "Q4_K": _Conversion(catalog.Q4_K, _q4_k),
    "Q5_K": _Conversion(catalog.Q5_K, _q5_k),
    "Q6_K": _Conversion(catalog.Q6_K, _q6_k),
    "IQ4_NL": _Conversion(catalog.IQ4_NL, _q4_0),
    "IQ4_XS": _Conversion(catalog.IQ4_XS, _iq4_xs),
    "MXFP4": _Conversion(MXFP4, _mxfp4),
    "NVFP4": _Conversion(NVFP4, _nvfp4),
    **{name: _Conversion(_TERNARY, partial(_ternary, type_name=name)) for name in ("TQ1_0", "TQ2_0")},
    **{
        name: _Conversion(format, partial(_from_grid, type_name=name, format=format, read_scales=read_scales))
        for name, (format, read_scales) in _GRIDS.items()
    },
}
