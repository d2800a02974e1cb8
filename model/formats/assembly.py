"""Making matrices from the codes and scales that other tools wrote, on the host and with no rounding."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, Shaped, UInt8

from pallasite.model.formats.catalog import FP8_BLOCKS, GROUP_SIZES, INTEGER_BITS, NF4, SCALE_TYPES, integer_format
from pallasite.model.formats.matrix import Matrix, MixedMatrix, Part
from pallasite.model.formats.weight_format import FP8, INT8, MXFP4, NVFP4, RUN, WeightFormat

Codes = Shaped[np.ndarray, "*experts outputs inputs"]  # one for each weight
ByGroup = Shaped[np.ndarray, "*experts outputs groups"]


class UnheldScheme(ValueError):
    """No format holds these weights exactly. The reader that catches it knows the tensor's name."""


def integer_matrix(codes: Codes, scales: ByGroup, zeros: ByGroup | None, bits: int, group_size: int | None) -> Matrix:
    """The weights `scale * (code - zero)`, from unsigned codes. With no `zeros`, each is `2 ** (bits - 1)`.

    A `group_size` of None is a whole row.
    """
    if bits not in INTEGER_BITS:
        raise UnheldScheme(f"its codes have {bits} bits, but only {INTEGER_BITS} can be held")
    if scales.dtype.name not in SCALE_TYPES:
        raise UnheldScheme(f"its scales are {scales.dtype.name}, but must be one of {', '.join(SCALE_TYPES)}")
    if zeros is not None and not 0 <= zeros.min() <= zeros.max() <= 255:
        raise UnheldScheme(f"its zero points run from {zeros.min()} to {zeros.max()}, but must fit in a byte")
    if bits == 8:
        codes, zeros = _signed(codes), None if zeros is None else _signed(zeros)
        if zeros is None and scales.shape[-1] == 1:
            return Matrix(codes, scales.astype(np.float32), None, INT8, codes.shape)
    format = integer_format(bits, _held_group(group_size, scales, GROUP_SIZES), scales.dtype.name, zeros is not None)
    by_group = {"scales": scales} if zeros is None else {"scales": scales, "zeros": zeros}
    return _assemble(format, codes, by_group, group_size)


def fp8_matrix(codes: Codes, scales: ByGroup, group_size: int | None = None) -> Matrix:
    """The weights `scale * code`, from e4m3 codes. A scale that several rows share is repeated for each."""
    codes, scales = codes.view(jnp.float8_e4m3fn), scales.astype(np.float32)
    if scales.shape[-1] == 1:
        return Matrix(codes, np.broadcast_to(scales, (*codes.shape[:-1], 1)).copy(), None, FP8, codes.shape)
    format = FP8_BLOCKS.divided(_held_group(group_size, scales, (32, 64, 128)))
    return _assemble(format, codes, {"scales": scales}, group_size)


def nf4_matrix(codes: Codes, scales: ByGroup, group_size: int = 64) -> Matrix:
    format = NF4.divided(_held_group(group_size, scales, (32, 64)))
    return _assemble(format, codes, {"scales": scales}, group_size)


def mxfp4_matrix(codes: Codes, exponents: ByGroup) -> Matrix:
    """From e2m1 codes, and an e8m0 byte for every 32."""
    return _assemble(MXFP4, codes, {"scales": exponents.view(np.uint8)}, MXFP4.group_size)


def nvfp4_matrix(codes: Codes, scales: ByGroup, factor: Float[np.ndarray, "..."] | float) -> Matrix:
    """From e2m1 codes, an e4m3 scale for every 16, and a factor that broadcasts to `[*experts, outputs, 1]`."""
    factors = np.broadcast_to(np.asarray(factor, np.float32), (*codes.shape[:-1], 1)).copy()
    return _assemble(NVFP4, codes, {"scales": scales.view(np.uint8)}, NVFP4.group_size, block_scales=factors)


def reordered(matrix: Matrix, order: Int[np.ndarray, "*experts inputs"]) -> Matrix:
    """The matrix whose input `order[j]` has the weights of `matrix`'s column j."""
    if (order == np.arange(matrix.shape[-1])).all():
        return matrix
    return MixedMatrix.of_parts([Part(matrix, order.astype(np.int32))])


def fuse(matrices: Sequence[Matrix]) -> Matrix:
    """One matrix with the outputs of all, in turn. Neighbours that are alike share their arrays."""
    parts = [part for matrix in matrices for part in parts_of(matrix)]
    runs = [list(run) for _, run in groupby(parts, _kind)]
    return of_parts([Part(_concatenate([part.matrix for part in run]), run[0].order) for run in runs])


