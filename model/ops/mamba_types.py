"""What the op of Mamba-2's recurrence works on."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from jaxtyping import Array, Float


@dataclass(frozen=True)
class MambaSpec:
    """A head's state decays by `exp(-rate * step)` and gains `step * outer(B, x)`. It puts out `C @ state + D * x`."""

    heads: int
    head_size: int
    groups: int  # of heads that have the same B and C
    state_size: int
    least_step: float = 0.0
    most_step: float = math.inf

    @property
    def inner_width(self) -> int:
        return self.heads * self.head_size

    @property
    def channels(self) -> int:
        """Of the convolution: all x, all B, then all C."""
        return self.inner_width + 2 * self.groups * self.state_size

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return (self.heads, self.state_size, self.head_size)


class MambaWeights(NamedTuple):
    log_rates: Float[Array, "heads"]
    step_bias: Float[Array, "heads"]  # a step is the softplus of this plus the token's own term
    skip: Float[Array, "heads"]  # D
