"""The inverse of `Checkpoint.read`: from one of our tensors to those that its family publishes."""

import numpy as np

from pallasite.model.checkpoints.stored_layout import stored_rows
from pallasite.model.config import ModelConfig
from pallasite.model.families.family import Family
from pallasite.model.partition import TensorAxes
from pallasite.model.weights import Name


def as_published(
    name: Name, axes: TensorAxes, weights: np.ndarray, family: Family, config: ModelConfig
) -> dict[str, np.ndarray]:
    """Experts are written one by one where the family has modules for that, since every transformers reads those."""
    is_vector = axes.inputs is None
    output_axis = -1 if is_vector else -2
    rows = stored_rows(name, axes, family, config)
    if name.block in family.stored_rows:
        weights = weights.take(np.argsort(rows.order), axis=output_axis)
    if family.norm_offset and name.block.endswith("norm"):
        weights = weights.astype(np.float32) - family.norm_offset

    def key(module: str, ending: str) -> str:
        return family.other_name(("" if name.block == "head" else family.prefixes[0]) + module + ending)

    if name.experts and (name.block not in family.modules or family.transposed_experts):
        stack = family.stacked_experts[name.block].format(name.layer)
        is_transposed = family.transposed_experts and not is_vector
        return {key(stack, "" if name.part == "weight" else f"_{name.part}"): weights.mT if is_transposed else weights}
    is_transposed = family.transposed_layers and name.layer is not None
    tensors = {}
    for expert, own in enumerate(weights if name.experts else [weights]):
        parts = np.split(own, np.cumsum(rows.sizes)[:-1])
        for module, part in zip(family.modules[name.block], parts, strict=True):
            tensors[key(module.format(name.layer, expert=expert), f".{name.part}")] = part.T if is_transposed else part
    return tensors
