"""Products on a GPU: how matrices are packed, and which kernel serves a call with which tile."""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallasite.model.formats.matrix import AnyMatrix, Matrix, PackedMatrix
from pallasite.model.formats.weight_format import MIXED, WeightFormat
from pallasite.model.ops import mixed
from pallasite.model.ops.batch import Batch, ExpertBatch
from pallasite.model.ops.gpu import fp8_products
from pallasite.model.ops.gpu.kernel_set import KernelSet
from pallasite.model.ops.reference import Activation, rowwise
from pallasite.model.ops.reference import products as reference
from pallasite.pallas_kernels import weight_layout
from pallasite.pallas_kernels.activation import FUNCTIONS
from pallasite.pallas_kernels.tiles import MatmulRule, MatmulTile
from pallasite.pallas_kernels.triton import fp8_matmul
from pallasite.pallas_kernels.triton import matmul as triton_matmul
from pallasite.pallas_kernels.weight_layout import KernelWeights

_pack = jax.jit(weight_layout.pack, static_argnames="format")
_unpack = jax.jit(weight_layout.unpack, static_argnames=("format", "inputs"))


def pack(kernels: KernelSet, matrix: Matrix) -> AnyMatrix:
    """The kernels read float weights in the plain layout, and so does XLA, where it serves in their place."""
    if not (kernels.backends and matrix.format.is_quantized):
        return jax.device_put(matrix)
    if matrix.format == MIXED:
        return mixed.pack(matrix, partial(pack, kernels))
    return PackedMatrix(_pack(matrix.arrays, matrix.format), matrix.format, matrix.shape)


def unpack(matrix: AnyMatrix) -> Matrix:
    if isinstance(matrix, Matrix):
        return matrix
    return mixed.unpack(matrix, unpack) if matrix.format == MIXED else _plain(matrix.packed, matrix)


def lookup(matrix: AnyMatrix, ids: Int[Array, "tokens"]) -> Float[Array, "tokens inputs"]:
    if matrix.format == MIXED:
        return mixed.lookup(matrix, ids, lookup)
    if isinstance(matrix, Matrix):
        return reference.lookup(matrix, ids)
    return _plain(weight_layout.take_outputs(matrix.packed, ids), matrix).dequantize(jnp.float32)


def linear(
    kernels: KernelSet,
    x: Float[Array, "tokens inputs"],
    matrix: AnyMatrix,
    batch: Batch,
    bias: Float[Array, "outputs"] | None,
    activation: Activation | None = None,
) -> Float[Array, "tokens _outputs"]:
    parts = partial_sums(kernels, x, matrix, batch, bias, activation)
    return reduce(jnp.add, list(parts))  # unlike a reduction, additions fuse into whatever reads them


def partial_sums(
    kernels: KernelSet,
    x: Float[Array, "tokens inputs"],
    matrix: AnyMatrix,
    batch: Batch,
    bias: Float[Array, "outputs"] | None,
    activation: Activation | None = None,
) -> Float[Array, "parts tokens _outputs"]:
    """The product, in as many parts as the kernel split its inputs into. With an activation there is one part."""
    x = x.astype(kernels.dtype)
    gated = bool(activation and activation.gated)

    def activated(y: Float[Array, "tokens outputs"]) -> Float[Array, "1 tokens _outputs"]:
        return (rowwise.activate(y, activation).astype(kernels.dtype) if activation else y)[None]

    if matrix.format == MIXED:
        return activated(mixed.product(x, matrix, lambda x, part: linear(kernels, x, part, batch, None), bias))
    if fp8_products.serves(kernels, len(x), matrix):
        if activation and (bias is not None or activation.function not in FUNCTIONS):
            return activated(linear(kernels, x, matrix, batch, bias))
        if fp8_tile := fp8_products.mosaic_tile(kernels, len(x), matrix, activation):
            parts = fp8_products.on_mosaic(kernels, x, matrix, batch, activation, fp8_tile)
            # XLA may fail to compile an update in place of a Mosaic kernel's result.
            return parts if bias is None else parts + (jnp.arange(len(parts)) == 0)[:, None, None] * bias
        options: Any = {"format": matrix.format, "target": kernels.target}
        y = fp8_matmul.matmul(x, _kernel_weights(matrix), batch.live_rows, **options)
        return activated(y if bias is None else y + bias)
    rule = _first_rule(kernels, len(x), matrix, gated)
    if rule is None:
        return activated(_xla_linear(kernels, x, matrix, bias))
    # Choosing among float levels takes registers, so a tall tile has none left for the gate's sums.
    is_crowded = matrix.format.level_step is None and rule.tile.rows > 16
    if activation and not (rule.tile.fuses_activation and not is_crowded and activation.function in FUNCTIONS):
        return activated(linear(kernels, x, matrix, batch, bias))
    tile = _fit_tile(kernels, rule.tile, matrix.format, gated)
    options = {"format": matrix.format, "activation": activation, "tile": tile, "target": kernels.target}
    if rule.backend == "mosaic":
        from pallasite.pallas_kernels.mosaic import matmul as mosaic_matmul  # it needs a newer JAX than we do

        return mosaic_matmul.matmul(x, _kernel_weights(matrix), bias, **options)
    return triton_matmul.matmul(x, _kernel_weights(matrix), bias, batch.live_rows, **options)


