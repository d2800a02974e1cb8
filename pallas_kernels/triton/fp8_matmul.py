"""`x @ weights.T` on FP8 tensor cores: the weights stay as they are stored, and each row of `x` is rounded to e4m3."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallasite.pallas_kernels.tiles import Target
from pallasite.pallas_kernels.triton import access
from pallasite.pallas_kernels.triton.access import Ref, below, both
from pallasite.pallas_kernels.triton.decoding import Chunk
from pallasite.pallas_kernels.triton.fp8_rounding import FIELD, LARGEST_FP8, SMALLEST_PEAK, to_fp8
from pallasite.pallas_kernels.weight_layout import CHUNK, Format, KernelWeights, has_row_scales

FEWEST_ROWS = 17  # fewer are bound by reading the weights, so rounding them would gain nothing
ROWS, OUTPUTS, STAGES = 64, 64, 3  # of a tile


def can_read(format: Format) -> bool:
    return format.code_type == "float8_e4m3fn" and format.group_size in (None, CHUNK)


def round_rows(x: Float[Array, "rows inputs"]) -> tuple[Float[Array, "rows inputs"], Float[Array, "rows 1"]]:
    """Codes, and a scale for each row."""
    wide = x.astype(jnp.float32)
    peaks = jnp.maximum(jnp.abs(wide).max(-1, keepdims=True), SMALLEST_PEAK)
    return to_fp8(wide, peaks), peaks / LARGEST_FP8


@partial(jax.jit, static_argnames=("format", "target"))
def matmul(
    x: Float[Array, "rows inputs"],
    weights: KernelWeights,
    live_rows: Int[Array, "1"],
    *,
    format: Format,
    target: Target,
) -> Float[Array, "rows outputs"]:
    (rows, inputs), outputs = x.shape, weights.outputs
    codes, row_scales = round_rows(jnp.pad(x, ((0, -rows % ROWS), (0, -inputs % CHUNK))))

    def kernel(x_ref: Ref, row_scales_ref: Ref, weight_refs: KernelWeights, live_ref: Ref, out_ref: Ref) -> None:
        row = pl.program_id(0) * ROWS + jnp.arange(ROWS)
        output, lane = pl.program_id(1) * OUTPUTS + jnp.arange(OUTPUTS), jnp.arange(FIELD)[None]
        mask, column_mask = below(output, outputs, OUTPUTS), below(output[:, None], outputs, OUTPUTS)

        def add_chunk(step: Array, sums: Array) -> Array:
            words = access.load(weight_refs.codes, (0, step, output[:, None], lane), column_mask)
            products: Any = 0
            for field in range(2):
                block = lax.bitcast_convert_type((words >> 8 * field).astype(jnp.uint8), jnp.float8_e4m3fn)
                products += access.dot(
                    block, access.load(x_ref, (row[:, None], step * CHUNK + field * FIELD + lane)), 1
                )
            if has_row_scales(format):
                return sums + products
            [scales] = Chunk(weight_refs, 0, step, output, mask, format).scales()
            return sums + products * scales[:, None]

        @pl.when(pl.program_id(0) * ROWS < access.load(live_ref, (0,)))
        def _() -> None:
            y = lax.fori_loop(0, pl.cdiv(inputs, CHUNK), add_chunk, jnp.zeros((OUTPUTS, ROWS), jnp.float32))
            if has_row_scales(format):
                y *= access.load(weight_refs.scales, (0, output), mask)[:, None]
            y *= access.load(row_scales_ref, (row,))[None]
            access.store(out_ref, (row[None], output[:, None]), y, both(column_mask, below(row[None], rows, ROWS)))

    grid, out = (pl.cdiv(rows, ROWS), pl.cdiv(outputs, OUTPUTS)), jax.ShapeDtypeStruct((rows, outputs), jnp.float32)
    call = access.launch(kernel, f"matmul_w8a8_{format.name}", grid, out, target, stages=STAGES)
    return call(codes, row_scales[:, 0], weights, live_rows)
