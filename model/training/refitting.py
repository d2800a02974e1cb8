"""Pruning widths and mending what pruning broke, by least squares, in one pass over a text.

The original and the pruned model run side by side, and each matrix is refitted when the pass reaches it. One that
writes to the residual stream is fitted to bring the pruned model's stream back to the original's, and so also stands in
for the layers that were dropped. Any other is fitted to give the original's outputs from the inputs that it now gets.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pallasite.model.config import ModelConfig
from pallasite.model.formats.matrix import Matrix
from pallasite.model.layers.attention import AttentionConfig
from pallasite.model.layers.layer import Layer, LayerConfig
from pallasite.model.ops.batch import Batch
from pallasite.model.ops.reference import Activation, Ops
from pallasite.model.training.importance import channels_to_keep, heads_to_keep
from pallasite.model.training.least_squares import Regression
from pallasite.model.training.named_tensors import NamedTensors, Windows
from pallasite.model.training.ops import DifferentiableOps
from pallasite.model.training.pruning import keep_layers
from pallasite.model.training.side_by_side import SideBySide
from pallasite.model.training.widths import elements_of, keep_inputs
from pallasite.model.weights import Name

OUTPUT_PROJECTIONS = ("attention_out", "mlp_out", "delta_out", "mamba_out", "convolution_out")

Rows = Float[np.ndarray, "tokens _size"]


class Pruned(NamedTuple):
    cut: NamedTensors  # with the original's weights in what is left
    refitted: NamedTensors


def prune_and_refit(
    original: NamedTensors,
    kept_layers: Sequence[int],
    narrow: ModelConfig,
    windows: Windows,
    progress: Callable[[int, int], None],
) -> Pruned:
    """`narrow` has all of the original's layers, at the widths that are wanted."""
    refit = _Refit(original, kept_layers, narrow, progress)
    ops = _RefittingOps(dense=DifferentiableOps(length=windows.shape[1]), counterpart=refit.counterpart, refit=refit)
    with jax.disable_jit():
        original.model().run_layers(ops, np.tile(windows, (2, 1)), run_layer=refit.run_layer)

    def pruned(weights: NamedTensors) -> NamedTensors:
        return keep_layers(keep_inputs(weights, refit.kept_inputs, narrow), kept_layers)

    return Pruned(pruned(original), pruned(replace(original, tensors=refit.tensors)))


class _Write(NamedTuple):
    """What an output projection was given in the pruned model."""

    name: Name
    inputs: Rows
    scale: float  # of its outputs, on their way into the stream


