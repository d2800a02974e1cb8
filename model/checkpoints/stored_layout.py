"""Where the outputs of our tensors lie among the modules of a family's checkpoints."""

from dataclasses import replace

import numpy as np

from pallasite.model.config import ModelConfig
from pallasite.model.decoder import Decoder
from pallasite.model.families.family import Family
from pallasite.model.families.stored_rows import StoredRows
from pallasite.model.partition import TensorAxes
from pallasite.model.weights import Name, Weights


def tensor_axes(config: ModelConfig, tied: bool | None = None) -> dict[Name, TensorAxes]:
    """Every tensor that the blocks ask for. `tied` stands in for the config's own."""
    if tied is not None:
        config = replace(config, head=replace(config.head, tied=tied))
    asked: dict[Name, TensorAxes] = {}
    Decoder(Weights(asked.__setitem__), config)
    return asked


def stored_rows(name: Name, axes: TensorAxes, family: Family, config: ModelConfig) -> StoredRows:
    """With a size for each of the family's modules, or one where it has none but a stack of experts."""
    sizes, _ = axes.sizes
    order = np.arange(sum(sizes))
    if name.layer is not None and name.block in family.stored_rows:
        sizes, order = family.stored_rows[name.block](config.layers[name.layer])
    return StoredRows(sizes if len(sizes) == len(family.modules.get(name.block, ())) else (sum(sizes),), order)
