"""Which inputs of an output projection to keep: those whose loss the others could least make up for.

Removing some inputs, and refitting the rest, raises the squared error of the outputs by an amount that follows from the
weights and the inverse of the inputs' Gram matrix (the optimal brain surgeon's measure).
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_factor, cho_solve
from jaxtyping import Array, Float, Int

from pallasite.model.ops.attention_types import AttentionSpec
from pallasite.model.training.least_squares import damped

DAMPING = 0.1
ROUNDS = 8  # of two channels that say the same, one must go before the other shows its worth


def channels_to_keep(
    weights: Float[np.ndarray, "outputs channels"], gram: Float[np.ndarray, "channels channels"], count: int
) -> Int[np.ndarray, "count"]:
    inverse = np.asarray(_inverse(gram))
    kept = np.arange(len(gram))
    for left in np.unique(np.linspace(count, len(gram), ROUNDS, endpoint=False, dtype=int))[::-1]:
        order = np.argsort(-np.square(weights).sum(0) / np.diag(inverse), kind="stable")
        staying, going = np.sort(order[:left]), order[left:]
        across = inverse[np.ix_(going, staying)]
        taking_over = np.linalg.solve(inverse[np.ix_(going, going)], across)
        weights = weights[:, staying] - weights[:, going] @ taking_over
        inverse = inverse[np.ix_(staying, staying)] - across.T @ taking_over
        kept = kept[staying]
    return kept


def heads_to_keep(
    weights: Float[np.ndarray, "outputs heads*head"],
    gram: Float[np.ndarray, "heads*head heads*head"],
    spec: AttentionSpec,
    wanted: AttentionSpec,
) -> Int[np.ndarray, "wanted_heads"]:
    """Every KV head that stays keeps the same number of its own query heads."""
    inverse = np.asarray(_inverse(gram))

    def cost(head: int) -> float:
        own = slice(head * spec.head_size, (head + 1) * spec.head_size)
        return float((weights[:, own].T * np.linalg.solve(inverse[own, own], weights[:, own].T)).sum())

    costs = np.array([cost(head) for head in range(spec.heads)]).reshape(spec.kv_heads, -1)
    best_in_group = np.argsort(-costs, axis=1, kind="stable")[:, : wanted.heads // wanted.kv_heads]
    group_costs = np.take_along_axis(costs, best_in_group, axis=1).sum(1)
    groups = np.argsort(-group_costs, kind="stable")[: wanted.kv_heads]
    return np.sort(groups[:, None] * costs.shape[1] + best_in_group[groups], axis=None)


@jax.jit
def _inverse(gram: Float[Array, "inputs inputs"]) -> Float[Array, "inputs inputs"]:
    return cho_solve(cho_factor(damped(gram, DAMPING)), jnp.eye(len(gram)))
