"""The step on the device, as pure functions: `admit` a sequence, run the blocks `forward`, and `choose` tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from pallasite.model.attention import KVPages
from pallasite.model.decoder import Decoder
from pallasite.model.ops.batch import FlatBatch, RowBatch
from pallasite.model.ops.reference import Ops
from pallasite.runtime import sampler
from pallasite.runtime.taps import Recorder, Taps


class Slots(NamedTuple):
    """What the device knows of each running sequence, so that a step need not send it again."""

    history: Int[Array, "slots length"]  # every token so far; `choose` appends, and `forward` reads its input here
    page_tables: Int[Array, "slots groups max_pages"]
    settings: sampler.Settings


class Outputs(NamedTuple):
    """The rows that `forward` leaves for `choose`. Their one fixed shape lets the two be compiled apart."""

    hidden: Float[Array, "room width"]
    slots: Int[Array, "room"]
    positions: Int[Array, "room"]
    live: Int[Array, ""]
    taken: Int[Array, ""]

    def next(self, rows: int) -> list[Array]:
        """The hidden states, slots and positions of the next rows."""
        return [lax.dynamic_slice_in_dim(part, self.taken, rows) for part in self[:3]]

    def next_count(self, rows: int) -> Int[Array, ""]:
        return jnp.minimum(self.live - self.taken, rows)


class Carry(NamedTuple):
    """What one pipeline stage hands to the next. The first gets nothing."""

    stream: Float[Array, "tokens width"] | None
    kept: Float[Array, "kept tokens width"] | None  # hidden states, in steps that have taps


class Scores(NamedTuple):
    logits: sampler.Logits  # the model's own, for logprobs
    processed: sampler.Logits


State = tuple[Int[Array, "slots length"], Int[Array, "slots groups max_pages"], Outputs | None]  # history, tables


class StepInput(NamedTuple):
    """The rows of the one array that the host sends for a step. Each has room for one more than the tokens."""

    token_ids: Any  # -1 for one that only the device knows yet
    positions: Any  # of each token
    sequence_ids: Any
    slots: Any  # of each sequence
    query_starts: Any
    context_lengths: Any
    output_rows: Any  # the tokens whose logits are wanted, then -1
    token_pages: Any  # a row for each group of layers; -1 for padding


def admit(slots: Slots, packed: Int[Array, "words"]) -> Slots:
    """`packed` is the slot, then the bits of its row of each table: one array, since each transfer has its price."""
    tables, structure = jax.tree.flatten(slots)
    slot, *rows = jnp.split(packed, list(accumulate([1, *(table[0].size for table in tables[:-1])])))
    rows = [row.view(table.dtype).reshape(table.shape[1:]) for table, row in zip(tables, rows, strict=True)]
    own = jax.tree.unflatten(structure, rows)
    return jax.tree.map(lambda table, new: lax.dynamic_update_index_in_dim(table, new, slot[0], 0), slots, own)


def copy_page(pool: list[KVPages], ends: Int[Array, "2"]) -> list[KVPages]:
    def copied(pages: Array) -> Array:
        return lax.dynamic_update_index_in_dim(pages, lax.dynamic_index_in_dim(pages, ends[0]), ends[1], 0)

    return jax.tree.map(copied, pool)


def process(
    processor: Callable[..., Array],
    scores: Scores,
    history: Int[Array, "slots length"],
    outputs: Outputs,
    owned: Bool[Array, "rows"],
) -> Scores:
    """A caller's function, on the rows that it owns. A row that it leaves no way to sample fails, as on overflow."""
    _, slots, positions = outputs.next(len(owned))
    token_ids = jnp.where(jnp.arange(history.shape[1]) <= positions[:, None], history[slots], -1)
    changed = _from_any_device(jax.vmap(processor), scores.logits, token_ids, positions + 1).astype(jnp.float32)
    failed = owned & ~((changed < jnp.inf).all(-1) & (changed > -jnp.inf).any(-1))
    logits = jnp.where(failed[:, None], jnp.nan, scores.logits)
    return Scores(logits, jnp.where((owned & ~failed)[:, None], changed, scores.processed))


def _from_any_device(function: Callable[..., Array], *arguments: Array) -> Array:
    """Calls it with the arrays that it closes over taken through the host, since they may lie on other devices."""
    traced = jax.make_jaxpr(function)(*arguments)
    return jax.core.eval_jaxpr(traced.jaxpr, jax.device_get(traced.consts), *arguments)[0]


