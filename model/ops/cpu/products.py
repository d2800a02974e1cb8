"""Matrices in the panels that the native kernels stream, and products with them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pallasite.cpu_kernels import panels
from pallasite.cpu_kernels.calls import products as kernels
from pallasite.cpu_kernels.library import Library
from pallasite.model.formats.matrix import AnyMatrix, Matrix, PackedMatrix
from pallasite.model.formats.weight_format import WeightFormat
from pallasite.model.ops.batch import Batch, ExpertBatch


def pack(library: Library, matrix: Matrix, arena: panels.Arena) -> PackedMatrix:
    layout = _panel_layout(library, matrix)
    arrays = {name: np.asarray(array) for name, array in matrix.arrays.items()}
    if padding := layout.parts["codes"].items - matrix.codes.shape[-1]:
        arrays["codes"] = np.pad(arrays["codes"], [(0, 0)] * (len(matrix.shape) - 1) + [(0, padding)])
    packed = jax.device_put(layout.pack(arrays, arena), may_alias=True)
    return PackedMatrix(packed, matrix.format, matrix.shape)


def unpack(library: Library, matrix: PackedMatrix) -> Matrix:
    arrays = _panel_layout(library, matrix).unpack(np.asarray(matrix.packed), outputs=matrix.shape[-2])
    return _without_padding(arrays, matrix)


def packed_bytes(library: Library, matrix: Matrix) -> int:
    *experts, outputs, _ = matrix.shape
    panel_count = math.prod(experts) * math.ceil(outputs / library.panel_width)
    return panel_count * _panel_layout(library, matrix).panel_bytes


def lookup(library: Library, matrix: PackedMatrix, ids: Int[Array, "tokens"]) -> Float[Array, "tokens inputs"]:
    arrays = _panel_layout(library, matrix).rows(matrix.packed, ids)
    return _without_padding(arrays, matrix).dequantize(jnp.float32)


def linear(
    library: Library,
    x: Float[Array, "tokens inputs"],
    matrix: PackedMatrix,
    batch: Batch,
    bias: Float[Array, "outputs"] | None,
) -> Float[Array, "tokens outputs"]:
    outputs, _ = matrix.shape
    return kernels.matmul(library, x, batch.live_rows, matrix.packed, bias, _kernel_format(matrix.format), outputs)


def grouped_linear(
    library: Library, x: Float[Array, "rows inputs"], matrices: PackedMatrix, batch: ExpertBatch
) -> Float[Array, "rows outputs"]:
    _, outputs, _ = matrices.shape
    format = _kernel_format(matrices.format)
    return kernels.grouped_matmul(library, x, batch.group_sizes, matrices.packed, format, outputs)


def _kernel_format(format: WeightFormat) -> kernels.KernelFormat:
    if format.name not in kernels.KERNEL_FORMATS:
        raise NotImplementedError(f"the native CPU kernels cannot multiply weights in {format}; set kernels='xla'")
    return kernels.KERNEL_FORMATS[format.name]


def _panel_layout(library: Library, matrix: AnyMatrix) -> panels.Layout:
    """The format's own arrays, with the codes last and padded to whole groups of inputs."""
    inputs = matrix.shape[-1]
    arrays = matrix.format.row_arrays(inputs + -inputs % kernels.INPUT_GROUP)
    codes = arrays.pop("codes")
    parts = {name: panels.Part(row.dtype, row.length, word=row.dtype.itemsize) for name, row in arrays.items()}
    parts["codes"] = panels.Part(codes.dtype, codes.length, word=_kernel_format(matrix.format).word_bytes)
    return panels.Layout(parts, library.panel_width)


def _without_padding(arrays: dict[str, Any], matrix: PackedMatrix) -> Matrix:
    """The plain matrix of some or all of the rows that were read out of `matrix`'s panels."""
    inputs = matrix.shape[-1]
    plain = {name: arrays[name][..., : row.length] for name, row in matrix.format.row_arrays(inputs).items()}
    return Matrix.from_arrays(plain, matrix.format, inputs)
