"""What the ops of recurrent mixers take: the slots of a state, and the sizes of a recurrence."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxtyping import Float

NO_SLOT = -1  # in a batch: a sequence that starts from zeros, or a token after which no state is kept
UNIT_LENGTH_EPS = 1e-6  # under the root, when the delta rule's queries and keys are scaled to a length of one


class StateSlots(NamedTuple):
    """One layer's states, in float32. A slot that no token has been kept in holds anything, even NaN."""

    convolution: Float[Any, "slots taps-1 channels"]  # its last inputs, the oldest first
    recurrence: Float[Any, "slots *shape"] | None = None


@dataclass(frozen=True)
class ConvolutionSpec:
    taps: int
    channels: int


@dataclass(frozen=True)
class DeltaRuleSpec:
    key_heads: int  # each serves a run of the value heads, and so does each query head
    value_heads: int
    key_size: int
    value_size: int
    eps: float  # of the norm of each head's output

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """All queries, all keys and all values."""
        return 2 * self.key_width + self.value_width

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.value_heads, self.key_size, self.value_size


class DeltaRuleWeights(NamedTuple):
    """A head's state decays by exp(-exp(log_rate) * softplus(step + step_bias)) at each token."""

    log_rates: Float[Any, "heads"]
    step_bias: Float[Any, "heads"]
    norm_scale: Float[Any, "value"]
