"""The inverse of `Checkpoint.read`: from one of our tensors to those that its family publishes."""

import numpy as np

from pallasite.model.checkpoints.stored_layout import stored_rows
from pallasite.model.config import ModelConfig
from pallasite.model.families.family import Family
from pallasite.model.layers.cache import FixedState
from pallasite.model.partition import TensorAxes
from pallasite.model.weights import Name


def as_published(
    name: Name, axes: TensorAxes, weights: np.ndarray, family: Family, config: ModelConfig
) -> dict[str, np.ndarray]:
    is_vector = axes.inputs is None
    output_axis = -1 if is_vector else -2
    rows = stored_rows(name, axes, family, config)
    if name.block in family.stored_rows:
        weights = weights.take(np.argsort(rows.order), axis=output_axis)
    if family.norm_offset and name.block.endswith("norm"):
        weights = weights.astype(np.float32) - family.norm_offset

    if name.block.endswith("convolution") and name.part == "weight" and name.layer is not None:
        state = config.layers[name.layer].mixer.cache
        assert isinstance(state, FixedState)
        _, channels = state.convolution
        return {_key(name, family, family.modules[name.block][0], ".weight"): weights.reshape(channels, 1, -1)}

    if name.experts and family.publishes_stacks:
        ending = "" if name.part == "weight" else f"_{name.part}"
        is_transposed = family.transposed_experts and not is_vector
        stack = weights.swapaxes(1, 2) if is_transposed else weights
        return {_key(name, family, family.stacked_experts[name.block], ending): stack}
    is_transposed = family.transposed_layers and name.layer is not None
    tensors = {}
    for expert, own in enumerate(weights if name.experts else [weights]):
        parts = np.split(own, np.cumsum(rows.sizes)[:-1])
        for module, part in zip(family.modules[name.block], parts, strict=True):
            tensors[_key(name, family, module, f".{name.part}", expert)] = part.T if is_transposed else part
    return tensors


def _key(name: Name, family: Family, module: str, ending: str, expert: int = 0) -> str:
    prefix = family.prefixes[0]
    if name.block == "head":  # it lies beside the decoder, which may itself lie within a language model
        prefix = prefix.removesuffix("model.") if prefix.endswith(".model.") else ""
    return family.published_name(prefix + module.format(name.layer, expert=expert) + ending)
