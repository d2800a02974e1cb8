"""Rotary positions."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from pallasite.model.ops.attention_types import Rotation


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]  # radians a position, for each pair that turns; a head may have more elements
    magnitude: float = 1.0  # multiplies the elements that turn
    scaled_context: int = 0  # the context that the scaling is made for, where it says so

    def at(self, positions: Int[Array, "tokens"]) -> Rotation:
        angles = positions[:, None].astype(jnp.float32) * np.array(self.frequencies, np.float32)
        return Rotation(jnp.cos(angles) * self.magnitude, jnp.sin(angles) * self.magnitude)
