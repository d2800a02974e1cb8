"""What programs compiled for an absent GPU cost: seconds to compile them all, and bytes that a step moves."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import absent
import jax
from absent import Report
from cases import Case, programs_of

from pallasite.model.known_sizes import CONFIGS
from pallasite.runtime.execution.program_keys import Forward, Sample
from pallasite.runtime.execution.programs import Programs
from pallasite.runtime.sampling.rows import SamplerLevel

BATCH_SIZES = (1, 16)
INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(?P<name>\S+) = (?P<result>.*?) (?P<op>[a-z][\w-]*)\((?P<operands>[^)]*)\)")
ARRAY = re.compile(r"\b(?:pred|[a-z]+(?P<bits>\d+)\w*)\[(?P<shape>[\d,]*)\]")


def warm_up(case: Case, layers: int) -> Report:
    """In processor seconds. On a card XLA also times candidates for some of its own kernels, which this leaves out."""
    seconds = defaultdict[str, list[float]](list)
    with absent.compiler(case.card, dumps=False) as compiler:
        programs = programs_of(case, layers, compiler.mesh)
        for key in programs.usual_keys(0):
            start = _processor_seconds()
            compiler.compile(partial(programs.lower, key))
            kind = f"Sample, {key.level.name.lower()}" if isinstance(key, Sample) else type(key).__name__
            seconds[kind].append(_processor_seconds() - start)
    seconds["In all"] = [each for kind in seconds.values() for each in kind]
    lines = [f"  {kind:20}{len(own):3} programs{sum(own):7.1f} s" for kind, own in seconds.items()]
    return [f"\n{case}, {layers} layers: warm-up", *lines], []


def _processor_seconds() -> float:
    """With those of child processes, such as ptxas."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def traffic(card: str, model: str, formats: Sequence[str], layers: int) -> Report:
    """Of a decoding step of a dense model, scaled from `layers` to all of them."""
    scale = CONFIGS[model]["num_hidden_layers"] / layers
    gigabytes = {}
    with absent.compiler(card) as compiler:
        for format in dict.fromkeys(("16-bit", *formats)):
            programs = programs_of(Case(card, model, format), layers, compiler.mesh)
            gigabytes[format] = [_step_bytes(compiler, programs, size, scale) / 1e9 for size in BATCH_SIZES]
    lines = [f"\n{card} {model}: GB moved in a step, without the cache, at batch sizes {BATCH_SIZES}"]
    lines += [f"  {format:8}" + "".join(f"{each:8.1f}" for each in own) for format, own in gigabytes.items()]
    plain = gigabytes.pop("16-bit")
    faults = [
        f"{card} {model} {format} moves no fewer bytes than 16 bits at batch size {size}"
        for format, own in gigabytes.items()
        for size, quantized, unquantized in zip(BATCH_SIZES, own, plain, strict=True)
        if quantized >= unquantized
    ]
    return lines, faults


def _step_bytes(compiler: absent.Compiler, programs: Programs, batch_size: int, layer_scale: float) -> float:
    model = programs.model
    pool = jax.eval_shape(lambda: model.new_pool(programs.capacity.num_pages))
    tables = [pool, programs.new_slots(), programs.new_pending_rows()]
    forward = compiler.compile(partial(programs.lower, Forward(batch_size))).as_text()
    sample = compiler.compile(partial(programs.lower, Sample(batch_size, SamplerLevel.PLAIN))).as_text()
    layers = moved_bytes(forward or "", _sizes([tables, model.decoder.embedding]))
    return layer_scale * layers + moved_bytes(sample or "", _sizes(tables))


def _sizes(arrays: Any) -> set[int]:
    return {array.size * array.dtype.itemsize for array in jax.tree.leaves(arrays) if array.ndim > 1}


def moved_bytes(hlo: str, table_sizes: Collection[int]) -> int:
    """The operands and results of a program's launches, outside its loops. Tables are only indexed, so do not count."""
    sizes: dict[str, int] = {}
    moved = 0
    for line in hlo[hlo.index("\nENTRY ") :].splitlines():
        if instruction := INSTRUCTION.match(line):
            name, op = instruction["name"], instruction["op"]
            arrays = [_array_bytes(array) for array in ARRAY.finditer(instruction["result"])]
            arrays = arrays[:1] if op == "custom-call" else arrays  # the others are cuBLAS's working space
            sizes[name] = sum(size for size in arrays if size not in table_sizes)
            if op in ("fusion", "custom-call", "copy"):
                moved += sizes[name] + sum(sizes[each] for each in re.findall(r"%([^\s,]+)", instruction["operands"]))
    return moved


def _array_bytes(array: re.Match[str]) -> int:
    return math.prod(map(int, re.findall(r"\d+", array["shape"]))) * int(array["bits"] or 8) // 8
