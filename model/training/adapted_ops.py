"""The differentiable ops on a frozen base, with an adapter's terms beside its matrices."""

from dataclasses import dataclass
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from pallasite.model.adapters.adapter import LoRATerm
from pallasite.model.ops.batch import ExpertBatch
from pallasite.model.training.frozen import Frozen, frozen_product
from pallasite.model.training.low_rank import low_rank_product
from pallasite.model.training.ops import DifferentiableOps

PRODUCT = "product"  # the name of every matrix's output, which is dear to compute again


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Adapted:
    frozen: Frozen
    terms: tuple[LoRATerm, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.frozen.shape


@dataclass(frozen=True)
class AdaptedOps(DifferentiableOps):
    """Every matrix is an `Adapted`."""

    def lookup(self, matrix: Any, ids: Int[Array, "tokens"]) -> Float[Array, "tokens inputs"]:
        return _lookup(matrix.frozen, ids)

    def grouped_linear(
        self, x: Float[Array, "rows inputs"], matrices: Any, batch: ExpertBatch
    ) -> Float[Array, "rows outputs"]:
        return _adapted_product(x, matrices, batch.group_sizes)

    def _product(self, x: Float[Array, "tokens inputs"], matrix: Any) -> Float[Array, "tokens outputs"]:
        return _adapted_product(x, matrix, None)


@jax.jit
def _lookup(frozen: Frozen, ids: Int[Array, "tokens"]) -> Float[Array, "tokens inputs"]:
    return frozen.kernels.lookup(frozen.matrix, ids)


def _adapted_product(
    x: Float[Array, "rows inputs"], matrix: Adapted, group_sizes: Int[Array, "experts"] | None
) -> Float[Array, "rows outputs"]:
    y = frozen_product(x, matrix.frozen, group_sizes)
    if matrix.terms:
        y += low_rank_product(x, matrix.terms, y.shape[1], group_sizes)
    return checkpoint_name(y, PRODUCT)
