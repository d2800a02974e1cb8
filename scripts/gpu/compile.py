"""Compile the engine's steps for absent GPUs. Fails on a spill, a copy of the pool, or a matmul off tensor cores."""

import argparse
import multiprocessing
import operator
import os
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import absent
import jax
from jax.sharding import NamedSharding, PartitionSpec
from models import blueprint_of, model_of_shapes, product_calls

from pallasite.model.formats.catalog import format_named
from pallasite.model.known_sizes import CONFIGS
from pallasite.model.loaded import Model
from pallasite.model.ops import gpu
from pallasite.model.ops.attention_types import KVPages
from pallasite.model.ops.choice import choose_types
from pallasite.model.ops.state_types import StateSlots
from pallasite.model.weights import WeightFormats
from pallasite.plan.hardware import CARDS
from pallasite.runtime.execution import memory
from pallasite.runtime.execution.program_keys import Forward, Sample
from pallasite.runtime.execution.programs import Capacity, Programs
from pallasite.runtime.sampling.rows import SamplerLevel

FORMATS = ("16-bit", "int8", "fp8", "int4")
FILE_FORMATS = ["q4_k", "q6_k", "q8_0", "int4_g128_float16_zeros", "fp8_g128", "mxfp4", "nvfp4", "nf4"]
CACHES = {"int8": "int8", "fp8": "fp8"}  # 8-bit weights are compiled with the like cache, to cover both at once
POOL_ARRAY_BYTES = 8 << 30  # far more than any step needs for itself, so that a copy shows
H100_BYTES = int(0.9 * CARDS["h100"].usable_gibibytes * 2**30)  # at the default gpu_memory_utilization
PRODUCTS = ("matmul", "experts", "attention")


class Case(NamedTuple):
    card: str
    model: str
    format: str
    buckets: tuple[int, ...] = (1, 16, 64, 256, 2048)
    devices: int = 1
    whole: bool = False  # every layer, to report the memory on each device


SHARDED = Case("H100", "llama-2-70b", "16-bit", (1, 2048), devices=4, whole=True)
QUICK = [
    Case("H100", "llama-3.1-8b", "16-bit", (1, 2048)),
    Case("H100", "llama-3.1-8b", "int4", (16,)),
    Case("A100", "llama-3.1-8b", "fp8", (256,)),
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
    # Latent attention, short convolutions and Mamba-2.
    Case("H100", "deepseek-v3", "fp8", (1, 2048)),
    Case("A100", "glm-4.7-flash", "16-bit", (1, 256)),
    Case("L4", "lfm2-1.2b", "16-bit", (1, 256)),
    Case("H100", "granite-4.0-h-tiny", "16-bit", (1, 256)),
    # Gated DeltaNet.
    Case("L4", "qwen3.5-0.8b", "16-bit", (1, 256, 2048)),
    Case("H100", "qwen3-next-80b-a3b", "int4", (1, 256)),
]


def compile_case(case: Case, layers: int) -> tuple[list[str], list[str]]:
    """Lines to print, and faults."""
    with tempfile.TemporaryDirectory() as scratch:
        dump = Path(scratch, "dump")
        os.environ.update(absent.environment(dump))
        mesh = absent.mesh_of(absent.CARDS[case.card], case.devices)
        model = _model(case, layers, mesh.devices)
        pool = jax.eval_shape(lambda: model.new_pool(1, state_slots=1))
        page_bytes, slot_bytes = _largest_array_bytes(pool, KVPages), _largest_array_bytes(pool, StateSlots)
        weights, context = model.weight_bytes // case.devices, model.config.context_length
        working = memory.working_bytes(model, 2048, 256, context)
        pages = (
            (H100_BYTES - weights - working) // memory.page_bytes(model)
            if case.whole
            else POOL_ARRAY_BYTES // page_bytes
        )
        state_slots = POOL_ARRAY_BYTES // slot_bytes if slot_bytes else 0
        programs = Programs(model, Capacity(pages, 256, 2048, context, state_slots), model.config.vocab_size)
        steps = {f"forward {tokens}": partial(programs.lower, Forward(tokens)) for tokens in case.buckets}
        steps["sample 1"] = partial(programs.lower, Sample(1, SamplerLevel.PLAIN))
        lines = [
            f"\n{case.devices} x {case.card} {case.model} {case.format}: {model.ops.describe()}, "
            f"{model.ops.dtype} activations, {model.cache_dtype} cache, "
            f"{weights / 1e6:,.0f} MB of weights a device in {len(model.config.layers)} layers"
        ]
        if case.whole:
            pool_bytes = pages * memory.page_bytes(model)
            pool_tokens = pages * model.ops.page_size
            lines.append(f"  each device: {pool_bytes / 1e6:,.0f} MB of cache, for {pool_tokens:,} tokens")
        faults = []
        for name, lower in steps.items():
            shutil.rmtree(dump, ignore_errors=True)
            dump.mkdir()
            try:
                with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                    analysis: Any = lower().compile().memory_analysis()
            except Exception as error:  # each compiler has errors of its own
                faults.append(f"{name} does not compile: {error!r:.600}")
                continue
            temporary = analysis.temp_size_in_bytes
            lines.append(f"  {name}: {len(absent.launches(dump))} launches, {temporary / 1e6:,.1f} MB temporary")
            added = temporary + analysis.output_size_in_bytes - analysis.alias_size_in_bytes
            if case.whole:
                lines[-1] += f", {(analysis.argument_size_in_bytes + added) / 1e6:,.0f} MB in all on each device"
            elif added >= POOL_ARRAY_BYTES * 0.9:
                faults.append(f"{name} copies the pool")
            if added > working:
                faults.append(f"{name} needs more memory than the engine keeps free")
            _report_kernels(case.card, name, dump, lines, faults)
        return lines, [f"{case.card} {case.model} {case.format} {fault}" for fault in faults]


