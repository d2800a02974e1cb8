"""`x @ weights.T` on Hopper's FP8 tensor cores, for many rows. Both operands reach them as they are stored.

A block stays on its core and goes from tile to tile. One warpgroup fetches, and two multiply 64 rows each.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallasite.pallas_kernels.activation import Activation, activate
from pallasite.pallas_kernels.fp8_tiles import ROWS, STORE_BYTES, Fp8Tile
from pallasite.pallas_kernels.mosaic.ring import COLUMN, TILE, Ref, await_inputs, launch, per_row, spread, swizzled
from pallasite.pallas_kernels.tiles import Target
from pallasite.pallas_kernels.weight_layout import CHUNK

MULTIPLIERS = 2  # warpgroups
GROUP_ROWS = ROWS // MULTIPLIERS
BAND_ROWS = 2048  # these many rows meet all the weights before the next do, so that they stay in the L2 cache
FETCHER_REGISTERS, MULTIPLIER_REGISTERS = 40, 232


class Scales(NamedTuple):
    """They multiply the finished sums."""

    rows: Float[Array, "rows"]
    outputs: Float[Array, "outputs"]


class _Place(NamedTuple):
    """Where a tile begins."""

    row: Array
    output: Array
    split: Array


@partial(jax.jit, static_argnames=("activation", "dtype", "tile", "target"))
def matmul(
    x: Float[Array, "rows inputs"],
    weights: Float[Array, "chunks outputs chunk"],
    scales: Scales,
    live_rows: Int[Array, "1"],
    *,
    activation: Activation | None,
    dtype: Any,
    tile: Fp8Tile,
    target: Target,
) -> Float[Array, "splits rows _outputs"]:
    """The tile must divide every size. Tiles of padding rows are skipped, and their results are junk."""
    rows, stages = len(x), tile.stages
    parts = 2 if activation and activation.gated else 1
    outputs, width = weights.shape[1] // parts, tile.outputs // parts
    steps, piece = len(weights) // tile.splits, STORE_BYTES // jnp.dtype(dtype).itemsize
    team_rows, columns = ROWS * tile.team, outputs // width * tile.splits
    teams = min(target.cores // tile.team, rows // team_rows * columns)
    shared: Any = {"collective_axes": "team"} if tile.team > 1 else {}

    def kernel(x_ref: Ref, weights_ref: Ref, scale_refs: Scales, live_ref: Ref, out_ref: Ref, *scratch: Any) -> None:
        x_ring, weight_ring, out_ring, scale_tiles, arrived, released, scales_arrived = scratch
        group, team = lax.axis_index("warpgroups"), lax.axis_index("teams")
        member = lax.axis_index("team") if shared else 0
        await_inputs(target)
        row_tiles = lax.div(live_ref[0] + (team_rows - 1), team_rows)
        turns = lax.div(row_tiles * columns - team + (teams - 1), teams)

        def place_of(turn: Array) -> _Place:
            row, column = _in_bands(turn * teams + team, row_tiles, columns, BAND_ROWS // team_rows)
            output, split = lax.div(column, tile.splits), lax.rem(column, tile.splits)
            return _Place(row * team_rows + member * ROWS, output * width, split)

        def runs_of(place: _Place) -> list[tuple[Any, Any]]:
            """The tile's outputs in the matrix and in a buffer: the gate's, and then those that it multiplies."""
            return [(pl.ds(place.output + part * outputs, width), pl.ds(part * width, width)) for part in range(parts)]

        def fetch_tile(turn: Array) -> None:
            place = place_of(turn)

            @pl.loop(0, steps)
            def _(step: Array) -> None:
                count, chunk = turn * steps + step, place.split * steps + step
                stage, span = lax.rem(count, stages), pl.ds(chunk * CHUNK, CHUNK)
                pl.when(count >= stages)(lambda: plgpu.barrier_wait(released.at[stage]))
                plgpu.copy_gmem_to_smem(x_ref.at[pl.ds(place.row, ROWS), span], x_ring.at[stage], arrived.at[stage])
                for run, part in runs_of(place):
                    source, buffer = weights_ref.at[chunk, run], weight_ring.at[stage, part]
                    plgpu.copy_gmem_to_smem(source, buffer, arrived.at[stage], **shared)

        def accumulate(turn: Array, total: Ref) -> Array:
            def release(step: Any) -> None:
                plgpu.barrier_arrive(released.at[lax.rem(turn * steps + step, stages)])

            @pl.loop(0, steps)
            def _(step: Array) -> None:
                stage = lax.rem(turn * steps + step, stages)
                plgpu.barrier_wait(arrived.at[stage])
                plgpu.wgmma(total, x_ring.at[stage, pl.ds(group * GROUP_ROWS, GROUP_ROWS)], weight_ring.at[stage].T)
                plgpu.wgmma_wait(1)  # this step stays queued, so that the tensor cores never run dry
                pl.when(step > 0)(lambda: release(step - 1))

            sums = total[...]
            release(steps - 1)
            return sums

        def multiply_tile(turn: Array) -> None:
            place = place_of(turn)
            own_rows = pl.ds(place.row + group * GROUP_ROWS, GROUP_ROWS)
            row_scales = per_row(scale_refs.rows.at[own_rows])
            for run, part in runs_of(place):
                source, buffer = scale_refs.outputs.at[run], scale_tiles.at[group, part]
                plgpu.copy_gmem_to_smem(source, buffer, scales_arrived.at[group])
            total = plgpu.WGMMAAccumulatorRef((GROUP_ROWS, tile.outputs), jnp.float32)
            sums = pl.run_scoped(partial(accumulate, turn), total)
            plgpu.barrier_wait(scales_arrived.at[group])

            def piece_at(start: int) -> Float[Array, "rows piece"]:
                y = sums[:, start : start + piece]
                factors = plgpu.load(scale_tiles.at[group, pl.ds(start, piece)], layout=COLUMN, optimized=False)
                factors = plgpu.layout_cast(lax.broadcast_in_dim(factors, y.shape, (1,)), TILE)
                return y * factors * spread(row_scales, y.shape)

            for number, start in enumerate(range(0, width, piece)):
                y = activate([piece_at(part * width + start) for part in range(parts)], activation)
                buffer = out_ring.at[group, number % 2]
                plgpu.wait_smem_to_gmem(min(number, 1), wait_read_only=True)
                buffer[...] = y.astype(dtype)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(buffer, out_ref.at[place.split, own_rows, pl.ds(place.output + start, piece)])

        @pl.when(group == MULTIPLIERS)
        def fetch() -> None:
            plgpu.set_max_registers(FETCHER_REGISTERS, action="decrease")
            pl.loop(0, turns)(fetch_tile)
            # A block must outlast the signals that the rest of its team sends it.
            last_counts = pl.loop(jnp.maximum(turns * steps - stages, 0), turns * steps)
            last_counts(lambda count: plgpu.barrier_wait(released.at[lax.rem(count, stages)]))

        @pl.when(group < MULTIPLIERS)
        def multiply() -> None:
            plgpu.set_max_registers(MULTIPLIER_REGISTERS, action="increase")
            pl.loop(0, turns)(multiply_tile)
            plgpu.wait_smem_to_gmem(0)

    release_barrier: Any = partial(plgpu.ClusterBarrier, collective_axes=("team",)) if shared else plgpu.Barrier
    scratch = [
        swizzled((stages, ROWS, CHUNK), x.dtype),
        swizzled((stages, tile.outputs, CHUNK), x.dtype),
        swizzled((MULTIPLIERS, 2, GROUP_ROWS, piece), dtype),
        plgpu.SMEM((MULTIPLIERS, tile.outputs), jnp.float32),
        plgpu.Barrier(num_arrivals=1 + parts, num_barriers=stages),
        release_barrier(num_arrivals=MULTIPLIERS, num_barriers=stages),
        plgpu.Barrier(num_arrivals=parts, num_barriers=MULTIPLIERS),
    ]
    out = jax.ShapeDtypeStruct((tile.splits, rows, outputs), dtype)
    threads: Any = {"num_threads": MULTIPLIERS + 1, "thread_name": "warpgroups"}
    threads |= {"cluster": (tile.team,), "cluster_names": ("team",)} if shared else {}
    call = launch(kernel, "hopper_matmul_w8a8", {"teams": teams}, out, scratch, target.interpret, **threads)
    return call(x, weights, scales, live_rows)


def _in_bands(index: Array, rows: Array, columns: int, band: int) -> tuple[Array, Array]:
    """The row and column of a tile, when tiles are counted down each column of one band of rows after another."""
    first_row, within = lax.div(index, band * columns) * band, lax.rem(index, band * columns)
    height = jnp.minimum(rows - first_row, band)
    return first_row + lax.rem(within, height), lax.div(within, height)
