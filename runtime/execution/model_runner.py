"""Running plans: each becomes a few host arrays, and calls of the worker on every host."""

import bisect
import time
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from pallasite.model.ops.low_rank_types import NO_ADAPTER
from pallasite.runtime.execution.decode import DecodeCall, steps_at_once
from pallasite.runtime.execution.program_keys import Decode
from pallasite.runtime.execution.programs import Programs
from pallasite.runtime.execution.sample import LogitsProcessor
from pallasite.runtime.execution.slots import pack_slot, slot_of
from pallasite.runtime.execution.step_input import pack_step
from pallasite.runtime.execution.taps import Taps
from pallasite.runtime.execution.worker import Worker
from pallasite.runtime.sampling.results import ROW, SampledToken, read_results
from pallasite.runtime.sampling.rows import SamplerLevel
from pallasite.runtime.scheduling.plan import StepPlan
from pallasite.sharding.hosts import Hosts

# What the leader may tell the other hosts to do.
SHARED_CALLS: list[Callable[..., Any]] = [
    Worker.compile_usual_programs,
    Worker.write_slot,
    Worker.copy_page,
    Worker.load_adapter,
    Worker.assign_adapters,
    Worker.forward,
    Worker.sample,
]


class QueuedResults(NamedTuple):
    array: Int[Array, "rows columns"]
    num_live_rows: int


@dataclass(slots=True)
class Step:
    """A plan on its way through the devices."""

    plan: StepPlan
    is_plain: bool = False  # no feature takes part, so nothing comes between `forward` and `sample`
    # Features fill these in.
    taps: Taps | None = None
    masks: UInt32[np.ndarray, "logits words"] | None = None
    processors: dict[LogitsProcessor, Bool[np.ndarray, "logits"]] = field(default_factory=dict)
    # The runner fills these in, while the devices are still computing them.
    hidden_states: Float[Array, "kept tokens width"] | None = None
    results: list[QueuedResults] = field(default_factory=list)
    decode_call: DecodeCall | None = None  # which then has its results
    queued_at: float = 0.0
    ended_at: float = 0.0  # known once it has been collected, which may be a few steps later

    @property
    def lone_call(self) -> DecodeCall | None:
        """Only a lone sequence's steps are queued several at once, and taken back."""
        return self.decode_call if len(self.plan.chunks) == 1 else None


