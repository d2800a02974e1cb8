"""What the device keeps of each running sequence, so that a step need not send it again."""

from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from pallasite.runtime.cache.geometry import CacheGeometry
from pallasite.runtime.config.sampling_params import NEUTRAL, SamplingParams
from pallasite.runtime.sampling.rows import SamplerRows, sampler_row
from pallasite.runtime.scheduling.sequence import Sequence


class SlotTables(NamedTuple):
    """One row for each slot; or, on the host, a single row."""

    token_ids: Int[Any, "*slots length"]  # `sample` appends here, and `forward` reads what the host has not seen yet
    page_tables: Int[Any, "*slots groups max_pages"]
    sampler_rows: SamplerRows


def blank_slot(max_length: int, geometry: CacheGeometry) -> SlotTables:
    neutral: dict[str, Any] = NEUTRAL
    return _empty_slot(sampler_row(SamplingParams(**neutral)), max_length, geometry)


def slot_of(sequence: Sequence, max_length: int, geometry: CacheGeometry) -> SlotTables:
    row = sampler_row(sequence.params, sequence.index, sequence.num_prompt_tokens, sequence.stop_token_ids)
    slot = _empty_slot(row, max_length, geometry)
    slot.token_ids[: len(sequence.token_ids)] = sequence.token_ids
    for pages, table in zip(slot.page_tables, sequence.page_tables, strict=True):
        pages[list(table)] = list(table.values())
    return slot


def pack_slot(index: int, slot: SlotTables) -> Int[np.ndarray, "words"]:
    """The slot's index, then the bits of its row of each table: one array, since each transfer has its price."""
    rows = [np.int32(index), *jax.tree.leaves(slot)]
    return np.frombuffer(b"".join(row.tobytes() for row in rows), np.int32)


def write_slot(slots: SlotTables, packed: Int[Array, "words"]) -> SlotTables:
    """On the device: undo `pack_slot`, into the tables."""
    tables, structure = jax.tree.flatten(slots)
    index, words = packed[0], packed[1:]
    row_ends = list(accumulate(table[0].size for table in tables))
    written = []
    for table, row_words in zip(tables, jnp.split(words, row_ends[:-1]), strict=True):
        row = row_words.view(table.dtype).reshape(table.shape[1:])
        written.append(lax.dynamic_update_index_in_dim(table, row, index, 0))
    return jax.tree.unflatten(structure, written)


def _empty_slot(row: SamplerRows, max_length: int, geometry: CacheGeometry) -> SlotTables:
    return SlotTables(
        token_ids=np.zeros(max_length + 1, np.int32),
        page_tables=np.zeros((len(geometry.windows), geometry.pages_for(max_length)), np.int32),
        sampler_rows=row,
    )
