"""Random weights, for measuring a model's speed without downloading it."""

import zlib
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pallasite.model.formats.matrix import Matrix
from pallasite.model.weights import Name


@dataclass(frozen=True)
class RandomWeights:
    dtype: str

    def read(self, name: Name, outputs: tuple[int, ...], inputs: int | None) -> Matrix:
        rows = (name.experts, sum(outputs)) if name.experts else (sum(outputs),)
        if inputs is None:
            return Matrix.of(np.full(rows, name.part == "weight", np.float32))
        shape = (*rows, inputs)
        return Matrix.of(_random_matrix(np.uint32(zlib.crc32(repr(name).encode())), shape, self.dtype))


@jax.jit(static_argnums=(1, 2))
def _random_matrix(seed: np.uint32, shape: tuple[int, ...], dtype: str) -> Float[Array, "*experts outputs inputs"]:
    bound = (3 / shape[-1]) ** 0.5  # keeps activations near unit size through any number of layers
    return jax.random.uniform(jax.random.key(seed, impl="rbg"), shape, jnp.float32, -bound, bound).astype(dtype)
