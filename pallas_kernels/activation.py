"""The end of a matmul kernel: the nonlinearity and the gate, in operations that both back ends lower."""

from collections.abc import Sequence
from typing import Protocol

import jax.numpy as jnp
from jaxtyping import Array, Float

FUNCTIONS = ("silu", "gelu_tanh")


class Activation(Protocol):
    """What the kernels read of `model.ops`'s `Activation`, which lies above them and cannot be imported."""

    @property
    def function(self) -> str: ...
    @property
    def gated(self) -> bool: ...


def activate(parts: Sequence[Float[Array, "*tile"]], activation: Activation | None) -> Float[Array, "*tile"]:
    """`parts` is one tile of sums, or the gate's and the one that it multiplies."""
    y = parts[0]
    if activation is None:
        return y
    # tanh(u) is 2 * sigmoid(2 * u) - 1, so both functions are y * sigmoid(something).
    logit = y if activation.function == "silu" else 1.5957691216057308 * (y + 0.044715 * y * y * y)
    y = y / (1 + jnp.exp(-logit))
    return y * parts[1] if activation.gated else y
