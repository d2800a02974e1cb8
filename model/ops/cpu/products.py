"""Matrices in the panels that the native kernels stream, and products with them."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped, UInt8

from pallasite.cpu_kernels import fields, panels
from pallasite.cpu_kernels.builds import FIXED_POINT_BUILDS
from pallasite.cpu_kernels.calls import bfloat16_matrix, rowwise
from pallasite.cpu_kernels.calls import products as kernels
from pallasite.cpu_kernels.library import Library
from pallasite.model.formats.catalog import GROUP_SIZES, NF4
from pallasite.model.formats.matrix import AnyMatrix, Matrix, PackedMatrix, as_packed
from pallasite.model.formats.weight_format import BFLOAT16, FP8, MIXED, Minimum, WeightFormat, ZeroPoint
from pallasite.model.ops import mixed
from pallasite.model.ops.batch import Batch, ExpertBatch
from pallasite.model.ops.reference import Activation

# Rounding the inputs of a narrow matrix saves little time, and in a router or a gate it would change choices.
MOST_OUTPUTS_UNROUNDED = 512
LEAST_TOP_FP8_CODE = 16  # of a row, for fixed point, which then moves no weight by a thousandth of the row's largest
NF4_LEVEL_STEP = 1 / 112  # of the steps in which its levels fit in a byte, this one rounds them least


def pack(library: Library, matrix: Matrix, arena: panels.Arena) -> PackedMatrix:
    if matrix.format == MIXED:
        return mixed.pack(matrix, partial(pack, library, arena=arena))
    packed = arena.take(_packed_shape(library, matrix))
    if matrix.format == BFLOAT16:
        bfloat16_matrix.pack(library, np.asarray(matrix.values), _may_round(library, matrix), into=packed)
    else:
        layout = _panel_layout(library, matrix)
        arrays = {name: np.asarray(array) for name, array in matrix.arrays.items()}
        if padding := layout.parts["codes"].items - matrix.codes.shape[-1]:
            arrays["codes"] = np.pad(arrays["codes"], [(0, 0)] * (len(matrix.shape) - 1) + [(0, padding)])
        if "suits_fixed_point" in layout.parts:
            arrays["suits_fixed_point"] = _suits_fixed_point(arrays["codes"], arrays["scales"])
        layout.pack(arrays, into=packed)
        if len(matrix.format.planes) > 1:
            fields.arrange(layout.words(packed.reshape(-1, layout.panel_bytes), "codes"), matrix.format.planes)
    return PackedMatrix(jax.device_put(packed, may_alias=True), matrix.format, matrix.shape)


def unpack(library: Library, matrix: PackedMatrix) -> Matrix:
    if matrix.format == MIXED:
        return mixed.unpack(matrix, lambda part: unpack(library, as_packed(part)))
    if matrix.format == BFLOAT16:
        return Matrix.of(bfloat16_matrix.unpack(library, np.ascontiguousarray(matrix.packed), matrix.shape))
    arrays = _panel_layout(library, matrix).unpack(np.asarray(matrix.packed), outputs=matrix.shape[-2])
    return _plain_matrix(arrays, matrix)


def packed_bytes(library: Library, matrix: Matrix) -> int:
    if matrix.format == MIXED:
        return mixed.packed_bytes(matrix, partial(packed_bytes, library))
    return math.prod(_packed_shape(library, matrix))


def share_read(library: Library, matrix: Matrix) -> float:
    return bfloat16_matrix.share_read(library, _may_round(library, matrix)) if matrix.format == BFLOAT16 else 1.0


def lookup(library: Library, matrix: PackedMatrix, ids: Int[Array, "tokens"]) -> Float[Array, "tokens inputs"]:
    if matrix.format == MIXED:
        return mixed.lookup(matrix, ids, lambda part, ids: lookup(library, as_packed(part), ids))
    if matrix.format == BFLOAT16:
        return bfloat16_matrix.rows(library, matrix.packed, matrix.shape, ids)
    arrays = _panel_layout(library, matrix).rows(matrix.packed, ids)
    return _plain_matrix(arrays, matrix).dequantize(jnp.float32)


def linear(
    library: Library,
    x: Float[Array, "tokens inputs"],
    matrix: PackedMatrix,
    batch: Batch,
    bias: Float[Array, "outputs"] | None,
    activation: Activation | None = None,
) -> Float[Array, "tokens _outputs"]:
    outputs, _ = matrix.shape
    if activation and not _activates_as_it_stores(library, matrix, activation):
        y = linear(library, x, matrix, batch, bias)
        return rowwise.activate(library, y, batch.live_rows, activation.function, activation.gated)
    if matrix.format == MIXED:
        return mixed.product(x, matrix, lambda x, part: linear(library, x, as_packed(part), batch, None), bias)
    format = _kernel_format(library, matrix)
    function, gated = (activation.function, activation.gated) if activation else (None, False)
    return kernels.matmul(library, x, batch.live_rows, matrix.packed, bias, format, outputs, function, gated)


def _activates_as_it_stores(library: Library, matrix: PackedMatrix, activation: Activation) -> bool:
    outputs, _ = matrix.shape
    has_whole_halves = outputs % (2 * library.panel_width) == 0
    return matrix.format != MIXED and (has_whole_halves or not activation.gated)


def grouped_linear(
    library: Library, x: Float[Array, "rows inputs"], matrices: PackedMatrix, batch: ExpertBatch
) -> Float[Array, "rows outputs"]:
    if matrices.format == MIXED:
        by_part: Any = partial(grouped_linear, library, batch=batch)
        return mixed.product(x, matrices, by_part, group_sizes=batch.group_sizes)
    _, outputs, _ = matrices.shape
    format = _kernel_format(library, matrices)
    return kernels.grouped_matmul(library, x, batch.group_sizes, matrices.packed, format, outputs)


def _kernel(format: WeightFormat) -> kernels.Kernel:
    if format.name in kernels.KERNELS_OF_ONE_FORMAT:
        return kernels.KERNELS_OF_ONE_FORMAT[format.name]
    has_plain_zeros = not isinstance(format.offset, ZeroPoint) or format.offset.step == 1
    if format.group_size in GROUP_SIZES and has_plain_zeros:
        if format.has_integer_codes and not format.levels:
            return kernels.SCALED_INTEGERS
        if format.code_type == "uint4" and format.level_step and not format.offset:
            return kernels.SCALED_INTEGER_LEVELS
        if format.group_size >= kernels.INPUT_GROUP and not format.offset:
            if format.code_type == "uint4":
                return kernels.SCALED_FLOAT_LEVELS
            if format.code_type == FP8.code_type and format.scale_type == "float32" and not format.block:
                return kernels.SCALED_FP8
    raise NotImplementedError(f"the native CPU kernels cannot multiply weights in {format}; set kernels='xla'")


def _kernel_format(library: Library, matrix: PackedMatrix) -> kernels.KernelFormat:
    format, layout = matrix.format, _panel_layout(library, matrix)
    kernel, step, may_round = _kernel(format), format.level_step or 1, _may_round(library, matrix)
    levels = tuple(level / step for level in format.levels or range(16))
    if format.levels == NF4.levels and may_round:
        kernel, step = kernels.SCALED_INTEGER_LEVELS, NF4_LEVEL_STEP
        levels = tuple(round(level / step) for level in levels)
    code_bits, center = _bits_and_center(levels) if format.levels else (format.code_bits, format.center)
    scheme = kernels.Scheme(
        zeros_at=layout.start("zeros"),
        block_scales_at=layout.start("block_scales"),
        block_zeros_at=layout.start("block_zeros"),
        codes_at=layout.start("codes"),
        code_bits=code_bits,
        center=center,
        group_size=format.group_size or kernels.WHOLE_ROW,
        block_size=(format.block and format.block.size) or kernels.WHOLE_ROW,
        scale_type=kernels.NUMBER_TYPES.index(format.scale_type),
        zero_type=kernels.NUMBER_TYPES.index(format.offset.dtype if format.offset else None),
        block_type=kernels.NUMBER_TYPES.index(format.block.dtype if format.block else None),
        zeros_are_minimums=isinstance(format.offset, Minimum),
        step=float(step),
    )
    return kernels.KernelFormat(kernel, scheme, levels, may_round)


def _bits_and_center(levels: tuple[float, ...]) -> tuple[int, int]:
    """Without VNNI, x86 multiplies fewer bits faster."""
    largest = max(map(abs, levels))
    return next(((bits, 2 ** (bits - 1)) for bits in (5, 6) if largest < 2 ** (bits - 1)), (8, 0))


def _may_round(library: Library, matrix: AnyMatrix) -> bool:
    return library.may_round_inputs and matrix.shape[-2] > MOST_OUTPUTS_UNROUNDED


def _suits_fixed_point(
    codes: Shaped[np.ndarray, "*experts outputs inputs"], scales: Float[np.ndarray, "*experts outputs groups"]
) -> UInt8[np.ndarray, "*experts outputs 1"]:
    """Whether each row reaches the large fp8 codes of its largest scale. Where rows share a scale, one may not."""
    groups = codes.reshape(*scales.shape, -1)
    # Bits are far faster to compare than fp8. As unsigned, the largest negative code wins; as signed, the positive one.
    top_bits = np.maximum(groups.view(np.uint8).max(-1) & 0x7F, groups.view(np.int8).max(-1))
    top_codes = top_bits.astype(np.uint8).view(codes.dtype).astype(np.float32)
    used_scales = np.abs(scales) * (top_codes > 0)
    suits = ((top_codes * used_scales).max(-1) >= LEAST_TOP_FP8_CODE * used_scales.max(-1)).all(-1)
    return np.broadcast_to(suits[..., None, None], (*codes.shape[:-1], 1)).astype(np.uint8)


def _packed_shape(library: Library, matrix: Matrix) -> tuple[int, ...]:
    *experts, outputs, _ = matrix.shape
    directory_bytes = panels.CACHE_LINE if matrix.format == BFLOAT16 else 0  # for each panel; see matmul.h
    panel_bytes = _panel_layout(library, matrix).panel_bytes + directory_bytes
    return *experts, math.ceil(outputs / library.panel_width), panel_bytes


def _panel_layout(library: Library, matrix: AnyMatrix) -> panels.Layout:
    """The format's own arrays, with the codes last and padded to whole groups of inputs."""
    inputs = matrix.shape[-1]
    arrays = matrix.format.row_arrays(inputs + -inputs % kernels.INPUT_GROUP)
    codes = arrays.pop("codes")
    parts = {name: panels.Part(row.dtype, row.length, word=row.dtype.itemsize) for name, row in arrays.items()}
    if matrix.format.code_type == FP8.code_type and library.instruction_set in FIXED_POINT_BUILDS:
        # matmul_fixed_point_blocks.h looks for it right behind the scales.
        parts["suits_fixed_point"] = panels.Part(np.uint8, 1, word=1)
    parts["codes"] = panels.Part(codes.dtype, codes.length, word=_kernel(matrix.format).word_bytes)
    return panels.Layout(parts, library.panel_width)


def _plain_matrix(arrays: dict[str, Any], matrix: PackedMatrix) -> Matrix:
    """The plain matrix of some or all of the rows that were read out of `matrix`'s panels."""
    inputs = matrix.shape[-1]
    plain = {name: arrays[name][..., : row.length] for name, row in matrix.format.row_arrays(inputs).items()}
    if len(matrix.format.planes) > 1:
        plain["codes"] = fields.restored(plain["codes"], matrix.format.planes)
    return Matrix.from_arrays(plain, matrix.format, inputs)
