"""llm-compressor's checkpoints. One may mix several schemes, so each matrix's own tensors say which it has."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from pallasite.model.checkpoints.quantized.floats import EXPONENT_TYPES, fp8_format, read_block, unpack_fp8
from pallasite.model.checkpoints.quantized.packed import (
    SCALE_TYPES,
    Method,
    Packed,
    Parts,
    by_group_index,
    check_shape,
    group_size_of,
    integer_format,
    split_fields,
    stem_before,
    word_count,
)
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.formats.assembly import UnheldScheme, integer_matrix, mxfp4_matrix, nvfp4_matrix
from pallasite.model.formats.matrix import Matrix
from pallasite.model.formats.weight_format import MXFP4, NVFP4, WeightFormat

FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
Schemes = Sequence[CheckpointConfig]  # the "weights" of each of the config's groups


def compressed_tensors(settings: CheckpointConfig) -> Method:
    settings.section("sparsity_config").require("format", "dense")
    settings.require("transform_config", {})  # rotations, which would have to be applied to the activations too
    groups = settings.section("config_groups")
    for section in (settings, *map(groups.section, groups.values)):
        section.require("format", *FORMATS)
    schemes = [scheme for name in groups.values if (scheme := groups.section(name).section("weights")).values]
    if not schemes:
        settings.refuse("config_groups", "none of them quantizes weights; name the original model")
    return Method(stem_before(".weight_scale"), partial(_unpack, schemes=schemes), _usual_format(schemes[0]))


def _usual_format(scheme: CheckpointConfig) -> WeightFormat:
    bits, size = scheme.size("num_bits", 8), scheme.get("group_size", 0)
    if scheme.get("type", "int") == "int":
        return integer_format(bits, size if 0 < size < 2**20 else None, "bfloat16", not scheme.get("symmetric", True))
    if bits == 4:
        return NVFP4 if size == NVFP4.group_size else MXFP4
    block = read_block(scheme, "block_structure")
    return fp8_format(block[1] if block else None)


def _unpack(parts: Parts, schemes: Schemes) -> Packed:
    codes = parts.find(".weight_packed") or parts.take(".weight", "I8", "F8_E4M3")
    if codes.dtype == "U8":
        return _unpack_fp4(parts)
    if codes.dtype != "F8_E4M3":
        return _unpack_integers(parts, schemes)
    blocks = [block for scheme in schemes if (block := read_block(scheme, "block_structure"))]
    return unpack_fp8(parts, blocks[0] if blocks else (), ending=".weight")


def _unpack_integers(parts: Parts, schemes: Schemes) -> Packed:
    """Packed codes and zero points are unsigned; unpacked ones are signed."""
    is_packed = parts.find(".weight_packed") is not None
    stored = parts.take(".weight_packed", "I32", axes=2) if is_packed else parts.take(".weight", "I8", axes=2)
    outputs, inputs = stored.shape
    bits = 8
    if is_packed:
        inputs = int(parts.take(".weight_shape", "I32", "I64", axes=1).array()[-1])
        stated = [scheme.size("num_bits", 8) for scheme in schemes]
        bits = next((each for each in stated if word_count(inputs, each) == stored.shape[1]), stated[0])
        check_shape(stored, (outputs, word_count(inputs, bits)))
    scales, zero_points = parts.take(".weight_scale", *SCALE_TYPES), parts.find(".weight_zero_point")
    group_index = parts.find(".weight_g_idx")
    groups = scales.shape[1] if len(scales.shape) == 2 else 1
    if scales.shape not in ((), (1,), (1, 1)):
        check_shape(scales, (outputs, groups))
    if zero_points:
        has_packed_zeros = zero_points.dtype == "I32" and is_packed
        check_shape(zero_points, (word_count(outputs, bits), groups) if has_packed_zeros else scales.shape)
    if group_index:
        check_shape(group_index, (inputs,))
    size = group_size_of(inputs, groups, *(scheme.get("group_size", 0) for scheme in schemes))

    def unsigned(signed: np.ndarray) -> np.ndarray:
        return signed.astype(np.int8, copy=False).view(np.uint8) + np.uint8(2 ** (bits - 1))

    def read_zeros() -> np.ndarray | None:
        if not zero_points:
            return None
        if has_packed_zeros:
            return split_fields(zero_points.array().T, bits)[:, :outputs].T
        return np.broadcast_to(unsigned(zero_points.array()), (outputs, groups))

    def read() -> Matrix:
        codes = split_fields(stored.array(), bits)[:, :inputs] if is_packed else unsigned(stored.array())
        by_group = np.broadcast_to(scales.array(), (outputs, groups)), read_zeros()
        group_of_input = group_index.array() if group_index else None
        if group_of_input is not None and (group_of_input == -1).all():  # it was never set
            group_of_input = None
        return by_group_index(codes, group_of_input, size, lambda codes: integer_matrix(codes, *by_group, bits, size))

    format = integer_format(bits, size if groups > 1 else None, SCALE_TYPES[scales.dtype], zero_points is not None)
    return Packed((outputs, inputs), format, read, is_reordered=group_index is not None)


def _unpack_fp4(parts: Parts) -> Packed:
    pairs = parts.take(".weight_packed", "U8", axes=2)
    scales = parts.take(".weight_scale", "F8_E4M3", *EXPONENT_TYPES)
    shape = pairs.shape[0], 2 * pairs.shape[1]
    format = MXFP4 if scales.dtype in EXPONENT_TYPES else NVFP4
    check_shape(scales, (shape[0], -(-shape[1] // (format.group_size or 1))))
    if format == MXFP4:
        return Packed(shape, format, lambda: mxfp4_matrix(split_fields(pairs.array(), 4), scales.array()))
    divisor = parts.take(".weight_global_scale", "F32")
    if divisor.shape not in ((), (1,)):
        raise UnheldScheme(f"{divisor.key} has the shape {divisor.shape}, but must be one number")
    return Packed(
        shape, format, lambda: nvfp4_matrix(split_fields(pairs.array(), 4), scales.array(), 1 / divisor.array())
    )
