"""Any ops, with each row's own adapter added to its products. The base matrices stay in whatever format they have."""

from dataclasses import dataclass
from typing import Any, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallasite.model.formats.matrix import AnyMatrix
from pallasite.model.ops.attention_types import KVPages, Rotation
from pallasite.model.ops.batch import Batch, ExpertBatch, FlatBatch
from pallasite.model.ops.latent_types import LatentInputs, LatentSpec
from pallasite.model.ops.low_rank_types import NO_ADAPTER, SlotTerms
from pallasite.model.ops.reference import Activation, Ops


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Slotted:
    matrix: AnyMatrix
    terms: tuple[SlotTerms, ...]  # one; or, for latent attention's projection, those of the keys and of the values


@dataclass(frozen=True)
class SlottedOps:
    """A product with a `Slotted` matrix reads the batch's `adapter_slots`. All else is left to the base."""

    base: Ops

    @classmethod
    def around(cls, base: Ops) -> Ops:
        return cast(Ops, cls(base))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.base, name)

    def linear(
        self,
        x: Float[Array, "tokens inputs"],
        matrix: Slotted | AnyMatrix,
        batch: Batch,
        bias: Float[Array, "outputs"] | None = None,
        activation: Activation | None = None,
    ) -> Float[Array, "tokens _outputs"]:
        if not isinstance(matrix, Slotted):  # it lies outside the layers, where no adapter has terms
            return self.base.linear(x, matrix, batch, bias, activation)
        [terms] = matrix.terms
        y = self.base.add_low_rank(self.base.linear(x, matrix.matrix, batch, bias), x, terms, batch)
        return self.base.activate(y, activation, batch) if activation else y

    def linear_parts(
        self,
        x: Float[Array, "tokens inputs"],
        matrix: Slotted,
        batch: Batch,
        bias: Float[Array, "outputs"] | None = None,
    ) -> Float[Array, "*parts tokens outputs"]:
        [terms] = matrix.terms
        parts = self.base.linear_parts(x, matrix.matrix, batch, bias)
        if parts.ndim == 2:
            return self.base.add_low_rank(parts, x, terms, batch)
        # XLA may fail to compile an update in place of a Mosaic kernel's result.
        return jnp.concatenate([self.base.add_low_rank(parts[0], x, terms, batch)[None], parts[1:]])

    def grouped_linear(
        self, x: Float[Array, "rows inputs"], matrices: Slotted, batch: ExpertBatch
    ) -> Float[Array, "rows outputs"]:
        [terms] = matrices.terms
        return self.base.add_low_rank(self.base.grouped_linear(x, matrices.matrix, batch), x, terms, batch)

    def latent_attention(
        self,
        inputs: LatentInputs,
        up: Slotted,
        rotation: Rotation,
        pages: KVPages,
        batch: FlatBatch,
        spec: LatentSpec,
    ) -> tuple[Float[Array, "tokens heads*value"], KVPages]:
        """The terms work on a row for each head and token, as if each head were an expert."""
        of_keys, of_values = up.terms
        tokens, rows = len(inputs.queries), _rows_of_heads(batch, spec.heads)

        def by_head(array: Float[Array, "tokens heads*size"]) -> Float[Array, "heads*tokens size"]:
            return array.reshape(tokens, spec.heads, -1).swapaxes(0, 1).reshape(spec.heads * tokens, -1)

        queries = by_head(inputs.queries)[:, : spec.key_size]
        shifts = self.base.add_low_rank(jnp.zeros((len(queries), spec.rank)), queries, of_keys, rows)
        values, attended, pages = self.base.shifted_latent_attention(
            inputs, shifts.reshape(spec.heads, tokens, -1), up.matrix, rotation, pages, batch, spec
        )
        adapted = self.base.add_low_rank(
            by_head(values).astype(jnp.float32), attended.reshape(shifts.shape), of_values, rows
        )
        return adapted.reshape(spec.heads, tokens, -1).swapaxes(0, 1).reshape(tokens, -1).astype(values.dtype), pages


def _rows_of_heads(batch: FlatBatch, heads: int) -> ExpertBatch:
    assert batch.adapter_slots is not None
    tokens = len(batch.adapter_slots)
    slots = jnp.where(jnp.arange(tokens) < batch.live_rows, batch.adapter_slots, NO_ADAPTER)
    return ExpertBatch.of(jnp.full(heads, tokens, jnp.int32))._replace(adapter_slots=jnp.tile(slots, heads))
