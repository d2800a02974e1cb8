"""What the ops of recurrent mixers take: the slots of a state, and the sizes of a recurrence."""

from typing import Any, NamedTuple

from jaxtyping import Float

NO_SLOT = -1  # in a batch: a sequence that starts from zeros, or a token after which no state is kept


class StateSlots(NamedTuple):
    """One layer's states, in float32. A slot that no token has been kept in holds anything, even NaN."""

    convolution: Float[Any, "slots taps-1 channels"]  # its last inputs, the oldest first
    recurrence: Float[Any, "slots *shape"] | None = None
