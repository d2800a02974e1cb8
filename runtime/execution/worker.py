"""This process's part of the devices' state, and the compiled programs that advance it."""

import contextlib
import functools
from collections.abc import Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.stages import Compiled
from jaxtyping import Array, Bool, Float, Int, UInt32

from pallasite.cpu_kernels.calls.feed import Address
from pallasite.cpu_kernels.machine import usable_cores
from pallasite.model.adapters.fitted import Factors
from pallasite.model.loaded import Model
from pallasite.model.ops.attention_types import KVPages
from pallasite.model.weights import Name
from pallasite.runtime.execution.adapter_programs import AdapterPrograms
from pallasite.runtime.execution.adapter_tables import DeviceAdapters
from pallasite.runtime.execution.decode import DecodeCall, DecodeResult
from pallasite.runtime.execution.forward import Carry, ForwardResult, ForwardState
from pallasite.runtime.execution.pending_rows import PendingRows
from pallasite.runtime.execution.program_keys import (
    CopyPage,
    Decode,
    Forward,
    Head,
    ProcessLogits,
    ProgramKey,
    Sample,
    WriteSlot,
)
from pallasite.runtime.execution.programs import Programs
from pallasite.runtime.execution.sample import LogitsProcessor, ProcessedLogits, SampleResult
from pallasite.runtime.execution.slots import SlotTables
from pallasite.runtime.execution.step_input import bucket_of
from pallasite.runtime.execution.taps import TapTables
from pallasite.runtime.sampling.rows import SamplerLevel
from pallasite.sharding.pipeline import Handover

MAX_COMPILED_PROCESSORS = 64  # a script may make a new function for each request

ProcessorRows = Mapping[LogitsProcessor, Bool[np.ndarray, "rows"]]


@dataclass
class StageState:
    weights: list[jax.Array]
    pool: list[KVPages]
    slots: SlotTables
    pending: PendingRows | None  # only the last stage has them
    adapters: DeviceAdapters | None

    def with_adapters(self, weights: list[jax.Array]) -> list[jax.Array]:
        return self.adapters.filled_into(weights) if self.adapters else weights

    def advance(self, pool: list[KVPages], after: ForwardState) -> None:
        self.pool = pool
        self.slots = self.slots._replace(token_ids=after.token_ids, page_tables=after.page_tables)
        self.pending = after.pending


