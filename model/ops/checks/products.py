"""The error of the products, in any weight format."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallasite.model.formats.matrix import Matrix
from pallasite.model.formats.weight_format import Minimum, WeightFormat, ZeroPoint
from pallasite.model.ops.batch import ExpertBatch, RowBatch
from pallasite.model.ops.checks.comparing import host_device, row_error
from pallasite.model.ops.reference import Activation, Ops

SMALL_SCALE = 32  # the usual size of a scale that is a byte, before its block's factor


def random_matrix(shape: tuple[int, ...], format: WeightFormat, seed: int = 0) -> Matrix:
    """Random codes in the plain layout, on the host. Products with unit inputs are of about unit size."""
    rng = np.random.default_rng(seed)
    weight_size = shape[-1] ** -0.5
    if not format.is_quantized:
        return Matrix.of((rng.standard_normal(shape) * weight_size).astype(format.item_type))
    largest_level = max(format.levels) if format.levels else min(format.largest_code, 127)
    scale = 2 * weight_size / largest_level

    def random_array(name: str, like: jax.ShapeDtypeStruct) -> np.ndarray:
        sizes: Any = partial(rng.uniform, 0.5, 1.5, like.shape)
        if name == "scales" and format.scale_type == "e8m0":
            return np.round(127 + np.log2(sizes() * scale)).astype(np.uint8)
        if name == "scales" and format.scale_type == "e4m3":
            return (sizes() * SMALL_SCALE).astype(jnp.float8_e4m3fn).view(np.uint8)
        if name in ("scales", "block_scales"):
            size = scale if not format.block else SMALL_SCALE if name == "scales" else scale / SMALL_SCALE
            return (sizes() * size).astype(like.dtype)
        if name != "codes" and isinstance(format.offset, Minimum):
            size = weight_size if not format.block else SMALL_SCALE if name == "zeros" else weight_size / SMALL_SCALE
            return (sizes() * size).astype(like.dtype)
        if name == "zeros" and format.planes and isinstance(format.offset, ZeroPoint):
            return rng.integers(0, int(2**format.code_bits / format.offset.step), like.shape, np.uint8)
        if like.dtype == np.uint8:  # packed codes
            return rng.integers(0, 256, like.shape, np.uint8)
        return rng.uniform(-127, 127, like.shape).astype(like.dtype)

    arrays = {name: random_array(name, like) for name, like in Matrix.abstract(format, shape).arrays.items()}
    return Matrix.from_arrays(arrays, format, shape[-1])


def linear_error(
    ops: Ops,
    format: WeightFormat,
    rows: int,
    shape: tuple[int, int],
    activation: Activation | None = None,
    biased: bool = False,
) -> float:
    """The last quarter of the rows is padding, and holds NaN."""
    rng = np.random.default_rng(rows)
    matrix = random_matrix(shape, format)
    live = rows - rows // 4
    x = rng.standard_normal((rows, shape[1])).astype(jnp.dtype(ops.dtype))
    x[live:] = np.nan
    bias = rng.standard_normal(shape[0], np.float32) if biased else None
    packed = jax.block_until_ready(ops.pack(matrix))
    batch = jax.device_get(RowBatch.of(live))
    got = jax.jit(ops.linear, static_argnums=4)(x, packed, batch, bias, activation)
    with jax.default_device(host_device()):
        expected = jax.jit(Ops().linear, static_argnums=4)(x, matrix, batch, bias, activation)
    return row_error(np.asarray(got)[:live], np.asarray(expected)[:live])


def experts_error(ops: Ops, format: WeightFormat, sizes: Sequence[int], shape: tuple[int, int]) -> float:
    matrices, live = random_matrix((len(sizes), *shape), format), sum(sizes)
    x = np.random.default_rng(0).standard_normal((live + 3, shape[1])).astype(jnp.dtype(ops.dtype))
    group_sizes: Any = np.array(sizes, np.int32)
    batch = ExpertBatch.of(group_sizes)
    got = jax.jit(ops.grouped_linear)(x, ops.pack(matrices), batch)
    with jax.default_device(host_device()):
        expected = jax.jit(Ops().grouped_linear)(x, matrices, batch)
    return row_error(np.asarray(got)[:live], np.asarray(expected)[:live])
