"""A model's weights by name, which compression replaces one by one, and how two models are compared."""

from collections.abc import Mapping, Sequence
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


def divergences(original: NamedTensors, changed: Sequence[NamedTensors], windows: Windows) -> list[float]:
    """Of each changed model. Only one window's logits are held at a time."""
    scores = []
    for window in windows[:, None]:
        wanted = original.log_probabilities(window)
        scores.append([divergence(wanted, each.log_probabilities(window)) for each in changed])
    return np.mean(scores, axis=0).tolist()
