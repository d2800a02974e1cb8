"""A model laid out on some hardware as the engine would do it: what each device holds, and how long steps take."""

import bisect
import functools
import math
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import jax

from pallasite.model.checkpoints.loading import Blueprint
from pallasite.model.errors import OptionError
from pallasite.model.loaded import Model
from pallasite.model.ops.cards import cuda_capability
from pallasite.model.ops.choice import choose_cache, choose_ops
from pallasite.plan.footprint import Footprint
from pallasite.plan.hardware import Card, Interconnect, card_of_kind
from pallasite.plan.peaks import peaks_of
from pallasite.plan.roofline import Peaks, Work
from pallasite.runtime.cache.state_manager import max_running_sequences
from pallasite.runtime.config.options import MOST_SEQUENCES, EngineOptions
from pallasite.runtime.execution import memory
from pallasite.runtime.execution.programs import geometry_of
from pallasite.sharding.collectives import TensorAxis

ALL_REDUCES_A_LAYER = 2  # after the mixer, and after the feed-forward
STREAM_BYTES = 4  # the residual stream is float32


@dataclass(frozen=True)
class Deployment:
    blueprint: Blueprint
    card: Card | None  # None stands for this machine
    options: EngineOptions

    @functools.cached_property
    def device(self) -> Any:
        if self.card:
            return self.card
        memory.claim_gpu_share(self.options.gpu_memory_utilization)
        return jax.local_devices()[0]

    @property
    def devices(self) -> int:
        return self.options.tensor_parallel_size * self.options.pipeline_parallel_size

    @property
    def priced_devices(self) -> int:
        """JAX's CPU devices are parts of one machine, and share its memory and its peaks."""
        return 1 if self.device.platform == "cpu" else self.devices

    @functools.cached_property
    def whole(self) -> Footprint:
        """As if one device held it all."""
        blueprint, options, device = self.blueprint, self.options, self.device
        types, formats = blueprint.choose_formats(device, options.dtype, options.quantization, options.kv_cache_dtype)
        if device.platform == "gpu":
            from pallasite.model.ops.gpu import for_capability  # Pallas is slow to import

            ops = for_capability(cuda_capability(device), types.activations)
        else:
            ops, _ = choose_ops(device, "auto", types, (), ())
        step_tokens = options.step_tokens(device.platform)
        specs = blueprint.config.sharded(options.tensor_parallel_size).mixer_specs
        return Footprint(blueprint.config, ops, formats, choose_cache(ops, types, specs), step_tokens)

    @functools.cached_property
    def stages(self) -> list[Footprint]:
        """What one device of each pipeline stage holds."""
        shard = self.whole.config.sharded(self.options.tensor_parallel_size)
        spans = shard.stage_spans(self.options.pipeline_parallel_size)
        return [replace(self.whole, config=shard, span=span) for span in spans]

    @functools.cached_property
    def peaks(self) -> Peaks:
        return peaks_of(self.device, self.whole)

    @property
    def link(self) -> Interconnect | None:
        card = self.card or card_of_kind(self.device.device_kind)
        return card.link if card else None

    @property
    def weight_bytes(self) -> int:
        return self.options.tensor_parallel_size * sum(stage.weight_bytes for stage in self.stages)

    def cache_bytes(self, batch_size: int, context: int) -> int:
        return self.options.tensor_parallel_size * sum(self.cache_bytes_a_device(batch_size, context))

    def cache_bytes_a_device(self, batch_size: int, context: int) -> list[int]:
        """For each stage: the pages, and the recurrent state if the model has one."""
        pages = batch_size * self._pages_a_sequence(context)
        return [
            pages * memory.page_bytes(self._model, stage) + batch_size * memory.state_bytes(self._model, stage)
            for stage in range(len(self.stages))
        ]

    @property
    def memory_bytes(self) -> int:
        """What the engine may use of one device."""
        if self.card:
            return int(self.card.usable_gibibytes * 2**30 * self.options.gpu_memory_utilization)
        if self.device.platform == "cpu":
            return memory.free_host_bytes()
        return memory.free_device_bytes(self.device, self.options)

    def max_batch_size(self, context: int) -> int:
        if self.device.platform == "cpu":
            return min(max(self.memory_bytes - self.weight_bytes, 0) // self.cache_bytes(1, context), MOST_SEQUENCES)
        return self._fitting(self._places(context), context)

    def working_bytes(self, context: int) -> int:
        """What a GPU keeps free for the steps of the largest batch."""
        return memory.working_bytes(self._model, self.whole.step_tokens, self._places(context), context)

    def critical_batch_size(self) -> int:
        """From here on the products take longer to compute than to read. Attention is bound alike in any batch."""
        sizes, peaks = range(1, 2**24), self.peaks
        turn = bisect.bisect_left(sizes, True, key=lambda size: peaks.is_compute_bound(self.whole.products(size, size)))
        return (turn + 1) * self._steps_at_once

    def decode_seconds(self, batch_size: int, context: int) -> tuple[float, float]:
        """A token's time, and how much of it is communication. Each stage works on its own part of the batch."""
        tokens = math.ceil(batch_size / self._steps_at_once)
        works = [(stage.products(tokens, tokens), stage.attention(context - 1, 1) * tokens) for stage in self.stages]
        talking = self._communication_seconds(tokens)
        return self._seconds(works) + talking, talking

    def prefill_seconds(self, length: int, among_many: bool = False) -> float:
        """Among many prompts, every step is full and so is the pipeline."""
        steps = length / self.whole.step_tokens if among_many else math.ceil(length / self.whole.step_tokens)
        in_turn = self._seconds([stage.prefill(length, steps=steps) for stage in self.stages])
        in_turn += steps * self._communication_seconds(length / steps)
        filling = 0 if among_many else self._steps_at_once - 1
        return in_turn / steps / self._steps_at_once * (steps + filling)

    @property
    def _steps_at_once(self) -> int:
        return min(len(self.stages), self.priced_devices)

    def _seconds(self, works: list[tuple[Work, Work]]) -> float:
        """Products and attention are different kernels, so each meets its own limit."""
        sharing = self.options.tensor_parallel_size if self.device.platform == "cpu" else 1
        return sum(self.peaks.seconds(work * sharing) for pair in works for work in pair)

    def _communication_seconds(self, tokens: float) -> float:
        config, link = self.whole.config, self.link
        if link is None:
            return 0.0
        size = tokens * config.width * STREAM_BYTES
        all_reduce = link.all_reduce_seconds(size, self.options.tensor_parallel_size)
        return ALL_REDUCES_A_LAYER * len(config.layers) * all_reduce + (len(self.stages) - 1) * link.send_seconds(size)

    def _pages_a_sequence(self, context: int) -> int:
        return geometry_of(self._model, self.whole.step_tokens).peak_pages(context)

    def _places(self, context: int) -> int:
        """The `max_num_seqs` at which most sequences fit. Each place takes some working space, so more may be worse."""
        places = EngineOptions().max_num_seqs
        while places < MOST_SEQUENCES and self._fitting(2 * places, context) > self._fitting(places, context) >= places:
            places *= 2
        return places

    def _fitting(self, places: int, context: int) -> int:
        options = EngineOptions(max_num_seqs=places, gpu_memory_utilization=1)  # `memory_bytes` has taken the share
        try:
            pool = memory.pool_size(self._model, None, options, self.whole.step_tokens, context)
        except OptionError:  # the weights leave no room
            return 0
        return min(pool.pages // self._pages_a_sequence(context), max_running_sequences(pool.state_slots))

    @functools.cached_property
    def _model(self) -> Model:
        """As much of a loaded model as the engine looks at when it sizes its pool."""

        def loaded(stage: Footprint) -> Any:
            stats = {"bytes_limit": self.memory_bytes, "bytes_in_use": stage.weight_bytes}
            device = SimpleNamespace(platform=self.device.platform, memory_stats=lambda: stats)
            span = stage.span or range(len(self.whole.config.layers))
            pool_layout = self.whole.config.pool_layout(span, self.options.tensor_parallel_size)
            decoder = SimpleNamespace(span=span, pool_layout=pool_layout)
            return SimpleNamespace(devices=SimpleNamespace(local={0: device}), decoder=decoder)

        whole = self.whole
        ops = replace(whole.ops, axis=TensorAxis(self.options.tensor_parallel_size))
        return Model(whole.config, tuple(map(loaded, self.stages)), ops, whole.formats, whole.cache_dtype)
