"""`x @ weights.T` for every weight format, dense or by expert.

The weights are the left operand, which tensor cores take from registers: codes are decoded on their way there, and
a handful of rows fills the narrow side of the instruction.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallasite.pallas_kernels.activation import Activation, activate
from pallasite.pallas_kernels.runs import tiles_of_runs
from pallasite.pallas_kernels.tiles import MatmulTile, Target
from pallasite.pallas_kernels.triton import access
from pallasite.pallas_kernels.triton.access import Mask, Ref, below, both
from pallasite.pallas_kernels.triton.decoding import Chunk, decode_field, decode_general
from pallasite.pallas_kernels.weight_decoding import SHRINK, group_grid
from pallasite.pallas_kernels.weight_layout import (
    CHUNK,
    Format,
    KernelWeights,
    fields_in_word,
    has_general_layout,
    has_row_scales,
)


class _Steps(NamedTuple):
    """The steps along the inputs that one block sums."""

    first: Any
    length: int


@partial(jax.jit, static_argnames=("format", "activation", "tile", "target"))
def matmul(
    x: Float[Array, "rows inputs"],
    weights: KernelWeights,
    bias: Float[Array, "outputs"] | None,
    live_rows: Int[Array, "1"],
    *,
    format: Format,
    activation: Activation | None,
    tile: MatmulTile,
    target: Target,
) -> Float[Array, "splits rows _outputs"]:
    """Partial sums in float32 for the caller to add up; or, with an activation, one result in the dtype of `x`."""
    rows, inputs = x.shape
    parts = 2 if activation and activation.gated else 1
    outputs = weights.outputs // parts
    tile = _fit(tile, inputs, format)
    grid = (pl.cdiv(rows, tile.rows), pl.cdiv(outputs, tile.outputs))
    steps = pl.cdiv(inputs, tile.depth)
    splits = 1 if activation else tile.splits(grid[0] * grid[1], steps)

    def kernel(x_ref: Ref, weight_refs: KernelWeights, bias_ref: Ref, live_ref: Ref, out_ref: Ref) -> None:
        row_tile, output_tile, split = access.block_index(target, 3)
        first_row = row_tile * tile.rows
        row = first_row + jnp.arange(tile.rows)
        output = output_tile * tile.outputs + jnp.arange(tile.outputs)

        def multiply() -> None:
            row_mask, output_mask = below(row, rows, tile.rows), below(output, outputs, tile.outputs)
            runs = [output + part * outputs for part in range(parts)]
            share = _Steps(first=split * (steps // splits), length=steps // splits)
            sums = _sums(x_ref, weight_refs, 0, row, row_mask, runs, output_mask, share, format, tile, target)
            if bias_ref is not None:
                biases = [jnp.where(split == 0, access.load(bias_ref, (run,), output_mask), 0) for run in runs]
                sums = [y + b.astype(jnp.float32)[:, None] for y, b in zip(sums, biases, strict=True)]
            mask = both(_as_column(output_mask), _as_row(row_mask))
            access.store(out_ref, (split, row[None], output[:, None]), activate(sums, activation), mask)

        if grid[0] == 1:
            multiply()
        else:
            pl.when(first_row < access.load(live_ref, (0,)))(multiply)

    out = jax.ShapeDtypeStruct((splits, rows, outputs), x.dtype if activation else jnp.float32)
    call = access.launch(kernel, f"matmul_{format.name}", (*grid, splits), out, target, tile.warps, tile.stages)
    return call(x, weights, bias, live_rows)


@partial(jax.jit, static_argnames=("format", "tile", "target"))
def grouped_matmul(
    x: Float[Array, "rows inputs"],
    weights: KernelWeights,
    group_sizes: Int[Array, "experts"],
    *,
    format: Format,
    tile: MatmulTile,
    target: Target,
) -> Float[Array, "rows outputs"]:
    """Each run of rows times its own expert's matrix. No tile spans two runs, so an idle expert is never read."""
    rows, inputs = x.shape
    outputs, experts = weights.outputs, len(group_sizes)
    tile = _fit(tile, inputs, format)
    tile_count = min(rows, rows // tile.rows + experts)
    owners, offsets = tiles_of_runs(group_sizes, tile.rows, tile_count)
    ends = jnp.cumsum(group_sizes)[owners]
    spans = jnp.stack([owners, ends - group_sizes[owners] + offsets, ends])

    def kernel(x_ref: Ref, weight_refs: KernelWeights, spans_ref: Ref, out_ref: Ref) -> None:
        expert, start, end = (access.load(spans_ref, (field, pl.program_id(0))) for field in range(3))
        row, output = start + jnp.arange(tile.rows), pl.program_id(1) * tile.outputs + jnp.arange(tile.outputs)

        @pl.when(start < end)
        def _() -> None:
            output_mask = below(output, outputs, tile.outputs)
            share = _Steps(first=0, length=pl.cdiv(inputs, tile.depth))
            [y] = _sums(x_ref, weight_refs, expert, row, row < end, [output], output_mask, share, format, tile, target)
            access.store(out_ref, (row[None], output[:, None]), y, both(_as_column(output_mask), (row < end)[None]))

    grid, out = (tile_count, pl.cdiv(outputs, tile.outputs)), jax.ShapeDtypeStruct((rows, outputs), jnp.float32)
    return access.launch(kernel, f"experts_{format.name}", grid, out, target, tile.warps, tile.stages)(
        x, weights, spans
    )


@partial(jax.jit, static_argnames=("format", "inputs", "dtype", "target"))
def expand(
    weights: KernelWeights, *, format: Format, inputs: int, dtype: Any, target: Target
) -> Float[Array, "outputs inputs"]:
    """One quantized matrix as floats, for products so large that a library's kernel repays the extra pass."""
    outputs, tile = weights.outputs, 64

    def kernel(weight_refs: KernelWeights, out_ref: Ref) -> None:
        chunk, output = pl.program_id(0), pl.program_id(1) * tile + jnp.arange(tile)
        mask = below(output, outputs, tile)
        for start, block in _blocks(weight_refs, 0, chunk, output, mask, format, CHUNK, dtype, target):
            column = (start + jnp.arange(block.shape[1]))[None]
            scaled = _scale_rows(block.astype(jnp.float32), weight_refs, 0, output, mask, format, dtype)
            access.store(
                out_ref, (output[:, None], column), scaled, both(_as_column(mask), below(column, inputs, CHUNK))
            )

    grid, out = (pl.cdiv(inputs, CHUNK), pl.cdiv(outputs, tile)), jax.ShapeDtypeStruct((outputs, inputs), dtype)
    return access.launch(kernel, f"expand_{format.name}", grid, out, target)(weights)


def _fit(tile: MatmulTile, inputs: int, format: Format) -> MatmulTile:
    """Packed weights are read a chunk at a time."""
    return tile._replace(depth=CHUNK if format.is_quantized else min(tile.depth, max(pl.next_power_of_2(inputs), 16)))


def _sums(
    x_ref: Ref,
    weights: KernelWeights,
    expert: Any,
    row: Int[Array, "rows"],
    row_mask: Mask,
    runs: list[Int[Array, "outputs"]],
    output_mask: Mask,
    share: _Steps,
    format: Format,
    tile: MatmulTile,
    target: Target,
) -> list[Float[Array, "outputs rows"]]:
    """For each run of outputs, its products with the rows, over one share of the inputs."""
    inputs, dtype = x_ref.shape[1], x_ref.dtype

    def add_step(step: Array, sums: list[Array]) -> list[Array]:
        at = share.first + step
        blocks = [_blocks(weights, expert, at, run, output_mask, format, tile.depth, dtype, target) for run in runs]
        for same_inputs in zip(*blocks, strict=True):
            start, block = same_inputs[0]
            column = (start + jnp.arange(block.shape[1]))[None]
            x = access.load(
                x_ref, (row[:, None], column), both(_as_column(row_mask), below(column, inputs, tile.depth))
            )
            sums = [y + access.dot(block, x, 1) for y, (_, block) in zip(sums, same_inputs, strict=True)]
        return sums

    sums = lax.fori_loop(0, share.length, add_step, [jnp.zeros((tile.outputs, tile.rows), jnp.float32) for _ in runs])
    return [_scale_rows(y, weights, expert, run, output_mask, format, dtype) for y, run in zip(sums, runs, strict=True)]


def _blocks(
    weights: KernelWeights,
    expert: Any,
    step: Array,
    output: Int[Array, "outputs"],
    mask: Mask,
    format: Format,
    depth: int,
    dtype: Any,
    target: Target,
) -> Iterator[tuple[Array, Float[Array, "outputs lanes"]]]:
    """The weights of one step as blocks of floats, each with its first input."""
    if not format.is_quantized:
        column = (step * depth + jnp.arange(depth))[None]
        inside = both(_as_column(mask), below(column, weights.codes.shape[-1], depth))
        yield step * depth, access.load(weights.codes, (expert, output[:, None], column), inside).astype(dtype)
        return
    lanes = CHUNK // fields_in_word(format)
    words = access.load(weights.codes, (expert, step, output[:, None], jnp.arange(lanes)[None]), _as_column(mask))
    if has_general_layout(format):
        chunk = Chunk(weights, expert, step, output, mask, format)
        for field, block in enumerate(decode_general(chunk, words, dtype, target)):
            yield step * CHUNK + field * lanes, block
        return
    if format.group_size:
        zeros = access.load(weights.zeros, (expert, step, output), mask)
        scales = [access.load(weights.scales, (expert, 2 * step + half, output), mask) for half in range(2)]
    for field in range(fields_in_word(format)):
        per_row = group_grid(scales[field // 2], zeros, field, format, dtype) if format.group_size else ()
        yield step * CHUNK + field * lanes, decode_field(words, per_row, field, format, dtype, target)


def _scale_rows(
    y: Float[Array, "outputs n"],
    weights: KernelWeights,
    expert: Any,
    output: Array,
    mask: Mask,
    format: Format,
    dtype: Any,
) -> Float[Array, "outputs n"]:
    if not has_row_scales(format):
        return y
    return y * (access.load(weights.scales, (expert, output), mask) * SHRINK[jnp.dtype(dtype).name])[:, None]


def _as_column(mask: Mask) -> Mask:
    return None if mask is None else mask[:, None]


def _as_row(mask: Mask) -> Mask:
    return None if mask is None else mask[None]
