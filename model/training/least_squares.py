"""Ridge regression of a matrix's outputs on its inputs, damped as much as suits tokens that were set aside."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_factor, cho_solve
from jaxtyping import Array, Float, Int

DAMPINGS = (0.01, 0.04, 0.16, 0.64, 2.56)  # each is a share of the inputs' energy
JUDGING_SHARE = 4  # the last of so many parts of the text judges the dampings


class Regression(NamedTuple):
    """Weighted sums over the tokens, in two parts: of those that are fitted first, and of those that judge."""

    grams: Float[np.ndarray, "2 inputs inputs"]
    crosses: Float[np.ndarray, "2 inputs outputs"]
    target_energy: Float[np.ndarray, "outputs"]

    @classmethod
    def of(
        cls,
        inputs: Float[np.ndarray, "tokens inputs"],
        targets: Float[np.ndarray, "tokens outputs"],
        sizes: Float[np.ndarray, "tokens"],
    ) -> Self:
        """A token's error counts relative to its size: a text's first can be a thousand times the others."""
        scales = 1 / np.maximum(sizes, np.median(sizes) + np.float32(1e-12))[:, None]
        split = [len(inputs) - len(inputs) // JUDGING_SHARE]
        targets = targets * scales
        parts = list(zip(np.split(inputs * scales, split), np.split(targets, split), strict=True))
        # NumPy computes only half of a symmetric product, and needs no transposed copy as XLA does.
        grams = np.stack([x.T @ x for x, _ in parts])
        return cls(grams, np.stack([x.T @ y for x, y in parts]), np.einsum("to,to->o", targets, targets))

    @property
    def gram(self) -> Float[np.ndarray, "inputs inputs"]:
        return self.grams.sum(0)

    def on(self, inputs: Int[np.ndarray, "kept"]) -> Self:
        grams = self.grams.take(inputs, axis=1).take(inputs, axis=2)
        return self._replace(grams=grams, crosses=self.crosses[:, inputs])

    def solved(self, start: Float[np.ndarray, "outputs inputs"]) -> Float[np.ndarray, "outputs inputs"]:
        """Damping pulls towards `start`, which stays as it is if no fit does better on the tokens that judge."""
        residuals = self.crosses - self.grams @ start.T
        gains = [float(_gain(self.grams, residuals, self.target_energy, damping)) for damping in DAMPINGS]
        best = int(np.nanargmax([*gains, 0]))
        if best == len(DAMPINGS):
            return start
        return start + np.asarray(_solve(self.gram, residuals.sum(0), DAMPINGS[best])).T


def damped(gram: Float[Array, "inputs inputs"], damping: float) -> Float[Array, "inputs inputs"]:
    """Half of the damping is the same for all inputs, so that one which the text hardly stirs is hardly fitted."""
    energy = jnp.diag(gram)
    return gram + jnp.diag(damping * (energy + energy.mean()) / 2 + 1e-12)


@jax.jit
def _solve(
    gram: Float[Array, "inputs inputs"], residual: Float[Array, "inputs outputs"], damping: float
) -> Float[Array, "inputs outputs"]:
    return cho_solve(cho_factor(damped(gram, damping)), residual)


@jax.jit
def _gain(
    grams: Float[Array, "2 inputs inputs"],
    residuals: Float[Array, "2 inputs outputs"],
    target_energy: Float[Array, "outputs"],
    damping: float,
) -> Float[Array, ""]:
    """How far a fit to the first part lowers the squared error of the second. A loud output counts like any other."""
    change = _solve(grams[0], residuals[0], damping)
    by_output = (change * (2 * residuals[1] - jnp.matmul(grams[1], change, precision="highest"))).sum(0)
    return (by_output / (target_energy + 1e-12)).sum()