class Worker:
    """Every host makes the same calls with the same host arrays. The calls only queue work on the devices."""

    def __init__(self, programs: Programs) -> None:
        self.programs = programs
        stages = programs.model.stages
        self.stages = {index: self._new_state(index) for index, stage in enumerate(stages) if stage.devices.local}
        self._handovers = {i: Handover(stages[i - 1].devices, stages[i].devices) for i in range(1, len(stages))}
        self._head_weights = programs.head_weights()
        self._compiled: dict[ProgramKey, Compiled] = {}
        self._compiled_processor = functools.lru_cache(MAX_COMPILED_PROCESSORS)(lambda k: programs.lower(k).compile())
        self._open_masks: dict[int, jax.Array] = {}
        self._decoding: DecodeCall | None = None  # the last call, unless other work has been queued behind it

    def use_weights(self, model: Model) -> None:
        self._decoding = None
        self.programs.model = model
        for stage, state in self.stages.items():
            state.weights = self.programs.weights(stage)
        self._head_weights = self.programs.head_weights()

    def compile_usual_programs(self) -> None:
        self.compile([key for stage in self.stages for key in self.programs.usual_keys(stage)])

    def compile(self, keys: list[ProgramKey]) -> None:
        """Several at a time."""
        with ThreadPoolExecutor(usable_cores()) as threads:
            jobs = {key: threads.submit(self.programs.lower(key).compile) for key in keys if key not in self._compiled}
        self._compiled |= {key: job.result() for key, job in jobs.items()}

    def has_compiled(self, key: ProgramKey) -> bool:
        return key in self._compiled

    def wait_until_idle(self) -> None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # a program that has failed is over too
            jax.block_until_ready([state.slots.token_ids for state in self.stages.values()])

    def write_slot(self, packed: Int[np.ndarray, "words"]) -> None:
        for stage, state in self.stages.items():
            state.slots = self._program(WriteSlot(stage))(state.slots, packed)

    def copy_page(self, source_and_target: Int[np.ndarray, "2"]) -> None:
        for stage, state in self.stages.items():
            state.pool = self._program(CopyPage(stage))(state.pool, source_and_target)

    def load_adapter(self, *arrays: np.ndarray, slot: int, names: Sequence[Sequence[Any]]) -> None:
        """`arrays` are the fields of each named matrix's `Factors` in turn: the form that reaches other hosts."""
        remaining = iter(arrays)
        adapter = {Name(*name): Factors._make(next(remaining) for _ in Factors._fields) for name in names}
        for state in self.stages.values():
            assert state.adapters is not None
            state.adapters.load(slot, adapter)

    def assign_adapters(self, adapter_slots: Int[np.ndarray, "slots"]) -> None:
        for state in self.stages.values():
            assert state.adapters is not None
            state.adapters.assign(adapter_slots)

    def forward(
        self, packed: Int[np.ndarray, "rows tokens+1"], *tap_tables: np.ndarray, num_kept_rows: int = 0
    ) -> Float[Array, "kept tokens width"] | None:
        """Through every stage in turn. Returns the hidden states that the taps keep."""
        taps = TapTables._make(tap_tables) if tap_tables else None
        carry = Carry()
        for stage in range(self.programs.last_stage + 1):
            key = Forward(bucket_of(packed), stage, len(taps.vectors) if taps else 0, num_kept_rows)
            if stage > 0:
                carry = self._hand_over(carry, key)
            if state := self.stages.get(stage):
                carry = self._forward_stage(key, state, carry, packed, taps)
        return carry.hidden_states

    def sample(
        self,
        masks: UInt32[np.ndarray, "rows words"] | None = None,
        *,
        num_rows: int,
        level: int,
        processors: ProcessorRows | None = None,
    ) -> Int[Array, "rows columns"] | None:
        """The next pending rows. Only a host that has the last stage gets their results."""
        state = self.stages.get(self.programs.last_stage)
        if state is None or state.pending is None:
            return None
        program = self._program(Sample(num_rows, SamplerLevel(level), after_processors=bool(processors)))
        sampled: SampleResult = program(
            state.with_adapters(self._head_weights),
            state.slots.token_ids,
            state.slots.sampler_rows,
            state.pending,
            self._open_masks_on_device(num_rows) if masks is None else masks,
            self._processed_logits(state, num_rows, processors) if processors else None,
        )
        state.slots = state.slots._replace(token_ids=sampled.token_ids)
        state.pending = state.pending._replace(num_taken=sampled.num_taken)
        sampled.results.copy_to_host_async()
        return sampled.results

    def decode(self, packed: Int[np.ndarray, "rows bucket+1"], urgent_token_ids: Set[int] | None) -> DecodeCall:
        """`forward` and `sample` at once. The step joins the program of the step before, if that still runs.

        It then keeps that call's urgent tokens and adapters. Those change only with an admission, whose `write_slot`
        makes the next step start a new call.
        """
        if self._decoding is None or not self._decoding.add_step(packed):
            assert self.programs.decode_library
            call = functools.partial(self._call_decode, packed)
            self._decoding = DecodeCall(self.programs.decode_library, call, bucket_of(packed), urgent_token_ids)
        return self._decoding

    def _call_decode(self, packed: np.ndarray, feed: Address) -> Bool[Array, ""]:
        state = self.stages[0]
        before = ForwardState(state.slots.token_ids, state.slots.page_tables, state.pending)
        weights, head_weights = state.with_adapters(state.weights), state.with_adapters(self._head_weights)
        result: DecodeResult = self._program(Decode(bucket_of(packed)))(
            weights, head_weights, state.pool, before, state.slots.sampler_rows, packed, feed
        )
        state.advance(result.pool, result.state)
        return result.goes_on

    def _new_state(self, stage: int) -> StageState:
        programs = self.programs
        devices = programs.model.stages[stage].devices
        pending = devices.replicate(programs.new_pending_rows()) if stage == programs.last_stage else None
        slots = programs.new_slots_on_devices(stage)
        adapters = programs.new_adapters(stage) if isinstance(programs, AdapterPrograms) else None
        return StageState(programs.weights(stage), programs.new_pool(stage), slots, pending, adapters)

    def _forward_stage(
        self, key: Forward, state: StageState, carry: Carry, packed: np.ndarray, taps: TapTables | None
    ) -> Carry:
        before = ForwardState(state.slots.token_ids, state.slots.page_tables, state.pending)
        weights = state.with_adapters(state.weights)
        result: ForwardResult = self._program(key)(weights, state.pool, before, carry, packed, taps)
        state.advance(result.pool, result.state)
        return result.carry

    def _hand_over(self, carry: Carry, to: Forward) -> Carry:
        handover = self._handovers[to.stage]
        shapes = self.programs.carry_shapes(to.num_tokens, to.num_kept_rows)
        pairs = zip(carry, shapes, strict=True)
        return Carry._make(None if like is None else handover(array, like.shape) for array, like in pairs)

    def _processed_logits(self, state: StageState, num_rows: int, processors: ProcessorRows) -> ProcessedLogits:
        """Each processor is a program of its own, so that any mix of requests reuses them."""
        logits = self._program(Head(num_rows))(state.with_adapters(self._head_weights), state.pending)
        for processor, is_processed in processors.items():
            program = self._compiled_processor(ProcessLogits(num_rows, processor))
            logits = program(logits, state.slots.token_ids, state.pending, is_processed)
        return logits

    def _open_masks_on_device(self, num_rows: int) -> jax.Array:
        if num_rows not in self._open_masks:
            devices = self.programs.model.stages[-1].devices
            self._open_masks[num_rows] = devices.replicate(self.programs.open_masks(num_rows))
        return self._open_masks[num_rows]

    def _program(self, key: ProgramKey) -> Any:
        """The caller queues it, so a later step must not overtake it by joining an earlier `Decode`."""
        self._decoding = None
        if (program := self._compiled.get(key)) is None:
            program = self._compiled[key] = self.programs.lower(key).compile()
        return program
