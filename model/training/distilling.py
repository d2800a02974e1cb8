"""Training a compressed model, end to end, to give the original's next-token probabilities."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from pallasite.model.formats.matrix import Matrix
from pallasite.model.training.named_tensors import NamedTensors, Windows, divergence, divergences
from pallasite.model.training.ops import Adjusted, Adjustment
from pallasite.model.weights import Name

RANK = 16  # of the term that a float matrix learns; a quantized one has no room for it, and learns only its scales
# Every parameter is a relative change, so one rate suits weights of any size.
RATE_FOR_FLOATS, RATE_FOR_SCALES = 1e-2, 2e-3

Changes = dict[Name, Any]  # an `Adjustment` for a matrix, and a gain for each element of a vector


def distil(
    student: NamedTensors,
    teacher: NamedTensors,
    windows: Windows,
    held_out: Windows,
    progress: Callable[[int, int], None],
) -> tuple[NamedTensors, float, float]:
    """The student, and its divergence on `held_out` before and after. It is unchanged if training did not help."""
    changes = _no_changes(student)
    sizes = {name: _row_sizes(student.tensors[name]) for name, change in changes.items() if _has_low_rank(change)}
    schedule = optax.linear_schedule(RATE_FOR_FLOATS if sizes else RATE_FOR_SCALES, 0, len(windows) + 1)
    optimizer = optax.flatten(optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b1=0.8, b2=0.99)))

    def scaled(changes: Changes) -> Changes:
        """A low-rank term is learned relative to the size of the rows that it is added to."""
        return changes | {name: changes[name]._replace(up=changes[name].up * size) for name, size in sizes.items()}

    def loss(changes: Changes, window: Windows, wanted: Float[Array, "tokens vocab"]) -> Float[Array, ""]:
        return divergence(wanted, _changed(student, scaled(changes), Adjusted).log_probabilities(window))

    @jax.jit
    def update(changes: Changes, gradients: Changes, state: Any) -> tuple[Any, Any]:
        steps, state = optimizer.update(gradients, state)
        return optax.apply_updates(changes, steps), state

    state = optimizer.init(changes)
    for step, window in enumerate(windows[:, None]):
        progress(step, len(windows))
        gradients = jax.grad(loss)(changes, window, teacher.log_probabilities(window))
        changes, state = jax.block_until_ready(update(changes, gradients, state))
    trained = _changed(student, scaled(changes), _merged)
    before, after = divergences(teacher, [student, trained], held_out)
    return (trained, before, after) if after < before else (student, before, before)


def _no_changes(weights: NamedTensors) -> Changes:
    random = np.random.default_rng(0)
    changes = Changes()
    for name, tensor in weights.tensors.items():
        if not isinstance(tensor, Matrix):
            changes[name] = jnp.zeros_like(tensor)
        elif name.layer is not None:
            outputs, inputs = tensor.shape
            changes[name] = Adjustment(jnp.zeros(outputs))
            if not tensor.format.is_quantized:
                down = jnp.asarray(random.normal(0, 0.2, (RANK, inputs)), jnp.float32)
                changes[name] = Adjustment(jnp.zeros(outputs), jnp.zeros((outputs, RANK)), down)
    return changes


def _has_low_rank(change: Any) -> bool:
    return isinstance(change, Adjustment) and change.up is not None


@jax.jit
def _row_sizes(matrix: Matrix) -> Float[Array, "outputs 1"]:
    return jnp.sqrt(jnp.square(matrix.dequantize(jnp.float32)).mean(-1, keepdims=True))


def _changed(weights: NamedTensors, changes: Changes, adjust: Callable[[Matrix, Adjustment], Any]) -> NamedTensors:
    tensors = dict(weights.tensors)
    for name, change in changes.items():
        tensors[name] = (
            adjust(tensors[name], change) if isinstance(change, Adjustment) else tensors[name] * (1 + change)
        )
    return replace(weights, tensors=tensors)


@jax.jit
def _merged(matrix: Matrix, adjustment: Adjustment) -> Matrix:
    gains = 1 + adjustment.gains[:, None]
    if adjustment.up is None or adjustment.down is None:
        return replace(matrix, scales=(matrix.scales * gains).astype(matrix.scales.dtype))
    return Matrix.of((matrix.values * gains + adjustment.up @ adjustment.down).astype(matrix.values.dtype))
