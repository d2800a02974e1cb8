"""Steps of Adam on a LoRA adapter, against the loss of chosen tokens."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int32

from pallasite.model.adapters.adapter import LoRAAdapter
from pallasite.model.training.lora_model import LoRAModel

WARM_UP_SHARE, MOST_WARM_UP_STEPS = 0.05, 100
LARGEST_GRADIENT_NORM = 1.0
ADAM = optax.scale_by_adam(b1=0.9, b2=0.99)


class PackedBatch(NamedTuple):
    """Texts end to end in each row. Each begins at position zero, and so does each token of padding."""

    token_ids: Int32[np.ndarray, "rows length"]
    positions: Int32[np.ndarray, "rows length"]
    is_learned: Bool[np.ndarray, "rows length"]


class TrainingState(NamedTuple):
    """The adapter's arrays lie end to end in the order of its pytree, so that an update compiles in a moment."""

    step: int  # how many were taken
    parameters: Float[Array, "parameters"]
    first_moments: Float[Array, "parameters"]
    second_moments: Float[Array, "parameters"]

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(array) for name, array in self._asdict().items() if name != "step"}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], step: int) -> "TrainingState":
        return cls(step, **{name: jnp.asarray(array) for name, array in arrays.items()})


class LoRATrainer:
    def __init__(self, model: LoRAModel, adapter: LoRAAdapter, learning_rate: float, num_steps: int) -> None:
        """`adapter` gives only the shapes."""
        self.model = model
        self.num_steps = num_steps
        self._learning_rate = learning_rate
        arrays, self._structure = jax.tree.flatten(adapter)
        self._shapes = tuple(array.shape for array in arrays)

    def first_state(self, adapter: LoRAAdapter) -> TrainingState:
        parameters = _joined(adapter)
        return TrainingState(0, parameters, jnp.zeros_like(parameters), jnp.zeros_like(parameters))

    def adapter(self, state: TrainingState) -> LoRAAdapter:
        return jax.tree.unflatten(self._structure, _split(state.parameters, self._shapes))

    def step(self, state: TrainingState, batches: Sequence[PackedBatch]) -> tuple[TrainingState, float]:
        """Every learned token of the batches counts alike. The loss is NaN if the gradient is not finite."""
        adapter = self.adapter(state)
        num_learned = sum(int(batch.is_learned.sum()) for batch in batches)
        loss, gradient = 0.0, None
        for batch in batches:
            own_loss, own = jax.value_and_grad(self._summed_loss)(adapter, batch)
            gradient = _joined(own) if gradient is None else gradient + _joined(own)
            del own
            loss += float(own_loss)  # waits, so that only one batch's activations are ever held
        updated, is_finite = _update(state, gradient, num_learned, self._rate(state.step))
        return updated._replace(step=state.step + 1), loss / num_learned if is_finite else math.nan

    def loss(self, state: TrainingState, batches: Iterable[PackedBatch]) -> float:
        adapter = self.adapter(state)
        loss, num_learned = 0.0, 0
        for batch in batches:
            loss += float(self._summed_loss(adapter, batch))
            num_learned += int(batch.is_learned.sum())
        return loss / num_learned

    def _summed_loss(self, adapter: LoRAAdapter, batch: PackedBatch) -> Float[Array, ""]:
        return -self.model.packed_logprobs(adapter, batch.token_ids, batch.positions, batch.is_learned).sum()

    def _rate(self, step: int) -> float:
        """It rises in a line, and falls in a line to zero just after the last step."""
        warm_up = min(MOST_WARM_UP_STEPS, math.ceil(WARM_UP_SHARE * self.num_steps))
        return self._learning_rate * min((step + 1) / warm_up, (self.num_steps - step) / (self.num_steps - warm_up + 1))


@jax.jit
def _update(
    state: TrainingState, summed_gradient: Float[Array, "parameters"], num_learned: int, rate: float
) -> tuple[TrainingState, Bool[Array, ""]]:
    gradient = summed_gradient / num_learned
    norm = jnp.linalg.norm(gradient)
    clipped = gradient * jnp.minimum(1, LARGEST_GRADIENT_NORM / norm)
    moments = optax.ScaleByAdamState(jnp.asarray(state.step, jnp.int32), state.first_moments, state.second_moments)
    direction, moments = ADAM.update(clipped, moments)
    return TrainingState(state.step, state.parameters - rate * direction, moments.mu, moments.nu), jnp.isfinite(norm)


@jax.jit
def _joined(adapter: LoRAAdapter) -> Float[Array, "parameters"]:
    return jnp.concatenate([array.ravel() for array in jax.tree.leaves(adapter)])


def _split(parameters: Float[Array, "parameters"], shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    """On the host, where XLA would compile a program for each of hundreds of slices."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    pieces = np.split(np.asarray(parameters), ends[:-1])
    return jax.device_put([piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)])