class _Refit:
    """Tensors keep their shapes until the pass is over: an input that is pruned only gets weights of zero."""

    def __init__(
        self,
        original: NamedTensors,
        kept_layers: Sequence[int],
        narrow: ModelConfig,
        progress: Callable[[int, int], None],
    ) -> None:
        self.tensors = dict(original.tensors)
        self.kept_inputs: dict[Name, Int[np.ndarray, "kept"]] = {}
        self._layers = original.config.layers
        self._narrow_layers = narrow.layers
        self._kept_layers = kept_layers
        self._progress = progress
        # An op is not told a matrix's name, so each is recognised by its array.
        self._names = {
            id(tensor.codes): name
            for name, tensor in original.tensors.items()
            if isinstance(tensor, Matrix) and name.layer in kept_layers
        }
        self._layer_numbers = count()
        self._has_diverged = False
        self._stream_sizes = np.zeros(0, np.float32)  # of each token in the original, at the start of this layer
        self._gap = np.zeros(0, np.float32)  # the original's stream less the pruned model's
        self._last_write: _Write | None = None

    def run_layer(self, layer: Layer, ops: Ops, x: Array, update: Array, *rest: Any) -> tuple[Array, Array, Any]:
        number = next(self._layer_numbers)
        self._progress(number, len(self._layers))
        original, pruned = _halves(x + update)
        self._stream_sizes, self._gap = _sizes(original), original - pruned
        x, update, cache = layer(ops, x, update, *rest)
        if number in self._kept_layers:
            return x, update, cache
        self._has_diverged = True
        original, _ = _halves(x + update)
        with jax.disable_jit(False):
            pruned = pruned + self._stand_in(original - pruned, np.maximum(self._stream_sizes, _sizes(original)))
        return jnp.asarray(np.concatenate([original, pruned])), jnp.zeros_like(x), cache

    def counterpart(self, matrix: Matrix, both_inputs: Float[Array, "2*tokens inputs"]) -> Matrix:
        """Its inputs are mapped back to the original's, which is a smaller fit than that of all its outputs."""
        name = self._names.get(id(matrix.codes))
        if name is None or not self._has_diverged:
            return matrix
        original, pruned = _halves(both_inputs)
        unchanged = np.eye(pruned.shape[1], dtype=np.float32)
        mapping = Regression.of(pruned, original, _sizes(original)).solved(unchanged)
        self._store(name, _values(matrix) @ mapping)
        return self.tensors[name]

    def output_projection(self, matrix: Matrix) -> Name | None:
        name = self._names.get(id(matrix.codes))
        return name if name and name.block in OUTPUT_PROJECTIONS else None

    def project(self, name: Name, both_inputs: Float[Array, "2*tokens inputs"]) -> Float[np.ndarray, "2*tokens width"]:
        assert name.layer is not None
        layer, narrow = self._layers[name.layer], self._narrow_layers[name.layer]
        original, pruned = _halves(both_inputs)
        weights = _values(self.tensors[name])
        wanted = original @ weights.T
        # A norm between the projection and the stream would undo much of what was added to close the gap.
        closes_gap = layer.output_norm is None
        self._last_write = _Write(name, pruned, layer.update_scale) if closes_gap else None
        self._has_diverged |= layer != narrow
        if not self._has_diverged:
            return np.concatenate([wanted, wanted])
        if closes_gap:
            sizes = np.maximum(_sizes(wanted), self._stream_sizes / np.float32(layer.update_scale))
            regression = Regression.of(pruned, wanted + self._gap / np.float32(layer.update_scale), sizes)
        else:
            regression = Regression.of(pruned, wanted, _sizes(wanted))
        if (kept := _inputs_to_keep(name.block, weights, regression, layer, narrow)) is not None:
            self.kept_inputs[name] = kept
        self._store(name, self._solved(name, regression, weights))
        found = pruned @ _values(self.tensors[name]).T
        self._gap += (wanted - found) * np.float32(layer.update_scale)
        return np.concatenate([wanted, found])

    def _stand_in(self, gap: Rows, sizes: Float[np.ndarray, "tokens"]) -> Rows:
        """The last projection before a dropped layer learns to add that layer's update too. Returns what it adds."""
        if self._last_write is None:
            return np.zeros_like(gap)
        name, inputs, scale = self._last_write
        before = _values(self.tensors[name])
        self._store(name, before + self._solved(name, Regression.of(inputs, gap, sizes), np.zeros_like(before)) / scale)
        return inputs @ ((_values(self.tensors[name]) - before) * np.float32(scale)).T

    def _solved(self, name: Name, regression: Regression, start: np.ndarray) -> Float[np.ndarray, "outputs inputs"]:
        if (kept := self.kept_inputs.get(name)) is None:
            return regression.solved(start)
        weights = np.zeros_like(start)
        weights[:, kept] = regression.on(kept).solved(start[:, kept])
        return weights

    def _store(self, name: Name, weights: Float[np.ndarray, "outputs inputs"]) -> None:
        self.tensors[name] = Matrix.of(jnp.asarray(weights.astype(self.tensors[name].values.dtype)))


@dataclass(frozen=True, kw_only=True)
class _RefittingOps(SideBySide):
    refit: _Refit

    def _multiply(
        self, x: Array, matrix: Matrix, batch: Batch, bias: Array | None, activation: Activation | None
    ) -> Float[Array, "tokens _outputs"]:
        if (name := self.refit.output_projection(matrix)) is None:
            return super()._multiply(x, matrix, batch, bias, activation)
        y = jnp.asarray(self.refit.project(name, x))
        return y if bias is None else y + bias


def _inputs_to_keep(
    block: str, weights: np.ndarray, regression: Regression, layer: LayerConfig, narrow: LayerConfig
) -> Int[np.ndarray, "kept"] | None:
    if block == "mlp_out" and layer.feed_forward != narrow.feed_forward:
        return channels_to_keep(weights, regression.gram, narrow.feed_forward.hidden_width)
    if block == "attention_out" and layer.mixer != narrow.mixer:
        assert isinstance(layer.mixer, AttentionConfig) and isinstance(narrow.mixer, AttentionConfig)
        spec = layer.mixer.spec
        return elements_of(heads_to_keep(weights, regression.gram, spec, narrow.mixer.spec), spec.head_size)
    return None


def _halves(both: Float[Array, "2*tokens size"]) -> list[Rows]:
    return np.split(np.asarray(both), 2)


def _sizes(rows: Rows) -> Float[np.ndarray, "tokens"]:
    return np.sqrt(np.einsum("ti,ti->t", rows, rows))


def _values(matrix: Matrix) -> Float[np.ndarray, "outputs inputs"]:
    return np.asarray(matrix.values).astype(np.float32)
