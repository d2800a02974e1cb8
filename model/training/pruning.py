"""Finding the layers that a model misses least."""

from collections.abc import Callable, Sequence

import numpy as np

from pallasite.model.checkpoints.saved import with_layers
from pallasite.model.training.named_tensors import NamedTensors, Windows, divergence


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
    wanted = weights.log_probabilities(windows)
    harms = []
    for skipped in layers:
        progress(skipped, len(layers))
        rest = keep_layers(weights, [layer for layer in layers if layer != skipped])
        harms.append(float(divergence(wanted, rest.log_probabilities(windows))))
    return sorted(np.argsort(harms)[dropped:].tolist())
