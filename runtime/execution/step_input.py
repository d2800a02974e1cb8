"""The one array that the host sends for a step, since each transfer has its price. It is packed and unpacked here."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Int

from pallasite.runtime.cache.geometry import CacheGeometry
from pallasite.runtime.scheduling.plan import StepPlan

ON_DEVICE = -1  # in place of a token id that the host has not seen yet
PADDING = -1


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


def pack_step(plan: StepPlan, bucket: int, geometry: CacheGeometry) -> Int[np.ndarray, "rows bucket+1"]:
    # Lists, because NumPy takes about a microsecond for each slice that it fills.
    values = StepInput([], [], [], [], [], [], [], token_pages=[[] for _ in geometry.windows])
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

    padding = StepInput(
        token_ids=ON_DEVICE,
        positions=0,
        sequence_ids=0,
        logits_rows=PADDING,
        slots=0,
        context_lengths=0,
        query_starts=plan.num_tokens,
        token_pages=[PADDING] * len(geometry.windows),
    )
    rows = list(zip(_in_row_order(values), _in_row_order(padding), strict=True))
    packed = np.empty((len(rows), bucket + 1), np.int32)
    for row, (entries, filler) in zip(packed, rows, strict=True):
        row[: len(entries)] = entries
        row[len(entries) :] = filler
    return packed


def unpack_step(packed: Int[Array, "rows bucket+1"]) -> StepInput:
    """On the device. Only `query_starts` keeps its row's last entry."""
    return _from_rows(packed[:, :-1])._replace(query_starts=_from_rows(packed).query_starts)


def bucket_of(packed: Int[Any, "rows bucket+1"]) -> int:
    return packed.shape[1] - 1


def _in_row_order(step: StepInput) -> list[Any]:
    *single_rows, token_pages = step
    return [*single_rows, *token_pages]


def _from_rows(rows: Int[Array, "rows entries"]) -> StepInput:
    num_single_rows = len(StepInput._fields) - 1
    return StepInput._make([*rows[:num_single_rows], rows[num_single_rows:]])