class ModelRunner:
    """Its calls only queue work on the devices; `collect` is the one that waits."""

    def __init__(self, programs: Programs, hosts: Hosts, name: str) -> None:
        self.programs = programs
        self.worker = Worker(programs)
        self.name = name  # tells the other hosts which of their workers is meant
        self._hosts = hosts
        self._most_decode_rows = max(programs.decode_buckets, default=0) if hosts.alone else 0
        self.steps_ahead = max(len(programs.model.stages) - 1, 1)  # enough to keep every pipeline stage busy
        # A snapshot of a recurrent state is kept only if the host knows its tokens by the next step.
        self._steps_at_once = 1 if programs.geometry.num_state_slots else steps_at_once(programs.model.weight_bytes)
        self._adapter_slots = np.full(programs.capacity.num_slots, NO_ADAPTER, np.int32)  # as the devices have them

    def warm_up(self) -> None:
        """Compile every bucket, and run those of `forward` and `sample` once on an empty batch."""
        programs = self.programs
        self._on_every_host(Worker.compile_usual_programs)
        for bucket in programs.token_buckets:
            self._on_every_host(Worker.forward, pack_step(StepPlan(), bucket, programs.geometry))
        results = [
            self._on_every_host(Worker.sample, num_rows=bucket, level=level)
            for bucket in programs.row_buckets
            for level in programs.sampler_levels
        ]
        jax.block_until_ready(results)

    def warm_up_taps(self, token_bucket: int, taps: Taps) -> None:
        packed = pack_step(StepPlan(), token_bucket, self.programs.geometry)
        kept = self._on_every_host(Worker.forward, packed, *taps.tables, num_kept_rows=taps.num_kept_rows)
        jax.block_until_ready(kept)

    def token_bucket(self, plan: StepPlan) -> int:
        return _bucket_for(plan.num_tokens, self.programs.token_buckets)

    def may_queue_behind(self, step: Step, num_queued: int) -> bool:
        """Whether to plan another step right after this one, while Python's code is still in the caches."""
        num_behind_running = num_queued - 1
        if not step.lone_call or num_behind_running >= self._steps_at_once:
            return False
        sequence = step.plan.chunks[0].sequence
        return step.lone_call.has_room and sequence.num_tokens < sequence.max_length

    def compiles_after(self, step: Step) -> bool:
        """Whether the next step is likely to compile `Decode`, for which this one's tokens should not wait."""
        if step.decode_call or not step.is_plain or len(step.plan.chunks) > self._most_decode_rows:
            return False
        sequences = [chunk.sequence for chunk in step.plan.chunks]
        going_on = [sequence for sequence in sequences if sequence.num_tokens < sequence.max_length]
        if not going_on or not all(sequence.is_decoding for sequence in going_on):
            return False
        return not self.worker.has_compiled(Decode(_bucket_for(len(going_on), self.programs.decode_buckets)))

    def forward(self, step: Step) -> None:
        """Queue the plan's tokens through the layers."""
        plan, geometry = step.plan, self.programs.geometry
        for sequence in plan.admitted:
            assert sequence.slot is not None
            slot = slot_of(sequence, self.programs.capacity.max_length, geometry)
            self._on_every_host(Worker.write_slot, pack_slot(sequence.slot, slot))
        self._place_adapters(plan)
        for copy in plan.page_copies:
            self._on_every_host(Worker.copy_page, np.array(copy, np.int32))
        if not plan.chunks:
            return
        packed = pack_step(plan, self.token_bucket(plan), geometry)
        if step.is_plain and plan.only_decodes and plan.num_tokens <= self._most_decode_rows:
            step.decode_call = self.worker.decode(packed, _urgent_token_ids(plan))
        elif step.taps is None:
            self._on_every_host(Worker.forward, packed)
        else:
            tables, num_kept_rows = step.taps
            step.hidden_states = self._on_every_host(Worker.forward, packed, *tables, num_kept_rows=num_kept_rows)

    def sample(self, step: Step) -> None:
        """Queue the head and the sampler, in as many turns as the rows need."""
        if step.decode_call:
            return
        buckets, level = self.programs.row_buckets, self._sampler_level(step)
        for start in range(0, step.plan.num_logits, buckets[-1]):
            num_live_rows = min(step.plan.num_logits - start, buckets[-1])
            bucket = _bucket_for(num_live_rows, buckets)
            masks = [] if step.masks is None else [_rows_from(step.masks, start, bucket)]
            if step.processors:  # a function cannot be sent to another host, so admission allows one only on one host
                processors = {each: _rows_from(rows, start, bucket) for each, rows in step.processors.items()}
                array: Any = self.worker.sample(*masks, num_rows=bucket, level=SamplerLevel.FULL, processors=processors)
            else:
                array = self._on_every_host(Worker.sample, *masks, num_rows=bucket, level=level)
            step.results.append(QueuedResults(array, num_live_rows))

    def collect(self, step: Step) -> list[SampledToken]:
        """Wait for a step, and return a token for each of its logits rows."""
        if step.decode_call:
            results, step.ended_at = step.decode_call.next_results()
            return read_results(results[: step.plan.num_logits * ROW.size])
        tokens = []
        for array, num_live_rows in step.results:
            tokens += read_results(np.asarray(array)[:num_live_rows].tobytes())
        step.ended_at = time.perf_counter()
        return tokens

    def withdraw(self, step: Step) -> bool:
        """Take back the last queued step, if it has not begun. Returns whether it did."""
        if not step.lone_call:
            return False
        [chunk] = step.plan.chunks
        may_be_in_prefix_cache = chunk.positions.start < len(chunk.sequence.token_ids)
        return not may_be_in_prefix_cache and step.lone_call.withdraw_last_step()

    def _place_adapters(self, plan: StepPlan) -> None:
        for slot, adapter in plan.adapter_loads:
            arrays = [array for factors in adapter.factors.values() for array in factors]
            self._on_every_host(Worker.load_adapter, *arrays, slot=slot, names=list(adapter.factors))
        has_changed = False
        for sequence in plan.admitted:
            slot = NO_ADAPTER if sequence.adapter_slot is None else sequence.adapter_slot
            has_changed |= bool(self._adapter_slots[sequence.slot] != slot)
            self._adapter_slots[sequence.slot] = slot
        if has_changed:
            self._on_every_host(Worker.assign_adapters, self._adapter_slots)

    def _sampler_level(self, step: Step) -> SamplerLevel:
        levels = self.programs.sampler_levels
        if len(levels) == 1:
            return levels[0]
        # A request's settings do not show every mask: tools and thinking budgets make them too.
        least = SamplerLevel.PLAIN if step.masks is None else SamplerLevel.REPORTING
        needed = (SamplerLevel.of(chunk.sequence.params) for chunk in step.plan.chunks if chunk.logits_positions)
        return max([least, *needed])

    def _on_every_host(self, call: Callable[..., Any], *arrays: np.ndarray, **keywords: Any) -> Any:
        """`keywords` travel as JSON."""
        self._hosts.order((self.name, call.__name__, keywords), arrays)
        return call(self.worker, *arrays, **keywords)


def follow(hosts: Hosts, runners: Sequence[ModelRunner]) -> None:
    """On another host: make each call that the leader makes, until it closes."""
    workers = {runner.name: runner.worker for runner in runners}
    calls = {call.__name__: call for call in SHARED_CALLS}
    for (runner_name, call_name, keywords), arrays in hosts.orders():
        calls[call_name](workers[runner_name], *arrays, **keywords)


def _urgent_token_ids(plan: StepPlan) -> Set[int] | None:
    """Those that the host must see at once, or None for all. The feed looks only at a step's first token."""
    sequence = plan.chunks[0].sequence
    needs_each_token = len(plan.chunks) > 1 or sequence.is_streamed or sequence.params.stop
    return None if needs_each_token else sequence.stop_token_ids


def _bucket_for(count: int, buckets: list[int]) -> int:
    return buckets[bisect.bisect_left(buckets, count)]


def _rows_from(array: np.ndarray, start: int, bucket: int) -> np.ndarray:
    """Padding repeats the last row."""
    return array.take(range(start, start + bucket), axis=0, mode="clip")
