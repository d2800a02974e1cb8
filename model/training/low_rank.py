"""Adding an adapter's terms to a product, differentiably."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from pallasite.model.adapters.adapter import LoRATerm

LOW_RANK = "low rank"  # the name of the narrow values between a term's two factors, which are always worth keeping


def low_rank_product(
    x: Float[Array, "rows inputs"], terms: Sequence[LoRATerm], outputs: int, group_sizes: Int[Array, "experts"] | None
) -> Float[Array, "rows outputs"]:
    """What the terms add to a matrix's product. They are fused, so that the wide arrays are read and written once."""
    a = jnp.concatenate([term.a for term in terms], axis=-2)
    b = jnp.concatenate([_over_all_outputs(term, outputs) for term in terms], axis=-2)
    if group_sizes is not None:
        narrow = checkpoint_name(lax.ragged_dot(x, a.swapaxes(1, 2), group_sizes), LOW_RANK)
        return lax.ragged_dot(narrow, b, group_sizes)
    return _widen(checkpoint_name(_narrow(x, a), LOW_RANK), b)


def _over_all_outputs(term: LoRATerm, outputs: int) -> Float[Array, "*experts rank outputs"]:
    b = jnp.swapaxes(term.b, -1, -2) * term.scale
    return jnp.pad(b, [(0, 0)] * (b.ndim - 1) + [(term.start, outputs - term.rows.stop)])


# XLA's CPU product is ten times slower where it must transpose its first operand. So the gradients of both factors
# are written out here, such that only the narrow array is ever transposed.


@jax.custom_vjp
def _narrow(x: Float[Array, "rows inputs"], a: Float[Array, "rank inputs"]) -> Float[Array, "rows rank"]:
    return x @ a.T


def _narrow_backward(kept: tuple[Array, Array], gradient: Float[Array, "rows rank"]) -> tuple[Array, Array]:
    x, a = kept
    return gradient @ a, _summed_over_rows(gradient, x)


@jax.custom_vjp
def _widen(narrow: Float[Array, "rows rank"], b: Float[Array, "rank outputs"]) -> Float[Array, "rows outputs"]:
    return narrow @ b


def _widen_backward(kept: tuple[Array, Array], gradient: Float[Array, "rows outputs"]) -> tuple[Array, Array]:
    narrow, b = kept
    return gradient @ b.T, _summed_over_rows(narrow, gradient)


def _summed_over_rows(narrow: Float[Array, "rows rank"], wide: Float[Array, "rows size"]) -> Float[Array, "rank size"]:
    return lax.optimization_barrier(narrow.T) @ wide


_narrow.defvjp(lambda x, a: (x @ a.T, (x, a)), _narrow_backward)
_widen.defvjp(lambda narrow, b: (narrow @ b, (narrow, b)), _widen_backward)
