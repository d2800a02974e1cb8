"""Rounding every layer's matrices in one pass over a text, each when the pass reaches it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from pallasite.model.compression.network import AdjustedOps, Network, Windows
from pallasite.model.compression.rounding import moments_of, round_matrix
from pallasite.model.formats.matrix import AnyMatrix, Matrix, as_plain
from pallasite.model.formats.quantize import head_importance, quantize
from pallasite.model.ops.batch import Batch
from pallasite.model.ops.reference import Activation, Ops
from pallasite.model.weights import Name, WeightFormats


def round_network(
    network: Network, formats: WeightFormats, windows: Windows, progress: Callable[[int, int], None]
) -> Network:
    tensors = dict(network.tensors)
    matrices = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Matrix)}
    waiting = {id(matrix.codes): name for name, matrix in matrices.items() if name.layer is not None}
    count = len(waiting)

    def round_next(matrix: Matrix, both: Float[Array, "2*tokens inputs"]) -> Matrix:
        name = waiting.pop(id(matrix.codes))
        tensors[name] = jax.block_until_ready(round_matrix(matrix, moments_of(both), formats.of(name)))
        progress(count - len(waiting), count)
        return tensors[name]

    with jax.disable_jit():  # so that the blocks hand their ops real inputs
        network.hidden(
            _SideBySide(dense=AdjustedOps(length=windows.shape[1]), round=round_next), np.tile(windows, (2, 1))
        )
    for name, matrix in matrices.items():
        if name.layer is None and formats.of(name) != matrix.format:
            importance = head_importance(matrix, tensors[Name("final_norm", None)])
            searched = formats.quantization == "int8"
            tensors[name] = jax.device_put(quantize(matrix, formats.of(name), importance if searched else None))
    return replace(network, tensors=tensors)


def _compiled(method: Callable[..., Any], static: tuple[int, ...]) -> Callable[..., Any]:
    jitted = jax.jit(method, static_argnums=(0, *static))

    def call(self: "_SideBySide", *arguments: Any, **keywords: Any) -> Any:
        with jax.disable_jit(False):
            return jitted(self.dense, *arguments, **keywords)

    return call


@dataclass(frozen=True, kw_only=True)
class _SideBySide(Ops):
    """The first half of the rows runs through the original matrices, and the second through the rounded ones."""

    dense: AdjustedOps
    round: Callable[[Matrix, Array], Matrix]

    norm = _compiled(AdjustedOps.norm, (4, 5))
    add_norm = _compiled(AdjustedOps.add_norm, (5, 6))
    attention = _compiled(AdjustedOps.attention, (5,))

    def linear(
        self,
        x: Float[Array, "tokens inputs"],
        matrix: AnyMatrix,
        batch: Batch,
        bias: Float[Array, "outputs"] | None = None,
        activation: Activation | None = None,
    ) -> Float[Array, "tokens _outputs"]:
        matrix = as_plain(matrix)
        with jax.disable_jit(False):
            return _both_products(self.dense, x, (matrix, self.round(matrix, x)), batch, bias, activation)


@partial(jax.jit, static_argnums=(0, 5))
def _both_products(
    ops: AdjustedOps,
    x: Float[Array, "tokens inputs"],
    matrices: tuple[Matrix, Matrix],
    batch: Batch,
    bias: Float[Array, "outputs"] | None,
    activation: Activation | None,
) -> Float[Array, "tokens _outputs"]:
    def multiply(half: tuple[Array, Array]) -> Float[Array, "windows length _outputs"]:
        return jax.lax.map(lambda rows: ops.linear(rows, Matrix.of(half[1]), batch, bias, activation), half[0])

    weights = jax.numpy.stack([matrix.dequantize("float32") for matrix in matrices])
    return jax.lax.map(multiply, (x.reshape(2, -1, ops.length, x.shape[1]), weights)).reshape(len(x), -1)
