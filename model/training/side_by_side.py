"""One eager pass over a text through two models at once, so that each matrix can be fitted when the pass reaches it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallasite.model.formats.matrix import AnyMatrix, Matrix, as_plain
from pallasite.model.ops.batch import Batch
from pallasite.model.ops.reference import Activation, Ops
from pallasite.model.training.ops import DifferentiableOps

# Given an original matrix and its inputs in both models, it gives the matrix that the changed model multiplies by.
Counterpart = Callable[[Matrix, Float[Array, "2*tokens inputs"]], Matrix]


def _compiled(method: Callable[..., Any], *static: str) -> Callable[..., Any]:
    """One of the dense ops, compiled on its own, although the pass that calls it has `jit` switched off."""
    jitted = jax.jit(method, static_argnames=("self", *static))

    def call(self: "SideBySide", *arguments: Any, **keywords: Any) -> Any:
        with jax.disable_jit(False):
            return jitted(self.dense, *arguments, **keywords)

    return call


@dataclass(frozen=True, kw_only=True)
class SideBySide(Ops):
    """The first half of the rows runs through the original matrices, and the second through their counterparts.

    Run it under `jax.disable_jit()`, so that the blocks hand their ops real inputs.
    """

    dense: DifferentiableOps
    counterpart: Counterpart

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
        with jax.disable_jit(False):
            return self._multiply(x, as_plain(matrix), batch, bias, activation)

    def _multiply(
        self, x: Array, matrix: Matrix, batch: Batch, bias: Array | None, activation: Activation | None
    ) -> Float[Array, "tokens _outputs"]:
        return _both_products(self.dense, x, (matrix, self.counterpart(matrix, x)), batch, bias, activation)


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
