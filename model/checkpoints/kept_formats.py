"""The formats that a checkpoint's matrices arrive in and keep, known before any weight is read."""

import functools
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallasite.model.checkpoints.random_weights import RandomWeights
from pallasite.model.checkpoints.stored import Stored
from pallasite.model.config import ModelConfig
from pallasite.model.decoder import Decoder
from pallasite.model.formats.assembly import of_parts
from pallasite.model.formats.matrix import Matrix, Part
from pallasite.model.formats.weight_format import MIXED, WeightFormat
from pallasite.model.partition import TensorAxes
from pallasite.model.weights import Name, WeightFormats, Weights

SMALL_SCALE_BITS = {"e8m0": 120, "e4m3": 0x20}
SMALL_SCALE = 2**-9
FINITE_FP8_BITS = 0xB7


class Run(NamedTuple):
    """Neighbouring outputs of a matrix that are stored alike."""

    format: WeightFormat
    outputs: int
    is_reordered: bool = False  # its columns are in another order than the inputs


Layout = tuple[Run, ...]
Layouts = Mapping[Name, Layout]


@dataclass(frozen=True)
class KeptFormats(WeightFormats):
    """Matrices that have a layout keep it. The others are converted as usual."""

    layouts: tuple[tuple[Name, Layout], ...] = ()

    @functools.cached_property
    def by_name(self) -> Layouts:
        return dict(self.layouts)

    @property
    def used(self) -> list[str]:
        has_head = any(Name(table, None) in self.by_name for table in ("head", "embedding"))
        kept = {run.format.name for layout in self.by_name.values() for run in layout}
        return sorted(kept if has_head else {*kept, self.dtype})

    @property
    def commonest(self) -> WeightFormat:
        return Counter(run.format for layout in self.by_name.values() for run in layout).most_common(1)[0][0]

    def of(self, name: Name) -> WeightFormat:
        if name not in self.by_name:
            return super().of(name)
        layout = self.by_name[name]
        return layout[0].format if len(layout) == 1 else MIXED


@dataclass(frozen=True)
class RandomCodes(RandomWeights):
    """Random weights in a checkpoint's own formats, so that they run as fast as the real ones."""

    layouts: Layouts = field(default_factory=dict)

    def read(self, name: Name, outputs: tuple[int, ...], inputs: int | None) -> Matrix:
        if inputs is None or not is_quantized(self.layouts.get(name, ())):
            return super().read(name, outputs, inputs)
        shape = (*([name.experts] if name.experts else []), sum(outputs), inputs)
        return random_codes(self.layouts[name], shape, zlib.crc32(repr(name).encode()))


def random_codes(layout: Layout, shape: tuple[int, ...], seed: int = 0) -> Matrix:
    """`shape` may be that of one device's share, whose runs keep their proportions."""
    *experts, outputs, inputs = shape
    whole, parts = sum(run.outputs for run in layout), []
    for run in layout:
        like = Matrix.abstract(run.format, (*experts, max(1, run.outputs * outputs // whole), inputs))
        arrays = {name: _filled(name, array, run.format, seed) for name, array in like.arrays.items()}
        order = jnp.broadcast_to(jnp.arange(inputs)[::-1], (*experts, inputs)) if run.is_reordered else None
        parts.append(Part(Matrix.from_arrays(arrays, run.format, inputs), order))
    return of_parts(parts)


def _filled(name: str, like: Any, format: WeightFormat, seed: int) -> jax.Array:
    if name == "codes" and like.dtype.itemsize == 1:
        bits = jax.random.bits(jax.random.key(jnp.uint32(seed), impl="rbg"), like.shape, jnp.uint8)
        return (bits if format.has_integer_codes else bits & FINITE_FP8_BITS).view(like.dtype)
    if jnp.issubdtype(like.dtype, jnp.floating):
        return jnp.full(like.shape, SMALL_SCALE, like.dtype)
    return jnp.full(like.shape, SMALL_SCALE_BITS.get(str(format.scale_type), 1), like.dtype)


def is_quantized(layout: Layout) -> bool:
    return any(run.format.is_quantized for run in layout)


def layouts_of(config: ModelConfig, sources: Callable[[Name], Sequence[Stored]]) -> Layouts:
    """`sources` gives the stored tensors of a matrix, one expert after another."""
    layouts = {}
    for name, axes in matrix_axes(config).items():
        tensors = sources(name)
        layouts[name] = _layout(tensors[: max(1, len(tensors) // (name.experts or 1))], sum(axes.sizes[0]))
    return layouts


def usual_layouts(config: ModelConfig, format: WeightFormat, method: str) -> Layouts:
    """A guess, where there is only config.json: the layers' matrices are quantized, and routers and tables are not."""
    return {
        name: (Run(format, sum(axes.sizes[0])),)
        for name, axes in matrix_axes(config).items()
        if name.layer is not None and name.block != "router" and (name.experts or method != "mxfp4")
    }


def _layout(tensors: Sequence[Stored], outputs: int) -> Layout:
    """Of the matrix that has the outputs of all these."""
    parts = [part for stored in tensors for part in stored.parts or [stored]]
    runs = []
    for (format, is_reordered), alike in groupby(parts, lambda part: (part.format, part.is_reordered)):
        assert format, "only weights are read"
        runs.append(Run(format, sum(part.shape[-2:][0] for part in alike), is_reordered))
    return tuple(runs) if len(runs) > 1 else (runs[0]._replace(outputs=outputs),)


def matrix_axes(config: ModelConfig) -> dict[Name, TensorAxes]:
    """Of every matrix that the blocks ask for."""
    asked: dict[Name, TensorAxes] = {}
    Decoder(Weights(asked.__setitem__), config)
    return {name: axes for name, axes in asked.items() if axes.inputs is not None}
