"""For commands that name their adapters up front: a wrong one is refused before the model's weights load."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pallasite.model.adapters.adapter import LoRAAdapter
from pallasite.model.adapters.base import AdapterBase
from pallasite.model.adapters.fitted import FittedAdapter
from pallasite.runtime.config.lora_request import LoRARequest
from pallasite.runtime.config.options import EngineOptions
from pallasite.runtime.requests.adapters import fit_to_base
from pallasite.runtime.startup import find_model


class Preloaded(NamedTuple):
    adapters: list[FittedAdapter]
    options: EngineOptions  # with slots of a rank that holds them all, and no more slots than adapters


def preload(model: str, options: EngineOptions, choices: Sequence[LoRARequest | LoRAAdapter]) -> Preloaded:
    base = AdapterBase.of(find_model(model, options))
    adapters = [fit_to_base(choice, base) for choice in choices]
    rank = max(options.max_lora_rank, *(adapter.rank for adapter in adapters))
    num_slots = min(options.max_loras, len(adapters))
    return Preloaded(adapters, replace(options, enable_lora=True, max_loras=num_slots, max_lora_rank=rank))
