"""The one array that the host sends for a step, since each transfer has its price. It is packed and unpacked here."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Int

from pallasite.model.ops.state_types import NO_SLOT
from pallasite.runtime.cache.geometry import CacheGeometry
from pallasite.runtime.scheduling.plan import StepPlan

ON_DEVICE = -1  # in place of a token id that the host has not seen yet
PADDING = -1
NUM_STATE_ROWS = 2


class StepInput(NamedTuple):
    """Each field is a row of the array, with room for one entry more than the bucket has tokens."""

    token_ids: Int[Any, "tokens"]
    positions: Int[Any, "tokens"]
    sequence_ids: Int[Any, "tokens"]  # each token's sequence, by its place in this step
    logits_rows: Int[Any, "tokens"]  # the tokens whose logits are wanted, then padding
    slots: Int[Any, "tokens"]  # of each sequence
    context_lengths: Int[Any, "tokens"]  # of each sequence
    query_starts: Int[Any, "tokens+1"]  # each sequence's first row, then the end of the last
    token_pages: Int[Any, "groups tokens"]  # the page that takes each token; a row for each group of layers
    # For a model with a recurrent state, the slot that each sequence starts from, and the one that each token fills.
    state_slots: Int[Any, "state_rows tokens"]

    @property
    def token_slots(self) -> Int[Any, "tokens"]:
        """The slot of each token's sequence."""
        return self.slots[self.sequence_ids]


def pack_step(plan: StepPlan, bucket: int, geometry: CacheGeometry) -> Int[np.ndarray, "rows bucket+1"]:
    # Lists, because NumPy takes about a microsecond for each slice that it fills.
    values = StepInput([], [], [], [], [], [], [], token_pages=[[] for _ in geometry.windows], state_slots=[])
    for sequence_id, chunk in enumerate(plan.chunks):
        sequence, positions = chunk.sequence, chunk.positions
        known_ids = sequence.token_ids[positions.start : positions.stop] + chunk.draft_token_ids
        end_row = chunk.first_token_row + len(positions)
        values.token_ids.extend(known_ids + [ON_DEVICE] * (len(positions) - len(known_ids)))
        values.positions.extend(positions)
        values.sequence_ids.extend([sequence_id] * len(positions))
        values.logits_rows.extend(range(end_row - len(chunk.logits_positions), end_row))
        values.slots.append(sequence.slot)
        values.context_lengths.append(positions.stop)
        values.query_starts.append(chunk.first_token_row)
        for pages, table in zip(values.token_pages, sequence.page_tables, strict=True):
            pages.extend([table[position // geometry.page_size] for position in positions])
    if geometry.num_state_slots:
        values.state_slots.extend(_state_rows(plan))

    padding = StepInput(
        token_ids=ON_DEVICE,
        positions=0,
        sequence_ids=0,
        logits_rows=PADDING,
        slots=0,
        context_lengths=0,
        query_starts=plan.num_tokens,
        token_pages=[PADDING] * len(geometry.windows),
        state_slots=[NO_SLOT] * len(values.state_slots),
    )
    rows = zip(_in_row_order(values), _in_row_order(padding), strict=True)
    return np.array([entries + [filler] * (bucket + 1 - len(entries)) for entries, filler in rows], np.int32)


def unpack_step(packed: Int[Array, "rows bucket+1"], has_state: bool) -> StepInput:
    """On the device. Only `query_starts` keeps its row's last entry."""
    query_starts = _from_rows(packed, has_state).query_starts
    return _from_rows(packed[:, :-1], has_state)._replace(query_starts=query_starts)


def bucket_of(packed: Int[Any, "rows bucket+1"]) -> int:
    return packed.shape[1] - 1


def _state_rows(plan: StepPlan) -> list[list[int]]:
    start_slots = []
    token_slots = [NO_SLOT] * plan.num_tokens
    for chunk in plan.chunks:
        assert chunk.states is not None
        start_slots.append(chunk.states.start_slot)
        for length, slot in chunk.states.slot_by_length.items():
            token_slots[chunk.first_token_row + length - 1 - chunk.positions.start] = slot
    return [start_slots, token_slots]


def _in_row_order(step: StepInput) -> list[Any]:
    *single_rows, token_pages, state_slots = step
    return [*single_rows, *token_pages, *state_slots]


def _from_rows(rows: Int[Array, "rows entries"], has_state: bool) -> StepInput:
    num_single_rows = len(StepInput._fields) - 2
    first_state_row = len(rows) - NUM_STATE_ROWS * has_state
    return StepInput._make([*rows[:num_single_rows], rows[num_single_rows:first_state_row], rows[first_state_row:]])
