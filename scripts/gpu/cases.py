"""What to compile for absent GPUs, and the engine's programs for each such case."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import absent
import jax
from jax.sharding import Mesh
from models import blueprint_of, model_of_shapes

from pallasite.model.formats.catalog import GGUF_FORMATS
from pallasite.model.known_sizes import CONFIGS
from pallasite.model.loaded import Model
from pallasite.model.ops import gpu
from pallasite.model.ops.attention_types import KVPages
from pallasite.model.ops.choice import choose_types
from pallasite.model.ops.state_types import StateSlots
from pallasite.model.weights import WeightFormats
from pallasite.runtime.config.options import EngineOptions
from pallasite.runtime.execution import memory
from pallasite.runtime.execution.adapter_programs import AdapterPrograms
from pallasite.runtime.execution.program_keys import Sample
from pallasite.runtime.execution.programs import Capacity, Programs
from pallasite.runtime.sampling.rows import SamplerLevel

FORMATS = ("16-bit", "int8", "fp8", "int4")
# Of the integer formats, which are a product of choices, each width of codes, size of groups and type of scales once.
INTEGER_FORMATS = ["int4_g128_float16_zeros", "int2_g16_float16_zeros", "int3_g64_bfloat16", "int8_g32_float32_zeros"]
FILE_FORMATS = [*(format.name for format in GGUF_FORMATS), *INTEGER_FORMATS, "fp8", "fp8_g128", "mxfp4", "nvfp4", "nf4"]
CACHES = {"int8": "int8", "fp8": "fp8"}  # 8-bit weights are compiled with the like cache, to cover both at once
POOL_ARRAY_BYTES = 8 << 30  # far more than any step needs for itself, so that a copy shows
DEFAULT_SHARE_BYTES = int(EngineOptions().gpu_memory_utilization * absent.MEMORY_BYTES)
STEP_TOKENS, SLOTS = 2048, 256  # the defaults on a GPU


class Case(NamedTuple):
    card: str
    model: str
    format: str
    buckets: tuple[int, ...] = (1, 16, 64, 256, 2048)
    devices: int = 1
    whole: bool = False  # every layer, to report the memory on each device
    samplers: tuple[Sample, ...] = (Sample(1, SamplerLevel.PLAIN),)
    adapters: bool = False  # with the default slots for LoRA adapters

    def __str__(self) -> str:
        return f"{self.card} {self.model} {self.format}" + " with adapters" * self.adapters


SHARDED = Case("H100", "llama-2-70b", "16-bit", (1, 2048), devices=4, whole=True)
QUICK = [
    Case("H100", "llama-3.1-8b", "16-bit", (1, 2048), samplers=(Sample(8, SamplerLevel.FULL),)),
    Case("H100", "llama-3.1-8b", "int4", (16,), samplers=()),
    Case("A100", "llama-3.1-8b", "fp8", (256,), samplers=()),
    Case("L4", "smollm2-360m", "int8", (1,)),
    Case("T4", "llama-3.1-8b", "int4", (1,)),
    SHARDED._replace(format="int8", buckets=(16,), whole=False),
]
# What the families add to Llama's step: sinks, heads of 512, borrowed caches, viewed pages, partial rotary.
FAMILIES = [
    Case("H100", "gpt-oss-20b", "16-bit", (1, 256)),
    Case("H100", "gemma-4-e2b", "16-bit", (1, 256)),
    Case("A100", "gemma-4-26b-a4b", "int8", (1, 256)),
    Case("A100", "pythia-1.4b", "16-bit", (1, 256)),
    *(
        Case("H100", model, "16-bit", (1, 256))
        for model in ("phi-4-mini", "smollm3-3b", "olmo-3-7b", "granite-3.3-8b", "ministral-3-8b")
    ),
    Case("L4", "olmo-2-1b", "16-bit", (1, 256)),
    # Latent attention, short convolutions and Mamba-2.
    Case("H100", "deepseek-v3", "fp8", (1, 2048)),
    Case("A100", "glm-4.7-flash", "16-bit", (1, 256)),
    Case("L4", "lfm2-1.2b", "16-bit", (1, 256)),
    Case("H100", "granite-4.0-h-tiny", "16-bit", (1, 256)),
    # Gated DeltaNet.
    Case("L4", "qwen3.5-0.8b", "16-bit", (1, 256, 2048)),
    Case("H100", "qwen3-next-80b-a3b", "int4", (1, 256)),
]
# On dense matrices, on experts and on latent attention's.
ADAPTERS = [
    Case("H100", "llama-3.1-8b", "int4", (1, 2048), adapters=True),
    Case("A100", "glm-4.7-flash", "16-bit", (2048,), samplers=(), adapters=True),
]


def programs_of(case: Case, layers: int, mesh: Mesh) -> Programs:
    """A whole model gets all that its weights leave for a pool."""
    model = _model(case, layers, mesh.devices)
    context = model.config.context_length
    if case.whole:
        taken = model.weight_bytes // case.devices + memory.working_bytes(model, STEP_TOKENS, SLOTS, context)
        pages, state_slots = (DEFAULT_SHARE_BYTES - taken) // memory.page_bytes(model), 0
    else:
        pool = jax.eval_shape(lambda: model.new_pool(1, state_slots=1))
        page_bytes, slot_bytes = _largest_array_bytes(pool, KVPages), _largest_array_bytes(pool, StateSlots)
        pages, state_slots = POOL_ARRAY_BYTES // page_bytes, POOL_ARRAY_BYTES // slot_bytes if slot_bytes else 0
    capacity, defaults = Capacity(pages, SLOTS, STEP_TOKENS, context, state_slots), EngineOptions()
    if case.adapters:
        return AdapterPrograms(model, capacity, model.config.vocab_size, defaults.max_loras, defaults.max_lora_rank)
    return Programs(model, capacity, model.config.vocab_size)


def _largest_array_bytes(pool: list[Any], kind: type) -> int:
    arrays = jax.tree.leaves([each for each in pool if isinstance(each, kind)])
    return max((array.size * array.dtype.itemsize for array in arrays), default=0)


def _model(case: Case, layers: int, devices: Any) -> Model:
    """A layer of each kind, with the types and ops that the engine chooses on that card."""
    card, blueprint = absent.CARDS[case.card], blueprint_of(CONFIGS[case.model])
    config, quantization = blueprint.config, None if case.format == "16-bit" else case.format
    kinds = list({(layer.mixer, layer.feed_forward): layer for layer in config.layers}.values())
    if not case.whole:
        config = replace(config, layers=tuple(kinds[index % len(kinds)] for index in range(max(layers, len(kinds)))))
    device = SimpleNamespace(platform="gpu", device_kind=card.kind, compute_capability="{}.{}".format(*card.capability))
    cache, overflows = CACHES.get(case.format, "auto"), config.overflows_float16
    types = choose_types(device, blueprint.stored_dtype, "auto", quantization, cache, overflows)
    ops, formats = gpu.for_capability(card.capability, types.activations), WeightFormats(types.weights, quantization)
    return model_of_shapes(replace(blueprint, config=config), ops, formats, types.cache, devices)
