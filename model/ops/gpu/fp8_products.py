"""Products whose inputs are rounded to fp8 too: which calls they serve, and on which kernel."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, UInt16

from pallasite.model.formats.matrix import AnyMatrix, PackedMatrix
from pallasite.model.ops.batch import Batch
from pallasite.model.ops.gpu.kernel_set import KernelSet
from pallasite.model.ops.reference import Activation
from pallasite.pallas_kernels.fp8_tiles import Fp8Tile, best_fp8_tile
from pallasite.pallas_kernels.triton import fp8_matmul, fp8_rounding
from pallasite.pallas_kernels.weight_layout import has_row_scales


def serves(kernels: KernelSet, rows: int, matrix: AnyMatrix) -> bool:
    can_run = isinstance(matrix, PackedMatrix) and fp8_matmul.can_read(matrix.format)
    return bool(kernels.fp8_backends) and can_run and rows >= fp8_matmul.FEWEST_ROWS


def mosaic_tile(kernels: KernelSet, rows: int, matrix: AnyMatrix, activation: Activation | None) -> Fp8Tile | None:
    """None where Triton's kernel must serve."""
    if "mosaic" not in kernels.fp8_backends or not has_row_scales(matrix.format) or kernels.dtype == "float32":
        return None
    outputs, inputs = matrix.shape
    parts = 2 if activation and activation.gated else 1
    return best_fp8_tile(rows, outputs, inputs, parts, may_split=not activation, cores=kernels.target.cores)


def on_mosaic(
    kernels: KernelSet,
    x: Float[Array, "rows inputs"],
    matrix: AnyMatrix,
    batch: Batch,
    activation: Activation | None,
    tile: Fp8Tile,
) -> Float[Array, "parts rows _outputs"]:
    """Both operands have a chunk's inputs in the same order, so the packed weights serve as they lie."""
    from pallasite.pallas_kernels.mosaic import fp8_matmul as mosaic_matmul  # it needs a newer JAX than we do

    assert isinstance(matrix, PackedMatrix)
    words, row_scales = fp8_rounding.round_to_words(x, target=kernels.target)
    return mosaic_matmul.matmul(
        _as_fp8(words),
        _as_fp8(matrix.packed.codes),
        mosaic_matmul.Scales(row_scales, matrix.packed.scales),
        batch.live_rows,
        activation=activation,
        dtype=jnp.dtype(kernels.dtype if activation else "float32"),
        tile=tile,
        target=kernels.target,
    )


def _as_fp8(words: UInt16[Array, "*rows words"]) -> Float[Array, "*rows 2*words"]:
    """XLA copies nothing for this."""
    return lax.bitcast_convert_type(words, jnp.float8_e4m3fn).reshape(*words.shape[:-1], -1)
