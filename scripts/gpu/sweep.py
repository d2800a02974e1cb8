"""Timing each tile of the table beside its neighbours, in whole layers, as jobs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from models import Config
from timing import layer_timer
from workers import Job, turn

from pallasite.model.formats.weight_format import FORMATS
from pallasite.model.ops.gpu import GpuOps
from pallasite.pallas_kernels.tiles import BYTES, FLOATS, NIBBLES, AttentionTile, MatmulRule, MatmulTile

Tile = TypeVar("Tile", MatmulTile, AttentionTile)


class Case(NamedTuple):
    label: str
    ops: GpuOps
    format: str
    runs: list[tuple[int, int]]  # sequences of (cached, new) tokens


def matmul_case(ops: GpuOps, format: str, rows: int, backend: str, tile: MatmulTile | None) -> Case:
    """With no tile, products are XLA's, on expanded weights."""
    rules = () if tile is None else (MatmulRule(backend, FLOATS + BYTES + NIBBLES, 2**20, tile),)
    label = f"matmul {format} rows={rows} " + (f"{backend} {tuple(tile)}" if tile else "xla")
    runs = [(511, 1)] * rows if rows <= 64 else [(0, rows)]
    return Case(label, replace(ops, generation=replace(ops.generation, matmul=rules)), format, runs)


def decode_case(ops: GpuOps, batch: int, context: int, backend: str, tile: AttentionTile) -> Case:
    ops = replace(ops, generation=replace(ops.generation, decode=((backend, tile), *ops.generation.decode)))
    return Case(f"decode {batch}x{context} {backend} {tuple(tile)}", ops, ops.dtype, [(context - 1, 1)] * batch)


def prefill_case(ops: GpuOps, tile: AttentionTile) -> Case:
    ops = replace(ops, generation=replace(ops.generation, prefill=tile))
    return Case(f"prefill 2048 {tuple(tile)}", ops, ops.dtype, [(0, 2048)])


def sweep_jobs(ops: GpuOps, config: Config, processes: int, smoke: bool) -> Iterator[Job]:
    """One job for each process, so that all compiling ends before any timing starts."""
    cases = list(_cases(ops))
    for first in range(min(processes, len(cases))):
        share, layers = (cases[-1:], 1) if smoke else (cases[first::processes], 8)
        yield f"sweep {first}, microseconds a layer", partial(time_cases, share, config, layers)


def time_cases(cases: Sequence[Case], config: Config, layers: int) -> dict[str, Any]:
    timers, results = {}, {}
    with turn(alone=False):
        for case in cases:
            try:
                timers[case.label] = layer_timer(case.ops, config, case.format, case.runs, layers)
            except Exception as error:  # a neighbour may need more shared memory than there is
                results[case.label] = f"does not compile: {str(error)[:100]}"
    assert timers, results
    with turn(alone=True):
        return results | {label: timer() for label, timer in timers.items()}


def _cases(ops: GpuOps) -> Iterator[Case]:
    table = ops.generation
    yield from (prefill_case(ops, tile) for tile in _neighbours(table.prefill))
    for rule in table.matmul:
        if rule.backend in ops.matmul_backends:
            format = next(name for name, format in FORMATS.items() if format.code_type == rule.code_types[0])
            rows = 1 if rule.most_rows <= 8 else rule.most_rows
            yield from (matmul_case(ops, format, rows, rule.backend, tile) for tile in _neighbours(rule.tile))
    for backend, decode in table.decode:
        if backend in ops.attention_backends:
            for batch in (32, 1):
                yield from (decode_case(ops, batch, 512, backend, tile) for tile in _neighbours(decode))


def _neighbours(tile: Tile) -> list[Tile]:
    found = [tile._replace(stages=tile.stages + step) for step in (-1, 1)]
    if tile.blocks > 1:
        found.append(tile._replace(blocks=tile.blocks * 2))
    return [*found, tile]