def compile_products(card_name: str, format_names: list[str]) -> tuple[list[str], list[str]]:
    """Every product with matrices in formats that only files bring, without a model around them."""
    card, lines, faults = absent.CARDS[card_name], [f"\n{card_name}: products alone"], []
    ops = gpu.for_capability(card.capability, "bfloat16" if card.capability >= (8, 0) else "float16")
    with tempfile.TemporaryDirectory() as scratch:
        dump = Path(scratch, "dump")
        os.environ.update(absent.environment(dump))
        mesh = absent.mesh_of(card)
        on_card = NamedSharding(mesh, PartitionSpec())
        for format_name in format_names:
            for name, (op, arguments) in product_calls(ops, format_named(format_name)).items():
                shutil.rmtree(dump, ignore_errors=True)
                dump.mkdir()
                try:
                    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                        jax.jit(op, in_shardings=on_card, out_shardings=on_card).lower(*arguments).compile()
                except Exception as error:  # each compiler has errors of its own
                    faults.append(f"{name} does not compile: {error!r:.600}")
                _report_kernels(card_name, name, dump, lines, faults)
    return lines, [f"{card_name} {fault}" for fault in faults]


def _report_kernels(card: str, step: str, dump: Path, lines: list[str], faults: list[str]) -> None:
    for kernel in dict.fromkeys(absent.kernels(dump)):
        lines.append(
            f"    {card:5}{kernel.backend:7}{kernel.name:26}{kernel.registers:4} registers"
            f"{kernel.spilled_bytes:5} spilled{kernel.shared_bytes:>7} shared  {kernel.tensor_cores}"
        )
        if kernel.spilled_bytes:
            faults.append(f"{step}: {kernel.name} spills {kernel.spilled_bytes} bytes")
        if not kernel.tensor_cores and any(word in kernel.name for word in PRODUCTS):
            faults.append(f"{step}: {kernel.name} does not use the tensor cores")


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


def main() -> int:
    parser = argparse.ArgumentParser("compile-for-gpu", description=__doc__)
    parser.add_argument("--gpus", nargs="+", default=list(absent.CARDS), choices=absent.CARDS)
    parser.add_argument("--models", nargs="+", default=["llama-3.1-8b", "smollm2-360m"], choices=CONFIGS)
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    parser.add_argument("--layers", type=int, default=2, help="at their real widths")
    parser.add_argument("--quick", action="store_true", help="a few steps, in place of the three lists above")
    parser.add_argument("--sharded", action="store_true", help="only the last case: all of Llama-2-70B on four H100s")
    parser.add_argument("--families", action="store_true", help="only a case for each of the newer families")
    parser.add_argument("--products", nargs="+", metavar="FORMAT", help="only the products, in formats such as q4_k")
    options = parser.parse_args()
    matrix = [Case(*each) for each in product(options.gpus, options.models, options.formats)]
    cases = QUICK if options.quick else [SHARDED] if options.sharded else matrix
    cases = FAMILIES if options.families else cases if sys.argv[1:] else [*matrix, *FAMILIES, SHARDED]
    jobs = [partial(compile_case, case, options.layers) for case in cases]
    if options.products:
        jobs = [partial(compile_products, card, options.products) for card in options.gpus]
    elif not sys.argv[1:]:
        jobs += [partial(compile_products, card, FILE_FORMATS) for card in options.gpus]
    print(f"JAX {jax.__version__}")
    os.environ["JAX_PLATFORMS"] = "cpu"
    faults = []
    # A process for each case, since Mosaic compiles for only one architecture in a process.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        for lines, found in processes.map(operator.call, jobs):
            print("\n".join(lines), flush=True)
            faults += found
    print("", *(f"FAULT {fault}" for fault in faults), f"{len(jobs)} cases, {len(faults)} faults", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