@dataclass(frozen=True)
class Step:
    """Weights arrive as a flat list, because walking the modules on every call would cost milliseconds."""

    structure: Any  # of the decoder, as a pytree
    head_structure: Any  # of the decoder without its layers, which is all that `head` and `choose` take
    ops: Ops
    samplable: int  # the embedding may have rows that the tokenizer has no token for
    row_by_row: bool  # sample each row alone: on a CPU that is no slower, and its sums never vary with the bucket

    def forward(
        self,
        kept_rows: int,
        weights: list[Array],
        pool: list[KVPages],
        state: State,
        carry: Carry,
        packed: Int[Array, "fields tokens+1"],
        taps: Taps | None,
    ) -> tuple[list[KVPages], State, Carry]:
        decoder: Decoder = jax.tree.unflatten(self.structure, weights)
        history, page_tables, outputs = state
        fixed = len(StepInput._fields) - 1
        step = StepInput._make([*packed[:fixed, :-1], packed[fixed:, :-1]])
        sequences = min(len(step.positions), len(history))
        query_starts = packed[StepInput._fields.index("query_starts"), : sequences + 1]
        token_slots = step.slots[step.sequence_ids]
        places = jnp.where(step.token_ids < 0, history.shape[1], step.positions)
        history = history.at[token_slots, places].set(step.token_ids, mode="drop")
        groups = jnp.arange(len(step.token_pages))[:, None]
        entries = jnp.where(step.token_pages < 0, page_tables.shape[2], step.positions // self.ops.page_size)
        page_tables = page_tables.at[token_slots, groups, entries].set(step.token_pages, mode="drop")
        batches = [
            FlatBatch(step.positions, step.sequence_ids, pages, query_starts, step.context_lengths[:sequences], table)
            for pages, table in zip(step.token_pages, page_tables[step.slots[:sequences]].swapaxes(0, 1), strict=True)
        ]
        recorder = None
        if taps:
            blank = jnp.zeros((kept_rows, len(step.positions), decoder.config.width))
            recorder = Recorder(taps, decoder, self.ops, batches[0], blank if carry.kept is None else carry.kept)
        inputs = history[token_slots, step.positions] if carry.stream is None else carry.stream
        hidden, pool = decoder(self.ops, inputs, pool, batches, recorder)
        kept = recorder.kept if recorder else None
        if outputs is None:
            return pool, (history, page_tables, None), Carry(hidden, kept)
        wanted = [rows[jnp.maximum(step.output_rows, 0)] for rows in (hidden, token_slots, step.positions)]
        filled = [lax.dynamic_update_slice_in_dim(old, new, 0, 0) for old, new in zip(outputs, wanted, strict=False)]
        outputs = Outputs._make([*filled, (step.output_rows >= 0).sum(), jnp.int32(0)])
        return pool, (history, page_tables, outputs), Carry(None, kept)

    def head(self, rows: int, weights: list[Array], outputs: Outputs) -> Scores:
        decoder: Decoder = jax.tree.unflatten(self.head_structure, weights)
        logits = decoder.logits(self.ops, outputs.next(rows)[0], RowBatch.of(outputs.next_count(rows)))
        return Scores(logits, logits)

    def choose(
        self,
        rows: int,
        demand: sampler.Demand,
        weights: list[Array],
        history: Int[Array, "slots length"],
        settings: sampler.Settings,
        outputs: Outputs,
        masks: UInt32[Array, "rows words"],
        scores: Scores | None,
    ) -> tuple[Int[Array, "slots length"], Int[Array, ""], Int[Array, "rows result"]]:
        """Take the next `rows` outputs through the head and the sampler. Returns the history, `taken` and results."""
        (_, slots, positions), count = outputs.next(rows), outputs.next_count(rows)
        logits, processed = scores or (self.head(rows, weights, outputs).logits, None)
        live = jnp.arange(rows) < count

        @jax.named_scope("sample")
        def sample(start: Int[Array, ""] | int, size: int) -> Int[Array, "size result"]:
            whole = logits, slots, positions, live, masks, processed
            part = jax.tree.map(lambda column: lax.dynamic_slice_in_dim(column, start, size), whole)
            own = jax.tree.map(lambda column: column[part[1]], settings)
            if demand < sampler.Demand.FULL:
                return sampler.sample_straight(part[0], own, part[2], self.samplable, demand == sampler.Demand.FILTERED)
            return sampler.sample(part[0], own, history, part[1], part[2], part[3], self.samplable, *part[4:])

        if self.row_by_row:
            blank = jnp.zeros((rows, sampler.RESULT_WIDTH), jnp.int32)
            results = lax.fori_loop(0, count, lambda row, done: done.at[row].set(sample(row, 1)[0]), blank)
        else:
            results = sample(0, rows)
        if processed is not None:  # it may have banned all that a grammar, `min_tokens` or the tokenizer allows
            banned = processed[jnp.arange(rows), results[:, 0]] == -jnp.inf
            results = results.at[:, 0].set(jnp.where(banned, -1, results[:, 0]))
        places = jnp.where(live, positions + 1, history.shape[1])
        return history.at[slots, places].set(jnp.maximum(results[:, 0], 0), mode="drop"), outputs.taken + rows, results
