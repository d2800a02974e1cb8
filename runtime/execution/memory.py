"""How much memory there is, and how much of it the pool of pages and state slots takes."""

import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import psutil

from pallasite.cpu_kernels import machine
from pallasite.model.adapters.slot_layout import SlotLayout
from pallasite.model.errors import OptionError
from pallasite.model.loaded import Model
from pallasite.model.ops.state_types import StateSlots
from pallasite.runtime.cache.state_manager import MIN_STATE_SLOTS
from pallasite.runtime.config.options import EngineOptions
from pallasite.runtime.execution import gpu_memory
from pallasite.runtime.execution.gpu_memory import FRACTION_VARIABLES
from pallasite.runtime.execution.programs import MAX_LOGITS_ROWS, geometry_of
from pallasite.sharding import private_apis

CPU_POOL_BYTES = 2 << 30
EXTRA_STATE_SLOTS = 16  # beside two for each sequence, so that even a single conversation has room for its snapshots


class PoolSize(NamedTuple):
    pages: int
    state_slots: int  # of no size, unless the model has a recurrent state

    @classmethod
    def smallest(cls, sizes: Sequence["PoolSize"]) -> "PoolSize":
        return cls(min(size.pages for size in sizes), min(size.state_slots for size in sizes))


def claim_gpu_share(utilization: float, num_devices: int = 1) -> None:
    """JAX reads its share of a GPU once, when it starts. A share that the user set in the environment stands."""
    if not private_apis.jax_has_started() and not any(name in os.environ for name in FRACTION_VARIABLES):
        os.environ[FRACTION_VARIABLES[1]] = str(gpu_memory.share_to_claim(utilization, num_devices))


def free_host_bytes() -> int:
    """What the machine has available, or what the limits of a container or a job leave, if that is less."""
    return max(0, min([psutil.virtual_memory().available, *machine.memory_left_in_cgroups()]))


def free_device_bytes(device: Any, options: EngineOptions) -> int:
    free = gpu_memory.free_bytes(device, options.gpu_memory_utilization)
    if free is None and not options.kv_cache_memory_bytes:
        raise OptionError(
            f"JAX cannot tell how much memory the {device.device_kind} has free; "
            "set kv_cache_memory_bytes, or unset XLA_PYTHON_CLIENT_ALLOCATOR"
        )
    return sys.maxsize if free is None else free


def page_bytes(model: Model, stage: int = 0) -> int:
    """One device's share of one page, across its layers of a group."""
    return _bytes_of(jax.eval_shape(lambda: model.new_pool(1, stage)))


def state_bytes(model: Model, stage: int = 0) -> int:
    """One device's share of one sequence's recurrent state, across its layers."""
    return (
        _bytes_of(jax.eval_shape(lambda: model.new_pool(0, stage, state_slots=1)))
        if model.config.layer_groups.has_state
        else 0
    )


def working_bytes(model: Model, tokens: int, slots: int, length: int) -> int:
    """A generous bound on what a step needs on each device, beside the weights and the pool."""
    config = model.device_config
    activations = tokens * (4 * config.mlp_width + 12 * config.width)
    sampling = min(tokens, MAX_LOGITS_ROWS) * (6 * model.config.vocab_size + 3 * length) + 2 * slots * length
    expanded_matrix = max(config.vocab_size, 2 * config.mlp_width) * config.width // 2
    return 4 * (activations + sampling + expanded_matrix) + (256 << 20)


def pool_size(model: Model, draft: Model | None, options: EngineOptions, tokens: int, length: int) -> PoolSize:
    """What fits on every device of this process. A draft model, beside the last stage, gets as much."""
    local = [(index, device) for index, stage in enumerate(model.stages) for device in stage.devices.local.values()]
    fitting = []
    for index, device in local:
        residents = [(model, index), *([(draft, 0)] if draft and index == len(model.stages) - 1 else [])]
        fitting.append(_size_on(device, residents, options, tokens, length, len(local)))
    return PoolSize.smallest(fitting)


def _size_on(
    device: Any, residents: Sequence[tuple[Model, int]], options: EngineOptions, tokens: int, length: int, devices: int
) -> PoolSize:
    model, stage = residents[0]
    if device.platform == "cpu":  # virtual devices share the host's memory
        free = _left_by_adapters(free_host_bytes() // devices, model, stage, options)
        default, advice = min(CPU_POOL_BYTES // devices, free // 4), "free some memory"
    else:
        free = free_device_bytes(device, options)
        free -= sum(working_bytes(each, tokens, options.max_num_seqs, length) for each, _ in residents)
        free = _left_by_adapters(free, model, stage, options)
        default, advice = int(free * 0.98), "raise gpu_memory_utilization"  # the rest is lost between allocations
    asked, geometry = options.kv_cache_memory_bytes, geometry_of(model, tokens)
    page = sum(page_bytes(*resident) for resident in residents)
    state = sum(state_bytes(*resident) for resident in residents)
    least = page * geometry.peak_pages(1) + state * MIN_STATE_SLOTS
    if asked and asked > free:
        raise OptionError(f"kv_cache_memory_bytes is {asked:,}, but only {max(free, 0):,} bytes are free; lower it")
    if asked and asked < least:
        raise OptionError(f"kv_cache_memory_bytes is {asked:,}, but this model needs at least {least:,}; raise it")
    if not asked and default < least:
        raise OptionError(f"the weights leave no memory for the KV cache; set quantization, or {advice}")

    budget = asked or default
    useful_pages = options.max_num_seqs * geometry.peak_pages(length)
    state_slots = 2 * options.max_num_seqs + EXTRA_STATE_SLOTS
    if state:
        # Pages may take half, or what one sequence needs to reach a `max_model_len` that the user chose.
        promised_pages = geometry.peak_pages(options.max_model_len or 1)
        for_pages = max(min(budget // 2, page * useful_pages), page * promised_pages)
        state_slots = min(state_slots, max((budget - for_pages) // state, MIN_STATE_SLOTS))
    pages = (budget - state * state_slots) // page if page else useful_pages
    pages = pages if asked else min(pages, useful_pages)
    return PoolSize(_addressable(pages, *residents[0]) if device.platform == "gpu" else pages, state_slots)


def _left_by_adapters(free: int, model: Model, stage: int, options: EngineOptions) -> int:
    if not options.enable_lora:
        return free
    needed = SlotLayout(model, stage, options.max_loras, options.max_lora_rank).nbytes
    if needed > free > 0:
        raise OptionError(
            f"the slots for adapters need {needed:,} bytes, but only {free:,} are free; "
            "lower max_loras or max_lora_rank"
        )
    return free - needed


def _addressable(pages: int, model: Model, stage: int) -> int:
    from pallasite.model.ops.gpu.attention import addressable  # Pallas is slow to import

    pool = jax.eval_shape(lambda: model.new_pool(1, stage))
    paged = [array for array in pool if not isinstance(array, StateSlots)]
    # Smallest pages first: a count lowered for them may bring an array of larger ones into the range that overflows.
    for array in sorted(paged, key=lambda array: array.keys.size):
        pages = addressable(pages, array)
    return pages


def _bytes_of(arrays: Any) -> int:
    return sum(part.size * part.dtype.itemsize for part in jax.tree.leaves(arrays))
