"""Finding the layers that a model misses least."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pallasite.model.checkpoints.saved import with_layers
from pallasite.model.decoder import compiled_layer
from pallasite.model.layers.layer import Layer, Stream
from pallasite.model.ops.reference import Ops
from pallasite.model.training.named_tensors import NamedTensors, Windows, divergence
from pallasite.model.training.ops import DifferentiableOps


def keep_layers(weights: NamedTensors, kept: Sequence[int]) -> NamedTensors:
    renumbered: dict[int | None, int | None] = {layer: place for place, layer in enumerate(kept)}
    renumbered[None] = None  # the embedding, the head and the final norm belong to no layer
    tensors = {
        name._replace(layer=renumbered[name.layer]): tensor
        for name, tensor in weights.tensors.items()
        if name.layer in renumbered
    }
    return NamedTensors(with_layers(weights.config, kept), tensors)


def layers_to_keep(
    weights: NamedTensors, dropped: int, windows: Windows, progress: Callable[[int, int], None]
) -> list[int]:
    """A layer matters as much as the model's predictions change without it."""
    layers = range(len(weights.config.layers))
    streams: dict[int, Stream] = {}
    wanted = _predictions(weights, windows, tap=streams.setdefault)
    # The layers before a skipped one give what they gave before, but must still run if others borrow their keys.
    can_resume = not any(spec.borrows_cache for spec in weights.config.attention_specs)
    harms = []
    for skipped in layers:
        progress(skipped, len(layers))
        rest = keep_layers(weights, [layer for layer in layers if layer != skipped])
        start = skipped if can_resume else 0
        harms.append(float(divergence(wanted, _predictions_from(start, streams[start], rest, windows))))
    return sorted(np.argsort(harms)[dropped:].tolist())


def _predictions_from(
    start: int, stream: Stream, weights: NamedTensors, windows: Windows
) -> Float[Array, "tokens vocab"]:
    """`stream` stands for the layers before `start`."""
    numbers = count()

    def run_layer(layer: Layer, ops: Ops, x: Stream, update: Stream, rotation: Any, cache: Any, *rest: Any) -> Any:
        if next(numbers) < start:
            return stream, jnp.zeros_like(stream), cache
        return compiled_layer(layer, ops, x, update, rotation, cache, *rest)

    return _predictions(weights, windows, run_layer=run_layer)


def _predictions(weights: NamedTensors, windows: Windows, **hooks: Any) -> Float[Array, "tokens vocab"]:
    model = weights.model()
    hidden = model.run_layers(DifferentiableOps(length=windows.shape[1]), windows, **hooks)
    return jax.nn.log_softmax(model.unembed(hidden))
