"""The differentiable ops on a frozen base, with an adapter's terms beside its matrices."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from pallasite.cpu_kernels.calls.dense_attention import dense_attention
from pallasite.cpu_kernels.calls.rowwise import differentiable_activate
from pallasite.cpu_kernels.library import Library
from pallasite.model.adapters.adapter import LoRATerm
from pallasite.model.ops.attention_types import AttentionSpec, Rotation
from pallasite.model.ops.batch import Batch, ExpertBatch, FlatBatch
from pallasite.model.ops.reference import Activation, total
from pallasite.model.ops.reference.attention import rotate, split_heads
from pallasite.model.training.frozen import Frozen, frozen_product
from pallasite.model.training.low_rank import low_rank_product
from pallasite.model.training.native_low_rank import native_adapted_product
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

    library: Library | None = None  # of the native CPU kernels

    def attention(
        self,
        qkv: Float[Array, "tokens fused"],
        rotation: Rotation | None,
        pages: Any,
        batch: FlatBatch,
        spec: AttentionSpec,
        sinks: Float[Array, "heads"] | None = None,
    ) -> tuple[Float[Array, "tokens heads*head"], Any]:
        """The plain op always gives the pages. Where the kernel serves, XLA drops the rest of that op as unused."""
        attended, pages = super().attention(qkv, rotation, pages, batch, spec, sinks)
        if not self.library or sinks is not None or spec.soft_cap or spec.alibi_slopes or spec.borrows_cache:
            return attended, pages
        queries, keys, values = split_heads(total(qkv), spec)
        queries, keys = rotate(queries, rotation) * spec.scale, rotate(keys, rotation)
        reach = jnp.minimum(batch.positions, spec.window - 1) if spec.window else batch.positions
        attended = dense_attention(self.library, queries, keys, values, jnp.arange(len(keys)) - reach)
        return checkpoint_name(attended.reshape(len(keys), -1), PRODUCT), pages

    def activate(
        self, y: Float[Array, "tokens outputs"], activation: Activation, batch: Batch
    ) -> Float[Array, "tokens _outputs"]:
        if not self.library:
            return super().activate(y, activation, batch)
        return differentiable_activate(self.library, y, activation.function, activation.gated)

    def lookup(self, matrix: Any, ids: Int[Array, "tokens"]) -> Float[Array, "tokens inputs"]:
        return _lookup(matrix.frozen, ids)

    def grouped_linear(
        self, x: Float[Array, "rows inputs"], matrices: Any, batch: ExpertBatch
    ) -> Float[Array, "rows outputs"]:
        return _adapted_product(x, matrices, batch.group_sizes)

    def _product(self, x: Float[Array, "tokens inputs"], matrix: Any) -> Float[Array, "tokens outputs"]:
        if self.library and matrix.terms:
            return checkpoint_name(native_adapted_product(self.library, x, matrix.frozen, matrix.terms), PRODUCT)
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
