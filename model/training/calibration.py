"""Rounding every layer's matrices in one pass over a text, each when the pass reaches it."""

from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Array, Float

from pallasite.model.formats.matrix import Matrix
from pallasite.model.formats.quantize import head_importance, quantize
from pallasite.model.training.named_tensors import NamedTensors, Windows
from pallasite.model.training.ops import DifferentiableOps
from pallasite.model.training.rounding import moments_of, round_matrix
from pallasite.model.training.side_by_side import SideBySide
from pallasite.model.weights import UNPACKED_BLOCKS, Name, WeightFormats


def round_calibrated(
    weights: NamedTensors, formats: WeightFormats, windows: Windows, progress: Callable[[int, int], None]
) -> NamedTensors:
    tensors = dict(weights.tensors)
    matrices = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Matrix)}
    # An op is not told a matrix's name, so each is recognised by its array.
    waiting = {id(matrix.codes): name for name, matrix in matrices.items() if _is_rounded_in_the_pass(name)}
    count = len(waiting)

    def round_next(matrix: Matrix, both_inputs: Float[Array, "2*tokens inputs"]) -> Matrix:
        if (name := waiting.pop(id(matrix.codes), None)) is None:  # it belongs to no layer
            return matrix
        tensors[name] = jax.block_until_ready(round_matrix(matrix, moments_of(both_inputs), formats.of(name)))
        progress(count - len(waiting), count)
        return tensors[name]

    ops = SideBySide(dense=DifferentiableOps(length=windows.shape[1]), counterpart=round_next)
    with jax.disable_jit():  # so that the blocks hand their ops real inputs
        weights.model().run_layers(ops, np.tile(windows, (2, 1)))

    for name, matrix in matrices.items():
        if name.layer is None and formats.of(name) != matrix.format:
            is_searched = formats.quantization == "int8" and name.block in ("embedding", "head")
            importance = head_importance(matrix, tensors[Name("final_norm", None)]) if is_searched else None
            tensors[name] = jax.device_put(quantize(matrix, formats.of(name), importance))
    return replace(weights, tensors=tensors)


def _is_rounded_in_the_pass(name: Name) -> bool:
    return name.layer is not None and name.block not in UNPACKED_BLOCKS
