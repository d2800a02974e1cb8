"""How a router's logits choose a token's experts, and how much each of them counts."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallasite.model.ops import fixed_order
from pallasite.model.ops.batch import Batch
from pallasite.model.ops.reference import Ops

Logits = Float[Array, "tokens experts"]


class Choices(NamedTuple):
    experts: Int[Array, "tokens active"]
    shares: Float[Array, "tokens active"]


def choose_by_softmax(ops: Ops, logits: Logits, batch: Batch, active: int, renormalized: bool) -> Choices:
    chosen_logits, chosen = ops.top_k(logits, active, batch)
    largest = chosen_logits[:, :1]
    odds = fixed_order.exp(chosen_logits - largest)
    competing_odds = odds if renormalized else fixed_order.exp(logits - largest)
    return Choices(chosen, odds / fixed_order.row_sums(competing_odds))


@dataclass(frozen=True)
class SigmoidRouting:
    """Each expert is scored by itself, and not against the others."""

    biased: bool = True  # a stored bias sways which experts are chosen, but not their shares
    groups: int = 1  # equal runs of experts, each rated by the sum of its two best
    active_groups: int = 1  # a token's experts all come from this many
    scale: float = 1.0  # multiplies the shares
    eps: float = 1e-20  # added to the sum that renormalizes them

    def choose(
        self,
        ops: Ops,
        logits: Logits,
        batch: Batch,
        bias: Float[Array, "experts"] | None,
        active: int,
        renormalized: bool,
    ) -> Choices:
        scores = fixed_order.sigmoid(logits)
        ratings = scores if bias is None else scores + bias
        if self.active_groups < self.groups:
            ratings = self._within_best_groups(ops, ratings, batch)
        _, chosen = ops.top_k(ratings, active, batch)
        shares = jnp.take_along_axis(scores, chosen, axis=1)
        if renormalized:
            shares /= fixed_order.row_sums(shares) + self.eps
        return Choices(chosen, shares * self.scale)

    def _within_best_groups(self, ops: Ops, ratings: Logits, batch: Batch) -> Logits:
        grouped = ratings.reshape(len(ratings), self.groups, -1)
        two_best, _ = ops.top_k(grouped, 2, batch)
        _, best_groups = ops.top_k(two_best[..., 0] + two_best[..., 1], self.active_groups, batch)
        is_allowed = (best_groups[..., None] == jnp.arange(self.groups)).any(1)
        return jnp.where(is_allowed[..., None], grouped, -jnp.inf).reshape(ratings.shape)
