"""GPTQ and AWQ: unsigned codes in 32-bit words, with a scale and a zero point for each group of inputs."""

from functools import partial

import numpy as np
from jaxtyping import Int32, UInt8

from pallasite.model.checkpoints.quantized.packed import (
    SCALE_TYPES,
    WORD_BITS,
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
from pallasite.model.formats.assembly import integer_matrix
from pallasite.model.formats.matrix import Matrix
from pallasite.model.formats.weight_format import WeightFormat

AWQ_FIELDS = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # the field of a word that holds each of eight outputs


def gptq(settings: CheckpointConfig) -> Method:
    name = "checkpoint_format" if settings.has("checkpoint_format") else "format"
    settings.require(name, "gptq", "gptq_v2")
    settings.require("is_marlin_format", False)
    return _gptq(settings, zero_shift=int(settings.get(name, "gptq") == "gptq"))


def awq(settings: CheckpointConfig) -> Method:
    if settings.get("version", "gemm").lower() != "gemm":
        settings.refuse("version", "Pallasite reads AWQ's usual layout, gemm")
    settings.require("bits", 4)
    return Method(stem_before(".qweight"), partial(_unpack_awq, settings=settings), _usual_format(settings, True))


def auto_round(settings: CheckpointConfig) -> Method:
    """It names the layout that it borrows."""
    settings.require("data_type", "int")
    packing = settings.get("packing_format", settings.get("backend", "auto_round:auto_gptq"))
    if "awq" in packing:
        return awq(settings)
    return _gptq(settings, zero_shift=int("gptq" in packing and "gptqmodel" not in packing))


def _gptq(settings: CheckpointConfig, zero_shift: int) -> Method:
    """The first version of the format stores each zero point less one."""
    unpack = partial(_unpack_gptq, settings=settings, zero_shift=zero_shift)
    return Method(stem_before(".qweight"), unpack, _usual_format(settings, not settings.get("sym", True)))


def _usual_format(settings: CheckpointConfig, has_zeros: bool) -> WeightFormat:
    size = settings.get("group_size", 128)
    return integer_format(settings.size("bits", 4), size if 0 < size < 2**20 else None, "float16", has_zeros)


def _unpack_gptq(parts: Parts, settings: CheckpointConfig, zero_shift: int) -> Packed:
    """The codes are packed along the inputs, and the zero points along the outputs."""
    words, zero_words = parts.take(".qweight", "I32", axes=2), parts.take(".qzeros", "I32", axes=2)
    scales, group_index = parts.take(".scales", *SCALE_TYPES, axes=2), parts.find(".g_idx")
    groups, outputs = scales.shape
    bits = max(1, zero_words.shape[1] * WORD_BITS // outputs)
    inputs = words.shape[0] * WORD_BITS // bits
    check_shape(words, (word_count(inputs, bits), outputs))
    check_shape(zero_words, (groups, word_count(outputs, bits)))
    if group_index:
        check_shape(group_index, (inputs,))
    size, is_symmetric = group_size_of(inputs, groups, settings.get("group_size", -1)), settings.get("sym", True)

    def read() -> Matrix:
        zeros = split_fields(zero_words.array(), bits)[:, :outputs].T + np.uint8(zero_shift) & 2**bits - 1
        is_centered = is_symmetric and (zeros == 2 ** (bits - 1)).all()
        by_group = scales.array().T, None if is_centered else zeros
        codes = split_fields(words.array().T, bits)[:, :inputs]
        group_of_input = group_index.array() if group_index else None
        return by_group_index(codes, group_of_input, size, lambda codes: integer_matrix(codes, *by_group, bits, size))

    format = integer_format(bits, size if groups > 1 else None, SCALE_TYPES[scales.dtype], not is_symmetric)
    return Packed((outputs, inputs), format, read, is_reordered=settings.get("desc_act", False) and groups > 1)


def _unpack_awq(parts: Parts, settings: CheckpointConfig) -> Packed:
    """Both the codes and the zero points are packed along the outputs."""
    words, zero_words = parts.take(".qweight", "I32", axes=2), parts.take(".qzeros", "I32", axes=2)
    scales = parts.take(".scales", *SCALE_TYPES, axes=2)
    inputs, groups, outputs = words.shape[0], scales.shape[0], words.shape[1] * len(AWQ_FIELDS)
    check_shape(scales, (groups, outputs))
    check_shape(zero_words, (groups, words.shape[1]))
    size = group_size_of(inputs, groups, settings.get("group_size", -1))

    def read() -> Matrix:
        return integer_matrix(_awq_rows(words.array()), scales.array().T, _awq_rows(zero_words.array()), 4, size)

    format = integer_format(4, size if groups > 1 else None, SCALE_TYPES[scales.dtype], has_zeros=True)
    return Packed((outputs, inputs), format, read)


def _awq_rows(words: Int32[np.ndarray, "columns words"]) -> UInt8[np.ndarray, "outputs columns"]:
    by_word = np.ascontiguousarray(words.T)
    fields = [(by_word >> 4 * int(field)).astype(np.uint8) & 15 for field in AWQ_FIELDS]
    return np.stack(fields, 1).reshape(-1, len(words))
