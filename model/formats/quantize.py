"""Converting a float matrix to another format, with no calibration data."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pallasite.cpu_kernels.calls import quantizing as native
from pallasite.cpu_kernels.machine import usable_cores
from pallasite.model.formats.fp4 import round_to_fp4
from pallasite.model.formats.matrix import Matrix
from pallasite.model.formats.rounding import (
    REFITS,
    STRETCHES,
    fit_group_grid,
    fit_row_grid,
    join_nibbles,
    round_to_grid,
)
from pallasite.model.formats.weight_format import FP8, INT4, INT8, WeightFormat

BLOCK = 2**15  # weights that a CPU rounds at a time, within its cache
BLOCKS_IN_CHUNK = 8  # the work of one call
MOST_THREADS = 8

Importance = Float[np.ndarray, "inputs"] | None
Arrays = dict[str, Any]  # by the names of `Matrix`'s arrays


def quantize(matrix: Matrix, format: WeightFormat, importance: Importance = None) -> Matrix:
    """A float matrix in `format`, which may be a float one too. A quantized matrix is refused.

    Given the `importance` of each input, a format of integers with a scale for each row searches for those scales.
    """
    weights = matrix.values
    if format == matrix.format:
        return matrix
    if not format.is_quantized:
        return Matrix.of(weights.astype(format.code_type))
    if jax.default_backend() == "cpu" and not isinstance(weights, jax.core.Tracer):
        return _by_groups(np.asarray(weights), format, partial(_round_in_chunks, importance=importance))
    return _quantize_at_once(weights, format, importance)


def head_importance(head: Matrix, norm_scale: Float[np.ndarray, "inputs"]) -> Float[np.ndarray, "inputs"]:
    """A guess at the mean square of a head's inputs.

    A few are far the largest: the last norm amplifies them, and training has kept the head's weights for them small.
    """
    some_rows = head.values[:: max(1, head.shape[0] // 4096)]
    variance = np.asarray(some_rows, np.float32).var(0)
    return np.square(np.asarray(norm_scale, np.float32)) / (variance + 0.01 * variance.mean() + 1e-20)


@partial(jax.jit, static_argnames="format")
def _quantize_at_once(weights: Float[Array, "*outputs inputs"], format: WeightFormat, importance: Importance) -> Matrix:
    return _by_groups(weights, format, partial(_round_groups, importance=importance))


def _by_groups(weights: Any, format: WeightFormat, round_groups: Callable[[Any, WeightFormat], Arrays]) -> Matrix:
    """`round_groups` gets a row for each scale: a row of the matrix, or a group where the format has them.

    The 4-bit floats get whole rows, since the groups of one row may share a factor.
    """
    *outputs, inputs = weights.shape
    padding = -inputs % format.stride
    width = format.group_size if format.group_size and not format.levels else inputs + padding
    if padding:
        pad: Any = np.pad if isinstance(weights, np.ndarray) else jnp.pad
        weights = pad(weights, [(0, 0)] * len(outputs) + [(0, padding)])
    by_group = round_groups(weights.reshape(-1, width), format)
    arrays = {name: array.reshape(*outputs, -1) for name, array in by_group.items()}
    arrays["codes"] = arrays["codes"].view(format.item_type)
    return Matrix.from_arrays(arrays, format, inputs)


def _round_in_chunks(groups: Float[np.ndarray, "groups width"], format: WeightFormat, importance: Importance) -> Arrays:
    """Chunks need little memory. The native code spares the common formats the time and memory of compiling."""
    count, width = groups.shape
    size = BLOCKS_IN_CHUNK * max(1, BLOCK // width)
    arrays = {name: np.empty((count, row.length), row.dtype) for name, row in format.row_arrays(width).items()}
    is_native = format in (INT8, FP8, INT4) and native.can_read(groups)

    def round_chunk(start: int) -> None:
        chunk = groups[start : start + size]
        results = {name: array[start : start + size] for name, array in arrays.items()}
        if not is_native:
            _round_with_xla(chunk, size, format, importance, results)
        elif format == INT4:
            native.to_int4(chunk, REFITS, **results)
        else:
            native.to_bytes(chunk, importance, STRETCHES, **results)

    with ThreadPoolExecutor(min(MOST_THREADS, usable_cores())) as threads:
        list(threads.map(round_chunk, range(0, count, size)))  # reading the results raises what a thread raised
    return arrays


def _round_with_xla(
    chunk: Float[np.ndarray, "groups width"], size: int, format: WeightFormat, importance: Importance, results: Arrays
) -> None:
    """The chunk is padded to `size` groups, so that one compilation serves matrices of every height."""
    count, width = chunk.shape
    full = chunk if count == size else np.pad(chunk, ((0, size - count), (0, 0)))
    rounded = _round_blocks(full.reshape(BLOCKS_IN_CHUNK, -1, width), format, importance)
    for name, result in results.items():
        result[:] = np.asarray(rounded[name]).view(result.dtype).reshape(size, -1)[:count]


@partial(jax.jit, static_argnames="format")
def _round_blocks(blocks: Float[Array, "blocks groups width"], format: WeightFormat, importance: Importance) -> Arrays:
    return jax.lax.map(partial(_round_groups, format=format, importance=importance), blocks)


def _round_groups(groups: Float[Array, "groups width"], format: WeightFormat, importance: Importance) -> Arrays:
    wide = groups.astype(jnp.float32)
    if format.levels:
        return round_to_fp4(wide, format)
    if not format.offset:
        grid = fit_row_grid(wide, format, importance)
        return {"codes": round_to_grid(wide, grid, format), "scales": grid.scales}
    # A CPU's vector lanes should hold different groups, so XLA must not undo this transposition there.
    columns = jax.lax.optimization_barrier(wide.T) if wide.size <= BLOCK else wide.T
    grid = fit_group_grid(columns, format)
    codes = join_nibbles(round_to_grid(columns, grid, format)).T
    return {"codes": codes, "scales": grid.scales, "zeros": grid.zeros}
