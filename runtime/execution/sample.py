"""The second half of a step, as pure functions: the rows that `forward` left go through the head and the sampler."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, UInt32

from pallasite.model.adapters.slot_layout import SlotLayout
from pallasite.model.adapters.slotted_ops import SlottedOps
from pallasite.model.decoder import Decoder
from pallasite.model.ops.batch import RowBatch
from pallasite.model.ops.draw_types import Logits
from pallasite.model.ops.reference import Ops
from pallasite.runtime.execution.adapter_tables import AdapterTables
from pallasite.runtime.execution.pending_rows import PendingRows
from pallasite.runtime.sampling import sampler
from pallasite.runtime.sampling.results import NOT_FINITE, NUM_COLUMNS, TOKEN
from pallasite.runtime.sampling.rows import SamplerLevel, SamplerRows
from pallasite.runtime.sampling.sampler import SamplerInput

LogitsProcessor = Callable[..., Array]


class ProcessedLogits(NamedTuple):
    original: Logits  # logprobs are taken from these
    processed: Logits


class SampleResult(NamedTuple):
    token_ids: Int[Array, "slots length"]  # with the new tokens appended
    num_taken: Int[Array, ""]  # of the pending rows
    results: Int[Array, "rows columns"]


@dataclass(frozen=True)
class SamplePass:
    """Each method takes the next `num_rows` pending rows."""

    head_structure: Any  # of the decoder without its layers, as a pytree
    ops: Ops
    num_known_ids: int  # the embedding may have rows that the tokenizer has no token for
    row_by_row: bool  # on a CPU that is no slower, and a row's sums then never vary with the bucket
    num_rows: int
    level: SamplerLevel
    slot_layout: SlotLayout | None = None  # in an engine that serves adapters, whose tables follow the weights

    def head(self, weights: list[Array], pending: PendingRows) -> ProcessedLogits:
        num_weights = self.head_structure.num_leaves
        decoder: Decoder = jax.tree.unflatten(self.head_structure, weights[:num_weights])
        batch = RowBatch.of(pending.num_live_among_next(self.num_rows))
        rows, ops = pending.next_rows(self.num_rows), self.ops
        if self.slot_layout:
            adapters = AdapterTables.of_leaves(weights[num_weights:])
            decoder, ops = self.slot_layout.adapt_head(decoder, adapters.stacks), SlottedOps.around(ops)
            batch = batch._replace(adapter_slots=adapters.adapter_slots[rows.slots])
        logits = decoder.logits(ops, rows.hidden, batch)
        return ProcessedLogits(logits, logits)

    def sample(
        self,
        weights: list[Array],
        token_ids: Int[Array, "slots length"],
        sampler_rows: SamplerRows,
        pending: PendingRows,
        masks: UInt32[Array, "rows words"] | None,
        processed: ProcessedLogits | None,
    ) -> SampleResult:
        rows = pending.next_rows(self.num_rows)
        num_live = pending.num_live_among_next(self.num_rows)
        batch = SamplerInput(
            logits=(processed or self.head(weights, pending)).original,
            slots=rows.slots,
            positions=rows.positions,
            is_live=jnp.arange(self.num_rows) < num_live,
            masks=masks,
            processed_logits=processed.processed if processed else None,
        )

        def sample_row(index: Int[Array, ""], results: Int[Array, "rows columns"]) -> Int[Array, "rows columns"]:
            row = jax.tree.map(lambda column: lax.dynamic_slice_in_dim(column, index, 1), batch)
            return results.at[index].set(self._run_sampler(row, sampler_rows, token_ids)[0])

        if self.row_by_row:
            results = lax.fori_loop(0, num_live, sample_row, jnp.zeros((self.num_rows, NUM_COLUMNS), jnp.int32))
        else:
            results = self._run_sampler(batch, sampler_rows, token_ids)
        if processed:  # a processor may have banned all that a grammar, `min_tokens` or the tokenizer allows
            is_banned = processed.processed[jnp.arange(self.num_rows), results[:, TOKEN]] == -jnp.inf
            results = results.at[:, TOKEN].set(jnp.where(is_banned, NOT_FINITE, results[:, TOKEN]))
        places = jnp.where(batch.is_live, rows.positions + 1, token_ids.shape[1])
        token_ids = token_ids.at[rows.slots, places].set(jnp.maximum(results[:, TOKEN], 0), mode="drop")
        return SampleResult(token_ids, pending.num_taken + self.num_rows, results)

    @jax.named_scope("sample")
    def _run_sampler(
        self, batch: SamplerInput, sampler_rows: SamplerRows, token_ids: Int[Array, "slots length"]
    ) -> Int[Array, "rows columns"]:
        if self.row_by_row:
            return sampler.sample(self.ops, batch, sampler_rows, token_ids, self.num_known_ids)
        return sampler.sample_unbranched(self.ops, batch, sampler_rows, token_ids, self.num_known_ids, self.level)


def process_logits(
    processor: LogitsProcessor,
    logits: ProcessedLogits,
    token_ids: Int[Array, "slots length"],
    pending: PendingRows,
    is_processed: Bool[Array, "rows"],
) -> ProcessedLogits:
    """A caller's function, on the rows that ask for it. A row that it leaves no way to sample fails, as on overflow."""
    rows = pending.next_rows(len(is_processed))
    is_written = jnp.arange(token_ids.shape[1]) <= rows.positions[:, None]
    seen_ids = jnp.where(is_written, token_ids[rows.slots], -1)
    changed = _call_with_host_constants(jax.vmap(processor), logits.original, seen_ids, rows.positions + 1)
    changed = changed.astype(jnp.float32)
    can_be_sampled = (changed < jnp.inf).all(-1) & (changed > -jnp.inf).any(-1)
    return ProcessedLogits(
        original=jnp.where((is_processed & ~can_be_sampled)[:, None], jnp.nan, logits.original),
        processed=jnp.where((is_processed & can_be_sampled)[:, None], changed, logits.processed),
    )


def _call_with_host_constants(function: Callable[..., Array], *arguments: Array) -> Array:
    """The arrays that a caller's function closes over may lie on other devices, so they go through the host."""
    traced = jax.make_jaxpr(function)(*arguments)
    [result] = jax.core.eval_jaxpr(traced.jaxpr, jax.device_get(traced.consts), *arguments)
    return result