def stack_experts(experts: Sequence[Matrix]) -> Matrix:
    """One matrix with a leading axis of experts."""
    layouts = {tuple((part.matrix.format.name, part.matrix.shape) for part in parts_of(expert)) for expert in experts}
    if len(layouts) > 1:
        raise UnheldScheme("its experts differ in format, but those of one layer must be alike")

    def stack(parts: Sequence[Part]) -> Part:
        first = parts[0].matrix
        arrays = {name: np.stack([part.matrix.arrays[name] for part in parts]) for name in first.arrays}
        matrix = Matrix.from_arrays(arrays, first.format, first.shape[-1])
        if all(part.order is None for part in parts):
            return Part(matrix)
        unchanged = np.arange(first.shape[-1], dtype=np.int32)
        return Part(matrix, np.stack([unchanged if part.order is None else part.order for part in parts]))

    return of_parts([stack(parts) for parts in zip(*map(parts_of, experts), strict=True)])


def parts_of(matrix: Matrix) -> tuple[Part, ...]:
    return matrix.parts if isinstance(matrix, MixedMatrix) else (Part(matrix),)


def of_parts(parts: Sequence[Part]) -> Matrix:
    """The inverse of `parts_of`."""
    return parts[0].matrix if len(parts) == 1 and parts[0].order is None else MixedMatrix.of_parts(parts)


def join_planes(codes: UInt8[np.ndarray, "*rows inputs"], format: WeightFormat) -> UInt8[np.ndarray, "*rows bytes"]:
    """The inverse of `decoding.split_planes`, for whole runs."""
    # Numpy is quick only along a long axis, so each word of four codes gets one, which goes through all the runs.
    words = np.ascontiguousarray(codes, np.uint8).reshape(-1, RUN).view(np.uint32).T.copy()
    packed = np.zeros((format.code_bits, words.shape[1]), np.uint32)
    low_bits = 0
    for bits in format.planes:
        fields = (words >> low_bits & (2**bits - 1) * 0x01010101).reshape(8 // bits, bits, -1)
        for index, field in enumerate(fields):
            packed[low_bits : low_bits + bits] |= field << index * bits
        low_bits += bits
    return packed.T.copy().view(np.uint8).reshape(*codes.shape[:-1], -1)


def _held_group(group_size: int | None, scales: ByGroup, held: Sequence[int]) -> int:
    """The largest of the `held` sizes that parts no group."""
    if group_size is None or scales.shape[-1] == 1:
        return max(held)
    if (size := math.gcd(group_size, max(held))) not in held:
        raise UnheldScheme(f"its groups have {group_size} inputs, but must have a multiple of {min(held)}")
    return size


def _assemble(
    format: WeightFormat, codes: Codes, by_group: dict[str, ByGroup], group_size: int | None, **others: np.ndarray
) -> Matrix:
    *rows, inputs = codes.shape
    layout, groups = format.row_arrays(inputs), -(-inputs // (group_size or inputs))
    starts = np.arange(format.group_count(inputs)) * (format.group_size or inputs)
    stored_group = np.minimum(starts // (group_size or inputs), groups - 1)
    arrays = dict(others)
    for name, array in by_group.items():
        if array.shape != (*rows, groups):
            raise UnheldScheme(f"its {name} have the shape {array.shape}, but its codes call for {(*rows, groups)}")
        arrays[name] = array.take(stored_group, -1).astype(layout[name].dtype, copy=False)
    if padding := -inputs % format.stride:
        codes = np.pad(codes, [(0, 0)] * len(rows) + [(0, padding)])
    arrays["codes"] = join_planes(codes, format) if format.planes else codes
    return Matrix.from_arrays(arrays, format, inputs)


def _signed(unsigned: np.ndarray) -> np.ndarray:
    return (unsigned.astype(np.uint8, copy=False) ^ 128).view(np.int8)


def _kind(part: Part) -> tuple[WeightFormat, bytes | None]:
    return part.matrix.format, None if part.order is None else part.order.tobytes()


def _concatenate(matrices: Sequence[Matrix]) -> Matrix:
    first = matrices[0]
    if len(matrices) == 1:
        return first
    arrays: Any = jax.tree.map(lambda *arrays: np.concatenate(arrays, -2), *(matrix.arrays for matrix in matrices))
    return Matrix.from_arrays(arrays, first.format, first.shape[-1])
