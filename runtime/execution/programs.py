"""The step, lowered for each of a few shapes. That needs no arrays, so it serves devices that are not there, too."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, assert_never

import jax
import numpy as np
from jax.sharding import PartitionSpec
from jax.stages import Lowered
from jaxtyping import UInt32

from pallasite.cpu_kernels.library import Library
from pallasite.model.loaded import Model
from pallasite.model.ops.cpu.ops import CpuOps
from pallasite.runtime.cache.geometry import CacheGeometry
from pallasite.runtime.execution import decode
from pallasite.runtime.execution.forward import Carry, ForwardPass, ForwardResult, ForwardState, copy_page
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
from pallasite.runtime.execution.sample import ProcessedLogits, SamplePass, process_logits
from pallasite.runtime.execution.slots import SlotTables, blank_slot, pack_slot, write_slot
from pallasite.runtime.execution.step_input import pack_step
from pallasite.runtime.execution.taps import TapTables
from pallasite.runtime.sampling.penalties import MASK_WORD_BITS
from pallasite.runtime.sampling.rows import SamplerLevel
from pallasite.runtime.scheduling.plan import StepPlan
from pallasite.sharding import private_apis
from pallasite.sharding.mesh import SPLIT, WHOLE

MAX_LOGITS_ROWS = 256  # more rows than this take several turns, so that scoring a long prompt needs flat memory
# Each is compiled for three samplers. Padding costs little: the head's time goes to reading its weights.
GPU_ROW_BUCKETS = [1, 16, 64, 128]
# The kernels' threads hold every core, so waking XLA's own costs a smaller step more time than they save.
FEWEST_TOKENS_FOR_XLA_THREADS = 64
# The engine itself keeps a step's working space free. Left alone, XLA plans for 80% of a card: past that it logs an
# error, and computes values twice to save memory.
UNLIMITED_BYTES = 1 << 50


@dataclass(frozen=True)
class Capacity:
    """The sizes of the arrays on the devices."""

    num_pages: int
    num_slots: int
    max_step_tokens: int
    max_length: int  # of one sequence
    num_state_slots: int = 0  # which only a model with a recurrent state has


def geometry_of(model: Model, max_step_tokens: int, num_state_slots: int = 0) -> CacheGeometry:
    groups = model.config.layer_groups
    return CacheGeometry(model.ops.page_size, groups.windows, max_step_tokens, num_state_slots * groups.has_state)


def buckets_up_to(largest: int, padding_is_free: bool) -> list[int]:
    """Powers of four where kernels skip the padding; else powers of two, and halfway points where steps are long."""
    if padding_is_free:
        sizes = [4**power for power in range(8)]
    else:
        sizes = sorted([2**power for power in range(16)] + [3 * 2**power for power in range(7, 15)])
    return [*(size for size in sizes if size < largest), largest]


class Programs:
    """A model's programs, and the shapes of their state. Weights and pool are split over devices; all else is whole."""

    def __init__(self, model: Model, capacity: Capacity, num_known_ids: int) -> None:
        self.model = model
        self.capacity = capacity
        self.geometry = geometry_of(model, capacity.max_step_tokens, capacity.num_state_slots)
        self.last_stage = len(model.stages) - 1
        self.token_buckets = buckets_up_to(capacity.max_step_tokens, model.ops.skips_padding)
        self.on_cpu = model.stages[0].devices.devices[0].platform == "cpu"
        most_rows = min(capacity.max_step_tokens, MAX_LOGITS_ROWS)
        row_buckets = buckets_up_to(most_rows, model.ops.skips_padding) if self.on_cpu else GPU_ROW_BUCKETS
        self.row_buckets = [*(size for size in row_buckets if size < most_rows), most_rows]
        self._num_known_ids = num_known_ids

    @property
    def sampler_levels(self) -> list[SamplerLevel]:
        """A CPU branches for free, so one sampler serves it."""
        return [SamplerLevel.FULL] if self.on_cpu else list(SamplerLevel)

    @functools.cached_property
    def decode_library(self) -> Library | None:
        """The kernels that feed the `Decode` program, if this model has one."""
        ops, stages = self.model.ops, self.model.stages
        has_one_device = len(stages) == len(stages[0].devices) == 1
        is_deep = len(self.model.config.layers) >= decode.MIN_LAYERS
        return ops.library if isinstance(ops, CpuOps) and has_one_device and is_deep else None

    @functools.cached_property
    def decode_buckets(self) -> list[int]:
        return [size for size in self.row_buckets if size <= decode.MAX_ROWS] if self.decode_library else []

    def usual_keys(self, stage: int) -> list[ProgramKey]:
        """All that a stage runs for requests without experiments."""
        keys: list[ProgramKey] = [Forward(num_tokens, stage) for num_tokens in self.token_buckets]
        keys += [WriteSlot(stage), CopyPage(stage)]
        if stage == self.last_stage:
            keys += [Sample(num_rows, level) for num_rows in self.row_buckets for level in self.sampler_levels]
        return keys + [Decode(num_rows) for num_rows in self.decode_buckets]

    def weights(self, stage: int) -> list[Any]:
        return jax.tree.leaves(self.model.stages[stage].decoder)

    def head_weights(self) -> list[Any]:
        return jax.tree.leaves(self.model.stages[-1].decoder.without_layers())

    def new_pool(self, stage: int) -> Any:
        devices = self.model.stages[stage].devices
        return devices.distribute(lambda _: self._new_share_of_pool(stage))

    def new_slots(self) -> SlotTables:
        """Views of one row, so that only the devices' copies take memory."""
        slots = self.capacity.num_slots
        return jax.tree.map(lambda row: np.broadcast_to(np.zeros_like(row), (slots, *row.shape)), self._blank_slot)

    def new_slots_on_devices(self, stage: int) -> SlotTables:
        """The token ids are far the largest table, and only the slots in use need any."""
        devices, blank = self.model.stages[stage].devices, self.new_slots()
        token_ids = devices.distribute(lambda _: self.model.ops.allocate(blank.token_ids.shape, np.int32), WHOLE)
        return devices.replicate(blank._replace(token_ids=None))._replace(token_ids=token_ids)

    def new_pending_rows(self) -> PendingRows:
        """The last turn of the sampler reads a whole bucket, which may reach past the step's rows."""
        return PendingRows.empty(self.capacity.max_step_tokens + self.row_buckets[-1], self.model.config.width)

    def open_masks(self, num_rows: int) -> UInt32[np.ndarray, "rows words"]:
        """Masks that allow every token."""
        num_words = -(-self.model.config.vocab_size // MASK_WORD_BITS)
        return np.full((num_rows, num_words), np.iinfo(np.uint32).max, np.uint32)

    def carry_shapes(self, num_tokens: int, num_kept_rows: int) -> Carry:
        stream = _floats(num_tokens, self.model.config.width)
        return Carry(stream, _floats(num_kept_rows, *stream.shape) if num_kept_rows else None)

    def lower(self, key: ProgramKey) -> Lowered:
        match key:
            case WriteSlot(stage):
                whole = [self._slot_shapes, pack_slot(0, self._blank_slot)]
                return self._lower(write_slot, stage, whole=whole, donated=[0])
            case CopyPage(stage):
                pool, pages = self._pool_shapes(stage), np.zeros(2, np.int32)
                return self._lower(copy_page, stage, split=[pool], whole=[pages], results=SPLIT, donated=[0])
            case Forward():
                return self._lower_forward(key)
            case Sample():
                return self._lower_sample(key)
            case Decode(num_rows):
                return self._lower_decode(num_rows)
            case Head(num_rows):
                head = self._sample_pass(Sample(num_rows)).head
                return self._lower(head, self.last_stage, split=[self.head_weights()], whole=[self._pending_shapes])
            case ProcessLogits():
                return self._lower_process_logits(key)
        assert_never(key)

    def _lower_forward(self, key: Forward) -> Lowered:
        pending = self._pending_shapes if key.stage == self.last_stage else None
        state = ForwardState(self._slot_shapes.token_ids, self._slot_shapes.page_tables, pending)
        carry = self.carry_shapes(key.num_tokens, key.num_kept_rows) if key.stage else Carry()
        taps = None
        if key.num_kept_rows:
            max_sequences = min(key.num_tokens, self.capacity.num_slots)
            taps = TapTables.blank(self.model.config, max_sequences, key.num_tokens, key.num_steering_vectors)
        specs: Any = {"pool": SPLIT, "state": WHOLE, "carry": WHOLE}
        return self._lower(
            self._forward_pass(key).forward,
            key.stage,
            split=[self.weights(key.stage), self._pool_shapes(key.stage)],
            whole=[state, carry, pack_step(StepPlan(), key.num_tokens, self.geometry), taps],
            results=ForwardResult(**specs),
            donated=[1, 2],  # the pool and the state
            has_long_loops=key.num_tokens >= FEWEST_TOKENS_FOR_XLA_THREADS,
        )

    def _lower_sample(self, key: Sample) -> Lowered:
        slots, masks = self._slot_shapes, self.open_masks(key.num_rows)
        processed = self._logits_shapes(key.num_rows) if key.after_processors else None
        return self._lower(
            self._sample_pass(key).sample,
            self.last_stage,
            split=[self.head_weights()],
            whole=[slots.token_ids, slots.sampler_rows, self._pending_shapes, masks, processed],
            donated=[1],  # the token ids
        )

    def _lower_decode(self, num_rows: int) -> Lowered:
        assert self.decode_library
        slots, packed = self._slot_shapes, pack_step(StepPlan(), num_rows, self.geometry)
        state = ForwardState(slots.token_ids, slots.page_tables, self._pending_shapes)
        forward, sample = self._forward_pass(Forward(num_rows)).forward, self._sample_pass(Sample(num_rows)).sample
        return self._lower(
            decode.DecodePass(forward, sample, self.decode_library).decode,
            stage=0,
            split=[self.weights(0), self.head_weights(), self._pool_shapes(0)],
            whole=[state, slots.sampler_rows, packed, np.zeros(2, np.uint32)],
            donated=[2, 3],  # the pool and the state
        )

    def _lower_process_logits(self, key: ProcessLogits) -> Lowered:
        logits, is_processed = self._logits_shapes(key.num_rows), np.zeros(key.num_rows, bool)
        whole = [logits, self._slot_shapes.token_ids, self._pending_shapes, is_processed]
        process = functools.partial(process_logits, key.processor)
        return self._lower(process, self.last_stage, whole=whole, runs_users_code=True)

    def _forward_pass(self, key: Forward) -> ForwardPass:
        structure = jax.tree.structure(self.model.stages[key.stage].decoder)
        return ForwardPass(structure, self.model.ops, key.num_kept_rows)

    def _sample_pass(self, key: Sample) -> SamplePass:
        structure = jax.tree.structure(self.model.stages[-1].decoder.without_layers())
        return SamplePass(structure, self.model.ops, self._num_known_ids, self.on_cpu, key.num_rows, key.level)

    def _lower(
        self,
        function: Callable[..., Any],
        stage: int,
        *,
        split: Sequence[Any] = (),
        whole: Sequence[Any] = (),
        results: Any = WHOLE,
        donated: Sequence[int] = (),
        has_long_loops: bool = False,
        runs_users_code: bool = False,
    ) -> Lowered:
        """`function` takes the arguments that are split over a stage's devices, then those that each has whole."""
        devices = self.model.stages[stage].devices

        def shapes(arrays: Any, spec: PartitionSpec) -> Any:
            sharding = devices.sharding(spec)
            return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), arrays)

        def program(*arguments: Any) -> Any:
            return devices.spmd(function, (SPLIT,) * len(split) + (WHOLE,) * len(whole), results)(*arguments)

        program.__name__ = getattr(function, "func", function).__name__  # as a profile shows it
        options = self.model.ops.compiler_options
        if isinstance(self.model.ops, CpuOps) and not has_long_loops:
            options = options | private_apis.UNSPLIT_LOOPS
        if devices.devices[0].platform == "gpu":
            options = options | {private_apis.memory_size_option(): UNLIMITED_BYTES}
        jitted = jax.jit(program, donate_argnums=donated, keep_unused=True, compiler_options=options or None)
        # A notebook may have turned 64 bits on. Its own function may count on them, but a step's arrays have 32.
        with contextlib.nullcontext() if runs_users_code else jax.enable_x64(False):
            lowered = jitted.lower(*shapes(split, SPLIT), *shapes(whole, WHOLE))
        private_apis.let_lowered_programs_go()
        return lowered

    def _new_share_of_pool(self, stage: int) -> Any:
        return self.model.new_pool(self.capacity.num_pages, stage, self.capacity.num_state_slots)

    def _pool_shapes(self, stage: int) -> Any:
        """A split array is its shares, end to end."""
        share = jax.eval_shape(lambda: self._new_share_of_pool(stage))
        num_shares = self.model.ops.axis.size
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct((num_shares * len(a), *a.shape[1:]), a.dtype), share)

    def _logits_shapes(self, num_rows: int) -> ProcessedLogits:
        logits = _floats(num_rows, self.model.config.vocab_size)
        return ProcessedLogits(logits, logits)

    @functools.cached_property
    def _blank_slot(self) -> SlotTables:
        return blank_slot(self.capacity.max_length, self.geometry)

    @functools.cached_property
    def _slot_shapes(self) -> SlotTables:
        return jax.eval_shape(self.new_slots)

    @functools.cached_property
    def _pending_shapes(self) -> PendingRows:
        return jax.eval_shape(self.new_pending_rows)


def _floats(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, np.float32)
