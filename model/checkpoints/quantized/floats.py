"""Small floats with scales: FP8 by tensor, row or block, and gpt-oss's MXFP4."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from pallasite.model.checkpoints.quantized.packed import (
    SCALE_TYPES,
    Method,
    Packed,
    Parts,
    check_shape,
    group_size_of,
    split_fields,
    stem_before,
)
from pallasite.model.checkpoints.safetensors_files import FileTensor
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.formats.assembly import UnheldScheme, fp8_matrix, mxfp4_matrix
from pallasite.model.formats.matrix import Matrix
from pallasite.model.formats.weight_format import MXFP4, WeightFormat

EXPONENT_TYPES = ("U8", "F8_E8M0")  # scales that are powers of two
EXPONENT_BIAS = 127


def fp8(settings: CheckpointConfig) -> Method:
    block = read_block(settings, "weight_block_size")

    def stem_of(tensor: FileTensor) -> str | None:
        return tensor.key if tensor.dtype in ("F8_E4M3", "F8_E5M2") else None

    return Method(stem_of, partial(unpack_fp8, block=block), fp8_format(block[1] if block else None), weight_ending="")


def mxfp4(settings: CheckpointConfig) -> Method:
    return Method(stem_before("_blocks"), _unpack_mxfp4, MXFP4, weight_ending="")


def read_block(settings: CheckpointConfig, name: str) -> Sequence[int]:
    block = settings.get(name, list[int]())
    if len(block) not in (0, 2) or not all(type(side) is int and 0 < side < 2**20 for side in block):
        settings.refuse(name, "it must be two positive whole numbers")
    return block


def fp8_format(group_size: int | None) -> WeightFormat:
    groups = 2 if group_size else 1
    return fp8_matrix(np.zeros((1, groups * (group_size or 1)), np.uint8), np.ones((1, groups)), group_size).format


def unpack_fp8(parts: Parts, block: Sequence[int], ending: str = "") -> Packed:
    """Despite its name, `weight_scale_inv` multiplies the codes, as `weight_scale` does."""
    codes = parts.take(ending, "F8_E4M3")
    scale_ending = f"{ending}_scale_inv" if parts.find(f"{ending}_scale_inv") else f"{ending}_scale"
    scales = parts.take(scale_ending, *SCALE_TYPES, *EXPONENT_TYPES)
    if len(codes.shape) < 2 or scales.shape[: len(codes.shape) - 2] != codes.shape[:-2]:
        raise UnheldScheme(f"its scales have the shape {scales.shape}, which does not fit {codes.shape}")
    *experts, outputs, inputs = codes.shape
    row_groups, groups = (*scales.shape[len(experts) :], 1, 1)[:2]
    if math.prod(scales.shape) != math.prod(experts) * row_groups * groups:
        raise UnheldScheme(f"its scales have the shape {scales.shape}, which does not fit {codes.shape}")
    height, size = group_size_of(outputs, row_groups, *block[:1]), group_size_of(inputs, groups, *block[1:])

    def read() -> Matrix:
        grid = scales.array().reshape(*experts, row_groups, groups)
        if scales.dtype in EXPONENT_TYPES:
            grid = np.ldexp(np.float32(1), grid.astype(np.int32) - EXPONENT_BIAS)
        return fp8_matrix(codes.array(), grid.take(np.arange(outputs) // height, -2), size)

    return Packed(codes.shape, fp8_format(size if groups > 1 else None), read)


def _unpack_mxfp4(parts: Parts) -> Packed:
    blocks, exponents = parts.take("_blocks", "U8", axes=4), parts.take("_scales", *EXPONENT_TYPES, axes=3)
    check_shape(blocks, (*exponents.shape, 16))
    *rows, groups = exponents.shape

    def read() -> Matrix:
        return mxfp4_matrix(split_fields(blocks.array().reshape(*rows, -1), 4), exponents.array())

    return Packed((*rows, groups * 32), MXFP4, read)
