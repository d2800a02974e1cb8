"""Norms and activations."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

NONLINEARITIES: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "sigmoid": jax.nn.sigmoid,
}


class Activation(NamedTuple):
    function: str  # a key of NONLINEARITIES
    gated: bool  # the first half of the outputs goes through the function and multiplies the second


def norm(
    x: Float[Array, "tokens *heads width"],
    scale: Float[Array, "*heads width"],
    bias: Float[Array, "*heads width"] | None,
    eps: float,
    centered: bool,
) -> Float[Array, "tokens *heads width"]:
    wide = x.astype(jnp.float32)  # squares overflow float16
    if centered:
        wide -= wide.mean(-1, keepdims=True)
    normed = wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + eps) * scale
    return normed if bias is None else normed + bias


def activate(y: Float[Array, "tokens outputs"], activation: Activation) -> Float[Array, "tokens _outputs"]:
    function = NONLINEARITIES[activation.function]
    if not activation.gated:
        return function(y)
    gate, up = jnp.split(y, 2, axis=-1)
    return function(gate) * up