def grouped_linear(
    kernels: KernelSet, x: Float[Array, "rows inputs"], matrices: AnyMatrix, batch: ExpertBatch
) -> Float[Array, "rows outputs"]:
    if matrices.format == MIXED:
        by_part: Any = partial(grouped_linear, kernels, batch=batch)
        return mixed.product(x, matrices, by_part, group_sizes=batch.group_sizes)
    few_rows, many_rows = kernels.generation.experts
    tile = few_rows if len(x) <= few_rows.rows * len(batch.group_sizes) else many_rows
    return triton_matmul.grouped_matmul(
        x.astype(kernels.dtype),
        _kernel_weights(matrices),
        batch.group_sizes,
        format=matrices.format,
        tile=_fit_tile(kernels, tile, matrices.format, gated=False),
        target=kernels.target,
    )


def _xla_linear(
    kernels: KernelSet, x: Float[Array, "tokens inputs"], matrix: AnyMatrix, bias: Float[Array, "outputs"] | None
) -> Float[Array, "tokens outputs"]:
    """XLA's own product, after a kernel has expanded packed weights to floats."""
    if isinstance(matrix, PackedMatrix):
        x, matrix = lax.optimization_barrier((x, matrix))  # or XLA may expand every layer's weights at once
        expand = partial(triton_matmul.expand, format=matrix.format, inputs=x.shape[1], target=kernels.target)
        matrix = Matrix.of(expand(_kernel_weights(matrix), dtype=jnp.dtype(kernels.dtype)))
    y = reference.product(x, matrix, kernels.dtype)
    return y if bias is None else y + bias


def _first_rule(kernels: KernelSet, rows: int, matrix: AnyMatrix, gated: bool) -> MatmulRule | None:
    """None where XLA's own product is the fastest, or the only one."""
    for rule in kernels.generation.matmul:
        covers = weight_layout.tile_code_type(matrix.format) in rule.code_types and rows <= rule.most_rows
        can_run = rule.backend == "triton" or _suits_mosaic(matrix, rule.tile, gated, kernels.dtype)
        if rule.backend in kernels.backends and covers and can_run:
            return rule
    return None


def _suits_mosaic(matrix: AnyMatrix, tile: MatmulTile, gated: bool, dtype: str) -> bool:
    outputs, inputs = matrix.shape
    has_whole_tiles = outputs % (tile.outputs * (1 + gated)) == 0 and inputs % tile.depth == 0
    is_readable = matrix.format.is_quantized or matrix.format.code_type == dtype
    return (
        has_whole_tiles and is_readable and dtype != "float32" and not weight_layout.has_general_layout(matrix.format)
    )


def _fit_tile(kernels: KernelSet, tile: MatmulTile, format: WeightFormat, gated: bool) -> MatmulTile:
    """The table's tile, with no more stages than shared memory and the registers hold."""
    weight_bytes = tile.outputs * (1 + gated) * format.code_bits / 8
    activation_bytes = tile.rows * jnp.dtype(kernels.dtype).itemsize
    stage_bytes = tile.depth * (weight_bytes + activation_bytes)
    most_stages = int(0.9 * kernels.generation.shared_bytes / stage_bytes)
    stages = min(tile.stages, most_stages) - ((format.name, tile.rows) in kernels.generation.shallower)
    return tile._replace(stages=max(1, stages))


def _kernel_weights(matrix: AnyMatrix) -> KernelWeights:
    weights = matrix.packed if isinstance(matrix, PackedMatrix) else KernelWeights(matrix.values)
    has_experts = len(matrix.shape) == 3
    return weights if has_experts else jax.tree.map(lambda array: array[None], weights)


def _plain(weights: KernelWeights, matrix: PackedMatrix) -> Matrix:
    """The plain matrix of some or all of the rows of a packed one."""
    inputs = matrix.shape[-1]
    return Matrix.from_arrays(_unpack(weights, matrix.format, inputs), matrix.format, inputs)
