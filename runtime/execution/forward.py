"""The first half of a step, as a pure function: the flat batch of tokens goes through the layers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallasite.model.adapters.slot_layout import SlotLayout
from pallasite.model.adapters.slotted_ops import SlottedOps
from pallasite.model.decoder import Decoder
from pallasite.model.ops.attention_types import KVPages
from pallasite.model.ops.batch import FlatBatch, WantedRows
from pallasite.model.ops.reference import Ops
from pallasite.model.ops.state_types import StateSlots
from pallasite.runtime.execution.adapter_tables import AdapterTables
from pallasite.runtime.execution.pending_rows import PendingRows, Rows
from pallasite.runtime.execution.step_input import ON_DEVICE, PADDING, StepInput, unpack_step
from pallasite.runtime.execution.taps import TapRecorder, TapTables

FEWEST_TOKENS_TO_SKIP = 64  # in a smaller bucket, most rows are usually wanted


class ForwardState(NamedTuple):
    """What `forward` updates in place, beside the pool."""

    token_ids: Int[Array, "slots length"]
    page_tables: Int[Array, "slots groups max_pages"]
    pending: PendingRows | None  # only the last pipeline stage has them


class Carry(NamedTuple):
    """What one pipeline stage hands to the next. The first gets nothing."""

    stream: Float[Array, "tokens width"] | None = None
    hidden_states: Float[Array, "kept tokens width"] | None = None  # in steps that have taps


class ForwardResult(NamedTuple):
    pool: list[KVPages]
    state: ForwardState
    carry: Carry


@dataclass(frozen=True)
class ForwardPass:
    """Weights arrive as a flat list, because walking the modules on every call would cost milliseconds."""

    decoder_structure: Any  # as a pytree
    ops: Ops
    num_kept_rows: int
    slot_layout: SlotLayout | None = None  # in an engine that serves adapters, whose tables follow the weights

    def forward(
        self,
        weights: list[Array],
        pool: list[KVPages],
        state: ForwardState,
        carry: Carry,
        packed: Int[Array, "rows tokens+1"],
        taps: TapTables | None,
    ) -> ForwardResult:
        num_weights = self.decoder_structure.num_leaves
        decoder: Decoder = jax.tree.unflatten(self.decoder_structure, weights[:num_weights])
        has_state = decoder.config.layer_groups.has_state
        state = self._with_new_tokens_and_pages(state, unpack_step(packed, has_state))
        step = unpack_step(self.ops.hold_back(packed, until=(state.token_ids, state.page_tables)), has_state)
        token_slots = step.token_slots
        batches = _batch_of_each_group(step, state)
        ops = self.ops
        if self.slot_layout:
            adapters = AdapterTables.of_leaves(weights[num_weights:])
            decoder, ops = self.slot_layout.adapt_layers(decoder, adapters.stacks), SlottedOps.around(ops)
            batches = [batch._replace(adapter_slots=adapters.adapter_slots[token_slots]) for batch in batches]
        recorder = None
        if taps:
            recorder = TapRecorder(taps, decoder, self.ops, batches[0], self._kept_so_far(carry, decoder, step))
        inputs = state.token_ids[token_slots, step.positions] if carry.stream is None else carry.stream

        gains_from_skipping = self.ops.skips_padding and len(step.positions) >= FEWEST_TOKENS_TO_SKIP
        skips_unwanted_rows = gains_from_skipping and state.pending is not None and not recorder
        wanted = _wanted_rows(step) if skips_unwanted_rows else None

        stream, pool = decoder(ops, inputs, pool, batches, recorder, wanted=wanted)

        hidden_states = recorder.hidden_states if recorder else None
        if state.pending is None:
            return ForwardResult(pool, state, Carry(stream, hidden_states))
        step = unpack_step(self.ops.hold_back(packed, until=(stream,)), has_state)
        wanted = _wanted_rows(step)
        hidden = stream if skips_unwanted_rows else wanted.take(stream)
        rows = Rows(hidden, step.token_slots[wanted.rows], step.positions[wanted.rows])
        pending = state.pending.refilled(rows, num_live=wanted.num_live)
        return ForwardResult(pool, state._replace(pending=pending), Carry(None, hidden_states))

    def _with_new_tokens_and_pages(self, state: ForwardState, step: StepInput) -> ForwardState:
        """What is not to be written gets an index past its table's end, and is dropped."""
        places = jnp.where(step.token_ids == ON_DEVICE, state.token_ids.shape[1], step.positions)
        token_ids = state.token_ids.at[step.token_slots, places].set(step.token_ids, mode="drop")
        groups = jnp.arange(len(step.token_pages))[:, None]
        numbers = step.positions // self.ops.page_size
        numbers = jnp.where(step.token_pages == PADDING, state.page_tables.shape[2], numbers)
        page_tables = state.page_tables.at[step.token_slots, groups, numbers].set(step.token_pages, mode="drop")
        return state._replace(token_ids=token_ids, page_tables=page_tables)

    def _kept_so_far(self, carry: Carry, decoder: Decoder, step: StepInput) -> Float[Array, "kept tokens width"]:
        if carry.hidden_states is None:
            return jnp.zeros((self.num_kept_rows, len(step.positions), decoder.config.width))
        return carry.hidden_states


def copy_page(pool: list[KVPages], source_and_target: Int[Array, "2"]) -> list[KVPages]:
    source, target = source_and_target

    def with_copy(pages: Array) -> Array:
        return lax.dynamic_update_index_in_dim(pages, lax.dynamic_index_in_dim(pages, source), target, 0)

    return [array if isinstance(array, StateSlots) else jax.tree.map(with_copy, array) for array in pool]


def _wanted_rows(step: StepInput) -> WantedRows:
    return WantedRows(jnp.maximum(step.logits_rows, 0), num_live=(step.logits_rows != PADDING).sum())


def _batch_of_each_group(step: StepInput, state: ForwardState) -> list[FlatBatch]:
    max_sequences = min(len(step.positions), len(state.page_tables))
    page_tables = state.page_tables[step.slots[:max_sequences]]
    start_slots = token_slots = None
    if len(step.state_slots):
        start_slots, token_slots = step.state_slots[0, :max_sequences], step.state_slots[1]
    return [
        FlatBatch(
            positions=step.positions,
            sequence_ids=step.sequence_ids,
            token_pages=token_pages,
            query_starts=step.query_starts[: max_sequences + 1],
            context_lengths=step.context_lengths[:max_sequences],
            page_table=page_tables[:, group],
            start_slots=start_slots,
            token_slots=token_slots,
        )
        for group, token_pages in enumerate(step.token_pages)
    ]
