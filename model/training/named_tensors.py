"""A model's weights by name, which compression replaces one by one, and how two models are compared."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pallasite.model.config import ModelConfig
from pallasite.model.training.language_model import LanguageModel
from pallasite.model.weights import Name

Windows = Int[np.ndarray, "windows length"]  # token ids: pieces of a text, of equal length


@dataclass(frozen=True)
class NamedTensors:
    config: ModelConfig
    tensors: Mapping[Name, Any]  # in the plain layout

    def model(self) -> LanguageModel:
        return LanguageModel(self.config, self.tensors)

    def log_probabilities(self, windows: Windows) -> Float[Array, "tokens vocab"]:
        return jax.nn.log_softmax(self.model()(windows).reshape(windows.size, -1))


@jax.jit
def divergence(original: Float[Array, "tokens vocab"], changed: Float[Array, "tokens vocab"]) -> Float[Array, ""]:
    """The mean Kullback-Leibler divergence, from log probabilities."""
    return (jnp.exp(original) * (original - changed)).sum(-1).mean()
