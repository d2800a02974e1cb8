"""The share of a GPU that JAX takes, and what is left of it."""

import os
import warnings
from typing import Any

import jax

from pallasite.model.errors import OptionError
from pallasite.runtime.execution.nvidia_driver import DriverCard, visible_cards

FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
JAX_DEFAULT_FRACTION = 0.75
CONTEXT_BYTES = 768 << 20  # CUDA's context, libraries and loaded programs lie outside JAX's share
NOTABLE_BYTES = 1 << 30  # less than this in use is the driver's own, or a desktop's
WAY_OUT = "stop what holds it (nvidia-smi lists that), or choose another GPU with CUDA_VISIBLE_DEVICES"


def share_to_claim(utilization: float, num_devices: int) -> float:
    """`utilization`, or less if other programs leave less of the first `num_devices` cards."""
    cards = [] if jax.config.jax_platforms == "cpu" else visible_cards()[:num_devices]  # type: ignore[attr-defined]
    return min((_share_of(card, utilization) for card in cards if card.total_bytes), default=utilization)


def _share_of(card: DriverCard, utilization: float) -> float:
    left, held = card.free_bytes - CONTEXT_BYTES, card.total_bytes - card.free_bytes
    if left >= utilization * card.total_bytes:
        return utilization
    situation = f"{held / 2**30:.1f} of GPU {card.number}'s {card.total_bytes / 2**30:.1f} GiB are already in use"
    if left < CONTEXT_BYTES:
        raise OptionError(f"{situation}; {WAY_OUT}")
    if held >= NOTABLE_BYTES:
        warnings.warn(f"{situation}, so Pallasite takes only {left / 2**30:.1f}. For more, {WAY_OUT}.", stacklevel=1)
    return left / card.total_bytes


def free_bytes(device: Any, utilization: float) -> int | None:
    """Of the engine's share. None if neither JAX nor the driver can tell."""
    stats, card = device.memory_stats() or {}, _card_of(device)
    spare = max(card.free_bytes - CONTEXT_BYTES, 0) if card else 0
    if not stats.get("bytes_limit"):  # some of JAX's allocators keep no books, and ask the driver as they go
        return min(int(card.total_bytes * utilization) - _bytes_of_arrays_on(device), spare) if card else None
    # JAX may have started earlier, with another share.
    limit = int(stats["bytes_limit"] * min(1, utilization / _jax_fraction(device)))
    if card and stats.get("pool_bytes"):  # beside another program, JAX gets less than the limit that it reports
        limit = min(limit, stats["pool_bytes"] + spare)
    return limit - stats["bytes_in_use"]


def _jax_fraction(device: Any) -> float:
    if device.platform != "gpu":
        return 1
    return next((float(os.environ[name]) for name in FRACTION_VARIABLES if name in os.environ), JAX_DEFAULT_FRACTION)


def _card_of(device: Any) -> DriverCard | None:
    number = getattr(device, "local_hardware_id", None)  # a card that is only planned for has none
    cards = visible_cards()[number:] if device.platform == "gpu" and number is not None else []
    return cards[0] if cards and cards[0].total_bytes else None


def _bytes_of_arrays_on(device: Any) -> int:
    shards = (shard for array in jax.live_arrays() for shard in array.addressable_shards if shard.device == device)
    return sum({shard.data.unsafe_buffer_pointer(): shard.data.nbytes for shard in shards}.values())
