"""What the latent attention op works on.

Its pages are `KVPages` of one head. The keys are the tokens' rotary keys, and the values their latents.
"""

from dataclasses import dataclass
from typing import NamedTuple

from jaxtyping import Array, Float


class LatentShape(NamedTuple):
    """Of what is cached for one token. All heads share it."""

    rank: int
    rotary_size: int


@dataclass(frozen=True)
class LatentSpec:
    """A head's key is a projection of the latent followed by the rotary key. Its value is another projection."""

    heads: int
    rank: int  # the size of a latent
    key_size: int  # of the part of a query or a key that is not rotated
    rotary_size: int
    value_size: int
    scale: float
    interleaved: bool = False  # neighbours turn together, in place of element i and element i + rotary_size / 2

    @property
    def shape(self) -> LatentShape:
        return LatentShape(self.rank, self.rotary_size)


class LatentInputs(NamedTuple):
    """Nothing here is rotated yet."""

    queries: Float[Array, "tokens heads*(key+rotary)"]
    latents: Float[Array, "tokens rank"]
    rotary_keys: Float[Array, "tokens rotary"]
