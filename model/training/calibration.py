"""Rounding every layer's matrices in one pass over a text, each when the pass reaches it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pallasite.model.formats.matrix import AnyMatrix, Matrix, as_plain
from pallasite.model.formats.quantize import head_importance, quantize
from pallasite.model.ops.batch import Batch
from pallasite.model.ops.reference import Activation, Ops
from pallasite.model.training.named_tensors import NamedTensors, Windows
from pallasite.model.training.ops import DifferentiableOps
from pallasite.model.training.rounding import moments_of, round_matrix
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

    ops = _SideBySide(dense=DifferentiableOps(length=windows.shape[1]), round=round_next)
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


def _compiled(method: Callable[..., Any], *static: str) -> Callable[..., Any]:
    """One of the dense ops, compiled on its own, although the pass that calls it has `jit` switched off."""
    jitted = jax.jit(method, static_argnames=("self", *static))

    def call(self: "_SideBySide", *arguments: Any, **keywords: Any) -> Any:
        with jax.disable_jit(False):
            return jitted(self.dense, *arguments, **keywords)

    return call


@dataclass(frozen=True, kw_only=True)
class _SideBySide(Ops):
    """The first half of the rows runs through the original matrices, and the second through the rounded ones."""

    dense: DifferentiableOps
    round: Callable[[Matrix, Array], Matrix]

    norm = _compiled(DifferentiableOps.norm, "eps", "centered")
    add_norm = _compiled(DifferentiableOps.add_norm, "eps", "centered")
    attention = _compiled(DifferentiableOps.attention, "spec")
    latent_attention = _compiled(DifferentiableOps.latent_attention, "spec")
    convolve = _compiled(DifferentiableOps.convolve, "silu")
    mamba = _compiled(DifferentiableOps.mamba, "spec")
    delta_rule = _compiled(DifferentiableOps.delta_rule, "spec")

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


@partial(jax.jit, static_argnames=("ops", "activation"))
def _both_products(
    ops: DifferentiableOps,
    x: Float[Array, "tokens inputs"],
    matrices: tuple[Matrix, Matrix],
    batch: Batch,
    bias: Float[Array, "outputs"] | None,
    activation: Activation | None,
) -> Float[Array, "tokens _outputs"]:
    def multiply(half: tuple[Array, Array]) -> Float[Array, "windows length _outputs"]:
        windows, values = half
        return jax.lax.map(lambda window: ops.linear(window, Matrix.of(values), batch, bias, activation), windows)

    halves = x.reshape(2, -1, ops.length, x.shape[1])
    values = jnp.stack([matrix.dequantize("float32") for matrix in matrices])
    return jax.lax.map(multiply, (halves, values)).reshape(len(x), -1)
