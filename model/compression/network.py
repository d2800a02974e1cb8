"""A model as named tensors, which compression observes and replaces one by one."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pallasite.model.config import ModelConfig
from pallasite.model.decoder import Decoder
from pallasite.model.formats.matrix import Matrix
from pallasite.model.ops.batch import RowBatch
from pallasite.model.ops.dense import DenseOps
from pallasite.model.ops.reference import Ops
from pallasite.model.weights import Name, Weights

Windows = Int[np.ndarray, "windows length"]


class Adjustment(NamedTuple):
    """What distilling may change in a matrix: the gain of each output, and perhaps a term of low rank."""

    gains: Float[Array, "outputs"]  # zero changes nothing
    up: Float[Array, "outputs rank"] | None = None
    down: Float[Array, "rank inputs"] | None = None


class Adjusted(NamedTuple):
    matrix: Matrix
    adjustment: Adjustment


@dataclass(frozen=True)
class AdjustedOps(DenseOps):
    """Matrices are quantized or not, and perhaps `Adjusted`."""

    def _product(self, x: Float[Array, "tokens inputs"], matrix: Any) -> Float[Array, "tokens outputs"]:
        if isinstance(matrix, Matrix):
            return _multiply(x, matrix)
        gains, up, down = matrix.adjustment
        y = _multiply(x, matrix.matrix) * (1 + gains)
        return y if up is None else y + x @ down.T @ up.T


@jax.jit
@partial(jax.checkpoint, prevent_cse=False)  # else the backward pass would keep every matrix expanded
def _multiply(x: Float[Array, "tokens inputs"], matrix: Matrix) -> Float[Array, "tokens outputs"]:
    return jnp.einsum("ti,oi->to", x, matrix.dequantize(jnp.float32))


@dataclass(frozen=True)
class Network:
    config: ModelConfig
    tensors: Mapping[Name, Any]  # in the plain layout

    def hidden(self, ops: Ops, windows: Windows) -> Float[Array, "tokens width"]:
        return self._decoder().on_windows(ops, windows)

    def log_probabilities(self, windows: Windows) -> Float[Array, "tokens vocab"]:
        decoder, ops = self._decoder(), AdjustedOps(length=windows.shape[1])
        return jax.nn.log_softmax(decoder.logits(ops, decoder.on_windows(ops, windows), RowBatch.of(windows.size)))

    def _decoder(self) -> Decoder:
        return Decoder(Weights.given(self.tensors), self.config)


@jax.jit
def divergence(original: Float[Array, "tokens vocab"], changed: Float[Array, "tokens vocab"]) -> Float[Array, ""]:
    """The mean Kullback-Leibler divergence, from log probabilities."""
    return (jnp.exp(original) * (original - changed)).sum(-1).mean()
