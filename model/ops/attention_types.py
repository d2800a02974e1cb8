"""What an attention op works on: a pool of pages, rotary angles, and the layer's settings."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from pallasite.sharding.collectives import TensorAxis

CACHE_DTYPES = {
    "float32": jnp.float32,
    "bfloat16": jnp.bfloat16,
    "float16": jnp.float16,
    "int8": jnp.int8,
    "fp8": jnp.float8_e4m3fn,
}
LARGEST_CACHE_CODE = {"int8": 127.0, "fp8": 448.0}


class KVShape(NamedTuple):
    """Of one token's key, and of its value."""

    kv_heads: int
    head_size: int


@dataclass(frozen=True)
class AttentionSpec:
    """A score is `soft_cap(scale * q.k) + slope * (key position - query position)`."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None  # a token sees this many positions, its own included
    soft_cap: float | None = None  # cap * tanh(score / cap)
    alibi_slopes: tuple[float, ...] | None = None  # one for each query head, of every tensor-parallel device in turn
    borrows_cache: bool = False  # it is given only queries, and attends to pages that an earlier layer wrote

    @property
    def fused_heads(self) -> int:
        """How many heads the op is given for each token: queries, then keys, then values."""
        return self.heads if self.borrows_cache else self.heads + 2 * self.kv_heads

    @property
    def kv_shape(self) -> KVShape:
        return KVShape(self.kv_heads, self.head_size)

    def own_slopes(self) -> Float[Array, "heads"] | None:
        if self.alibi_slopes is None:
            return None
        slopes = jnp.array(self.alibi_slopes, jnp.float32).reshape(-1, self.heads)
        return slopes[TensorAxis(len(slopes)).index()]


class Rotation(NamedTuple):
    """Rotary angles. Element i of a head turns together with element i + pairs; those from 2 * pairs on stay."""

    cos: Float[Array, "tokens pairs"]
    sin: Float[Array, "tokens pairs"]


class KVPages(NamedTuple):
    """One layer's share of the pool. Pages lead every array; the ops that made it own the other axes."""

    keys: Shaped[Array, "pages kv_heads page head"]
    values: Shaped[Array, "pages kv_heads page head"]
    key_scales: Float[Array, "pages kv_heads page"] | None = None  # for 8-bit codes, and latents in integers
    value_scales: Float[Array, "pages kv_heads page"] | None = None
