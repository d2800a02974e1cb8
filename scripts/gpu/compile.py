"""Compile the engine's steps for absent GPUs. Fails on a spill, a copy of the pool, or a matmul off tensor cores."""

import argparse
import multiprocessing
import operator
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import absent
import costs
import jax
from absent import Report
from cases import (
    ADAPTERS,
    FAMILIES,
    FILE_FORMATS,
    FORMATS,
    POOL_ARRAY_BYTES,
    QUICK,
    SHARDED,
    SLOTS,
    STEP_TOKENS,
    Case,
    programs_of,
)
from jax.sharding import NamedSharding, PartitionSpec
from models import product_calls

from pallasite.model.formats.catalog import format_named
from pallasite.model.known_sizes import CONFIGS
from pallasite.model.ops import gpu
from pallasite.model.ops.gpu.plain import MOST_SUMMED_ROWS
from pallasite.runtime.execution import memory
from pallasite.runtime.execution.program_keys import Forward, ProgramKey, Sample

PRODUCTS = ("matmul", "experts", "attention")


def compile_case(case: Case, layers: int) -> Report:
    with absent.compiler(case.card, case.devices) as compiler:
        programs = programs_of(case, layers, compiler.mesh)
        model, capacity = programs.model, programs.capacity
        weights = model.weight_bytes / case.devices
        working = memory.working_bytes(model, STEP_TOKENS, SLOTS, capacity.max_length)
        keys: dict[str, ProgramKey] = {f"forward {tokens}": Forward(tokens) for tokens in case.buckets}
        keys |= {f"sample {key.num_rows} {key.level.name.lower()}": key for key in case.samplers}
        lines = [
            f"\n{case.devices} x {case}: {model.ops.describe()}, "
            f"{model.ops.dtype} activations, {model.cache_dtype} cache, "
            f"{weights / 1e6:,.0f} MB of weights a device in {len(model.config.layers)} layers"
        ]
        if case.whole:
            pool_bytes = capacity.num_pages * memory.page_bytes(model)
            pool_tokens = capacity.num_pages * model.ops.page_size
            lines.append(f"  each device: {pool_bytes / 1e6:,.0f} MB of cache, for {pool_tokens:,} tokens")
        faults = []
        for name, key in keys.items():
            try:
                analysis: Any = compiler.compile(partial(programs.lower, key)).memory_analysis()
            except Exception as error:  # each compiler has errors of its own
                faults.append(f"{name} does not compile: {error!r:.600}")
                continue
            temporary = analysis.temp_size_in_bytes
            lines.append(
                f"  {name}: {len(absent.launches(compiler.dump))} launches, {temporary / 1e6:,.1f} MB temporary"
            )
            added = temporary + analysis.output_size_in_bytes - analysis.alias_size_in_bytes
            if case.whole:
                lines[-1] += f", {(analysis.argument_size_in_bytes + added) / 1e6:,.0f} MB in all on each device"
            elif added >= POOL_ARRAY_BYTES * 0.9:
                faults.append(f"{name} copies the pool")
            if added > working:
                faults.append(f"{name} needs more memory than the engine keeps free")
            if not absent.knows_its_memory(compiler.dump):
                faults.append(f"{name} is planned for 80% of the card, so XLA would log an error with the default pool")
            if isinstance(key, Sample) and absent.has_control_flow(compiler.dump):
                faults.append(f"{name} has a branch or a loop, which the host would wait for")
            _report_kernels(case.card, name, compiler.dump, lines, faults)
        return lines, [f"{case} {fault}" for fault in faults]


def compile_products(card_name: str, format_names: list[str]) -> Report:
    """Every product with matrices in formats that only files bring, without a model around them."""
    card, lines, faults = absent.CARDS[card_name], [f"\n{card_name}: products alone"], []
    ops = gpu.for_capability(card.capability, "bfloat16" if card.capability >= (8, 0) else "float16")
    with absent.compiler(card_name) as compiler:
        on_card = NamedSharding(compiler.mesh, PartitionSpec())
        for format_name in format_names:
            for name, (op, arguments) in product_calls(ops, format_named(format_name)).items():
                try:
                    jitted = jax.jit(op, in_shardings=on_card, out_shardings=on_card)
                    analysis: Any = compiler.compile(partial(jitted.lower, *arguments)).memory_analysis()
                except Exception as error:  # each compiler has errors of its own
                    faults.append(f"{name} does not compile: {error!r:.600}")
                    continue
                x, matrix, *_ = arguments
                has_few_rows = x.shape[0] <= MOST_SUMMED_ROWS
                if has_few_rows and len(matrix.shape) == 2 and analysis.temp_size_in_bytes > matrix.nbytes / 2:
                    faults.append(f"{name} writes out its matrix")
                _report_kernels(card_name, name, compiler.dump, lines, faults)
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


def _jobs(options: argparse.Namespace) -> list[Callable[[], Report]]:
    def steps(*cases: Case) -> list[Callable[[], Report]]:
        return [partial(compile_case, case, options.layers) for case in cases]

    matrix = [Case(*each) for each in product(options.gpus, options.models, options.formats)]
    traffic = partial(costs.traffic, "T4", options.models[0], options.formats, options.layers)
    if options.quick:
        return steps(*QUICK)
    if options.sharded:
        return steps(SHARDED)
    if options.families is not None:
        return steps(*(case for case in FAMILIES if case.model in options.families or not options.families))
    if options.adapters:
        return steps(*ADAPTERS)
    if options.products:
        return [partial(compile_products, card, options.products) for card in options.gpus]
    if options.warm_up:
        return [partial(costs.warm_up, case, options.layers) for case in matrix]
    if options.traffic:
        return [traffic]
    if sys.argv[1:]:
        return steps(*matrix)
    products = [partial(compile_products, card, FILE_FORMATS) for card in options.gpus]
    return [*steps(*matrix, *FAMILIES, *ADAPTERS, SHARDED), *products, traffic]


def main() -> int:
    parser = argparse.ArgumentParser("compile-for-gpu", description=__doc__)
    parser.add_argument("--gpus", nargs="+", default=list(absent.CARDS), choices=absent.CARDS)
    parser.add_argument("--models", nargs="+", default=["llama-3.1-8b", "smollm2-360m"], choices=CONFIGS)
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    parser.add_argument("--layers", type=int, default=2, help="at their real widths")
    parser.add_argument("--quick", action="store_true", help="a few steps, in place of the three lists above")
    parser.add_argument("--sharded", action="store_true", help="only the last case: all of Llama-2-70B on four H100s")
    parser.add_argument(
        "--families",
        nargs="*",
        metavar="MODEL",
        choices=[case.model for case in FAMILIES],
        help="only a case for each family, or for these",
    )
    parser.add_argument("--adapters", action="store_true", help="only steps with slots for LoRA adapters")
    parser.add_argument("--products", nargs="+", metavar="FORMAT", help="only the products, in formats such as q4_k")
    parser.add_argument("--warm-up", action="store_true", help="count and time all that warm_up() compiles")
    parser.add_argument("--traffic", action="store_true", help="only the bytes that a step moves on a T4, by format")
    jobs = _jobs(parser.parse_args())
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
