"""Trained weights on their way back into the engine."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallasite.model.errors import OptionError
from pallasite.model.formats.matrix import AnyMatrix, Matrix
from pallasite.model.formats.weight_format import FLOAT_FORMATS, WeightFormat
from pallasite.model.loaded import Model
from pallasite.model.training.language_model import is_variable
from pallasite.model.weights import Name


@dataclass(frozen=True)
class NewTensors:
    """A `Source` over the parameters of a `LanguageModel`, or of its state, whole or in part."""

    model: Model
    values: Mapping[Name, Any]

    @classmethod
    def checked(cls, model: Model, weights: Any) -> "NewTensors":
        params = jax.tree.leaves(weights, is_leaf=is_variable)
        if not params or not all(hasattr(param, "tensor_name") for param in params):
            raise OptionError("update_weights takes llm.model, or nnx.state of it, whole or in part")
        shapes = {name: cut.axes.shape(name.experts) for stage in model.stages for name, cut in stage.cuts.items()}
        for param in params:
            name, value = param.tensor_name, param[...]
            label = f"{name.block}.{name.part}" + ("" if name.layer is None else f" of layer {name.layer}")
            if value.shape != shapes.get(name):
                raise OptionError(f"{label} has the shape {value.shape}, which this model lacks; start from llm.model")
            if (own := _format_of_file(model, name)) is not None:
                raise OptionError(
                    f"{label} was loaded in {own}, a format that Pallasite cannot round new weights to, so no weight "
                    "was changed; load the model's original to update it"
                )
            if not jnp.isfinite(value).all():
                raise OptionError(f"{label} holds NaN or infinity, so no weight was changed; lower the learning rate")
        return cls(model, {param.tensor_name: param[...] for param in params})

    def read(self, name: Name, outputs: tuple[int, ...], inputs: int | None) -> Matrix:
        value = self.values[name] if name in self.values else self.model.plain(name)
        dtype = value.dtype if value.dtype.name in FLOAT_FORMATS else np.float32
        return Matrix.of(np.array(value, dtype))  # a copy, since the caller may donate its arrays to a training step


def _format_of_file(model: Model, name: Name) -> WeightFormat | None:
    """The format of a matrix that arrived quantized, unless new weights would be given that same one."""
    tensor = next(stage.tensors[name] for stage in model.stages if name in stage.tensors)
    if isinstance(tensor, AnyMatrix) and tensor.format.is_quantized and tensor.format != model.formats.of(name):
        return tensor.format
    return None
