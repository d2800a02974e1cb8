"""What each row's LoRA adapter adds to a product, in plain XLA."""

from itertools import accumulate

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallasite.model.ops.batch import Batch, ExpertBatch
from pallasite.model.ops.low_rank_types import NO_ADAPTER, SlotTerms

EXPERT_ROWS_AT_ONCE = 256  # each gathers its own factors, so this bounds the working space


def low_rank_product(x: Float[Array, "rows inputs"], terms: SlotTerms, batch: Batch) -> Float[Array, "rows outputs"]:
    assert batch.adapter_slots is not None
    x = x.astype(terms.stack.a.dtype)
    if isinstance(batch, ExpertBatch):
        return _of_experts(x, terms, batch.adapter_slots, batch.group_sizes)
    return _of_dense(x, terms, batch.adapter_slots)


def _of_dense(
    x: Float[Array, "rows inputs"], terms: SlotTerms, row_slots: Int[Array, "rows"]
) -> Float[Array, "rows outputs"]:
    """Every row meets every slot's A and keeps its own: a few wide products suit an accelerator better than gathers."""
    a, b, ranks = (array[terms.index] for array in terms.stack)
    is_own_slot = row_slots[:, None] == jnp.arange(len(a))
    is_within_rank = jnp.arange(a.shape[-2]) < ranks[..., None]
    narrow = _einsum("ti,spri->tspr", x, a[:, 0])
    narrow = jnp.where(is_own_slot[..., None, None] & is_within_rank, narrow, 0).astype(b.dtype)
    parts = enumerate(_columns_of_parts(b[:, 0], terms))
    return jnp.concatenate([_einsum("tsr,sro->to", narrow[:, :, part], columns) for part, columns in parts], -1)


def _of_experts(
    x: Float[Array, "rows inputs"], terms: SlotTerms, row_slots: Int[Array, "rows"], group_sizes: Int[Array, "experts"]
) -> Float[Array, "rows outputs"]:
    stack = terms.stack
    row_experts = (jnp.cumsum(group_sizes)[:-1] <= jnp.arange(len(x))[:, None]).sum(1)
    row_ranks = jnp.where((row_slots != NO_ADAPTER)[:, None], stack.ranks[terms.index][row_slots], 0)

    def of_row(row: tuple[Array, Array, Array, Array]) -> Float[Array, "outputs"]:
        inputs, slot, expert, ranks = row
        a, b = stack.a[terms.index, slot, expert], stack.b[terms.index, slot, expert]
        is_within_rank = jnp.arange(len(b)) < ranks[:, None]
        narrow = jnp.where(is_within_rank, _einsum("i,pri->pr", inputs, a), 0).astype(b.dtype)
        parts = enumerate(_columns_of_parts(b, terms))
        return jnp.concatenate([_einsum("r,ro->o", narrow[part], columns) for part, columns in parts])

    def of_all_rows() -> Float[Array, "rows outputs"]:
        rows = (x, row_slots, row_experts, row_ranks)
        return lax.map(of_row, rows, batch_size=min(len(x), EXPERT_ROWS_AT_ONCE))

    if len(x) <= EXPERT_ROWS_AT_ONCE:
        return of_all_rows()
    # Most adapters leave the experts alone, and in a long step that is worth a branch.
    return lax.cond(row_ranks.any(), of_all_rows, lambda: jnp.zeros((len(x), stack.b.shape[-1]), jnp.float32))


def _columns_of_parts(b: Float[Array, "*slots rank outputs"], terms: SlotTerms) -> list[Array]:
    return jnp.split(b, list(accumulate(terms.part_sizes[:-1])), axis=-1)


def _einsum(subscripts: str, left: Array, right: Array) -> Array:
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=jnp.float32)
