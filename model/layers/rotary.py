"""Rotary positions."""

import math
from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pallasite.model.ops.attention_types import Rotation


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]  # radians a position, for each pair that turns; a head may have more elements
    magnitude: float = 1.0  # multiplies the elements that turn
    scaled_context: int = 0  # the context that the scaling is made for, where it says so
    long_frequencies: tuple[float, ...] | None = None  # LongRoPE's, for sequences that may outgrow `short_context`
    short_context: int = 0

    def at(self, positions: Int[Array, "tokens"]) -> Rotation:
        angles = positions[:, None].astype(jnp.float32) * np.array(self.frequencies, np.float32)
        return Rotation(jnp.cos(angles) * self.magnitude, jnp.sin(angles) * self.magnitude)


@dataclass(frozen=True)
class QueryGrowth:
    """Queries are multiplied by a factor that steps up once every `period` positions."""

    period: int
    factors: tuple[float, ...]  # a table, since XLA's logarithm rounds by the shape of its loop

    @classmethod
    def of(cls, beta: float, period: int, context_length: int) -> Self:
        return cls(period, tuple(1 + beta * math.log1p(step) for step in range(-(-context_length // period))))

    def at(self, positions: Int[Array, "tokens"]) -> Float[Array, "tokens"]:
        return jnp.array(self.factors, jnp.float32).at[positions // self.period].get(mode="clip")
