"""`x @ weights.T` on Hopper. A block streams 64 outputs' weights through a ring of buffers into wgmma.

The ring is filled with weights before the kernel waits for its predecessor, so that memory stays busy through the
small kernels between two products. Weights must therefore be arguments of the program, not results within it.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array, Float, UInt16

from pallasite.pallas_kernels.activation import Activation, activate
from pallasite.pallas_kernels.mosaic.ring import TILE, Ref, await_inputs, launch, per_row, spread, swizzled
from pallasite.pallas_kernels.tiles import MatmulTile, Target
from pallasite.pallas_kernels.weight_decoding import SHRINK, decode, decode_ptx, group_grid
from pallasite.pallas_kernels.weight_layout import CHUNK, Format, KernelWeights, fields_in_word, has_row_scales


@partial(jax.jit, static_argnames=("format", "activation", "tile", "target"))
def matmul(
    x: Float[Array, "rows inputs"],
    weights: KernelWeights,
    bias: Float[Array, "outputs"] | None,
    *,
    format: Format,
    activation: Activation | None,
    tile: MatmulTile,
    target: Target,
) -> Float[Array, "splits rows _outputs"]:
    """As Triton's `matmul`, where the tile divides the inputs and outputs."""
    (live, inputs), dtype, interpret = x.shape, x.dtype, target.interpret
    # TMA clips what overhangs an array, if that is whole tiles of 8 rows or less than one. The interpreter does not.
    x = jnp.pad(x, ((0, -live % (tile.rows if interpret else 8 if live > 8 else 1)), (0, 0)))
    parts = 2 if activation and activation.gated else 1
    outputs, chunks = weights.outputs // parts, tile.depth // CHUNK
    grid = {"outputs": outputs // tile.outputs, "rows": pl.cdiv(live, tile.rows)}
    splits = 1 if activation else tile.splits(grid["outputs"] * grid["rows"], inputs // tile.depth)
    steps = inputs // tile.depth // splits
    stages, lanes = min(tile.stages, steps), CHUNK // fields_in_word(format)

    def kernel(x_ref: Ref, weight_refs: KernelWeights, bias_ref: Ref, out_ref: Ref, *scratch: Any) -> None:
        x_ring, rings, out_tile, arrived = scratch
        split, first_row = lax.axis_index("splits"), lax.axis_index("rows") * tile.rows
        runs = [pl.ds(lax.axis_index("outputs") * tile.outputs + part * outputs, tile.outputs) for part in range(parts)]

        def fetch_weights(step: Any, stage: Any) -> None:
            at = split * steps + step
            for ring, run in zip(rings, runs, strict=True):
                for source, buffer in zip(_sources(weight_refs, at, run, chunks, format), ring, strict=True):
                    plgpu.copy_gmem_to_smem(source, buffer.at[stage], arrived.at[stage])

        def fetch_x(step: Any, stage: Any) -> None:
            source = x_ref.at[pl.ds(first_row, tile.rows), pl.ds((split * steps + step) * tile.depth, tile.depth)]
            plgpu.copy_gmem_to_smem(source, x_ring.at[stage], arrived.at[stage])

        pl.loop(0, stages)(lambda stage: fetch_weights(stage, stage))
        await_inputs(target)
        pl.loop(0, stages)(lambda stage: fetch_x(stage, stage))

        def accumulate(*sums: Ref) -> list[Array]:
            @pl.loop(0, steps)
            def _(step: Array) -> None:
                stage = lax.rem(step, stages)
                plgpu.barrier_wait(arrived.at[stage])
                for total, ring in zip(sums, rings, strict=True):
                    for start, block in _blocks([buffer.at[stage] for buffer in ring], format, dtype, interpret):
                        plgpu.wgmma(total, block, x_ring.at[stage, :, pl.ds(start, block.shape[1])].T)
                plgpu.wgmma_wait(0)

                @pl.when(step + stages < steps)
                def _() -> None:
                    if format.is_quantized:  # orders the loads above before the copies that overwrite them
                        plgpu.commit_smem()
                    fetch_weights(step + stages, stage)
                    fetch_x(step + stages, stage)

            return [total[...] for total in sums]

        shape = (tile.outputs, tile.rows)
        sums = pl.run_scoped(accumulate, *[plgpu.WGMMAAccumulatorRef(shape, jnp.float32) for _ in runs])
        for part, run in enumerate(runs):
            if has_row_scales(format):
                sums[part] *= spread(per_row(weight_refs.scales.at[0, run]) * SHRINK[dtype.name], shape)
            if bias_ref is not None:
                sums[part] += spread(per_row(bias_ref.at[run]) * (split == 0).astype(jnp.float32), shape)
        y = activate(sums, activation).astype(out_ref.dtype)
        out_tile.T[...] = plgpu.layout_cast(y, plgpu.Layout.WGMMA_TRANSPOSED)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(out_tile, out_ref.at[split, pl.ds(first_row, tile.rows), runs[0]])
        plgpu.wait_smem_to_gmem(0)

    if not format.is_quantized:
        ring = [swizzled((stages, tile.outputs, tile.depth), dtype)]
    else:
        ring = [swizzled((stages, chunks, tile.outputs, lanes), jnp.uint16, lanes * 2)]
    if format.group_size:
        ring += [plgpu.SMEM((stages, count, tile.outputs), jnp.uint32) for count in (2 * chunks, chunks)]
    out = jax.ShapeDtypeStruct((splits, len(x), outputs), dtype if activation else jnp.float32)
    scratch = [
        swizzled((stages, tile.rows, tile.depth), dtype, min(lanes * 2, 128)),
        [ring] * parts,
        swizzled((tile.rows, tile.outputs), out.dtype),
        plgpu.Barrier(num_arrivals=1 + parts * len(ring), num_barriers=stages),
    ]
    call = launch(kernel, f"hopper_matmul_{format.name}", {"splits": splits} | grid, out, scratch, interpret)
    return call(x, weights, None if bias is None else bias.astype(jnp.float32))[:, :live]


def _sources(weights: KernelWeights, step: Array, run: Any, chunks: int, format: Format) -> list[Ref]:
    """The slices of global memory that hold one step's weights."""
    if not format.is_quantized:
        return [weights.codes.at[0, run, pl.ds(step * chunks * CHUNK, chunks * CHUNK)]]
    span = pl.ds(step * chunks, chunks)
    if not format.group_size:
        return [weights.codes.at[0, span, run]]
    pairs = pl.ds(step * 2 * chunks, 2 * chunks)
    return [weights.codes.at[0, span, run], weights.scales.at[0, pairs, run], weights.zeros.at[0, span, run]]


def _blocks(buffers: list[Ref], format: Format, dtype: Any, interpret: bool) -> list[tuple[int, Any]]:
    """One step's weights as operands of wgmma, each with its first input."""
    if not format.is_quantized:
        return [(0, buffers[0])]
    blocks = []
    for chunk in range(buffers[0].shape[0]):
        words = plgpu.load(buffers[0].at[chunk], layout=TILE)
        if format.group_size:
            scales = [per_row(buffers[1].at[2 * chunk + half]) for half in range(2)]
            zeros = per_row(buffers[2].at[chunk])
        for field in range(fields_in_word(format)):
            of_group = group_grid(scales[field // 2], zeros, field, format, dtype) if format.group_size else ()
            grid = tuple(spread(part, words.shape) for part in of_group)
            block = (decode if interpret else _decode_in_registers)(words, grid, field, format, dtype)
            blocks.append((chunk * CHUNK + field * words.shape[1], block))
    return blocks


def _decode_in_registers(
    words: UInt16[Array, "outputs lanes"], grid: tuple[Array, ...], field: int, format: Format, dtype: Any
) -> Float[Array, "outputs lanes"]:
    result = plgpu.ShapeDtypeStruct(words.shape, dtype, layout=TILE)

    @plgpu.inline_mgpu(arg_types=(TILE,) * (1 + len(grid)), return_type=result)
    def run(_: Any, *operands: Any) -> Any:
        word, pair = ir.IntegerType.get_signless(32), ir.VectorType.get((2,), mgpu.utils.dtype_to_ir_type(dtype))
        registers = np.empty_like(operands[0].registers)
        for index in np.ndindex(registers.shape):
            arguments = [mgpu.utils.bitcast(operand.registers[index], word) for operand in operands]
            decoded = llvm.inline_asm(word, arguments, decode_ptx(field, format, dtype), "=r" + ",r" * len(arguments))
            registers[index] = mgpu.utils.bitcast(decoded, pair)
        return mgpu.FragmentedArray(_registers=registers, _layout=operands[0].layout, _is_signed=None)

    return run(words, *grid)
