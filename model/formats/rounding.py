"""Choosing scales and zero points for float weights, and the codes that lie nearest to them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped, UInt8

from pallasite.model.formats.decoding import decode
from pallasite.model.formats.weight_format import WeightFormat, ZeroPoint

REFITS = 2  # of each group's scale and zero point, by least squares
STRETCHES = np.linspace(0.992, 1.052, 16, dtype=np.float32)  # of a row's scale, each tried in a search


class Grid(NamedTuple):
    """The values that codes can stand for, in each row or group. Both arrays are of the types that are stored."""

    scales: Float[Array, "*groups"]
    zeros: Shaped[Array, "*groups"] | None = None


def round_to_grid(weights: Float[Array, "*shape"], grid: Grid, format: WeightFormat) -> Shaped[Array, "*shape"]:
    """The nearest codes. Those of 8 bits are bytes, to view as the format's `item_type`; narrower ones are floats."""
    steps = weights * reciprocal(grid.scales.astype(jnp.float32))
    if isinstance(format.offset, ZeroPoint) and grid.zeros is not None:
        steps = steps + grid.zeros * jnp.float32(format.offset.step)
        return jnp.clip(jnp.round(steps), 0, format.largest_code)
    steps = jnp.clip(steps, -format.largest_code, format.largest_code)
    return jnp.round(steps).astype(format.code_type) if format.has_integer_codes else fp8_bits(steps)


def grid_values(codes: Shaped[Array, "*shape"], grid: Grid, format: WeightFormat) -> Float[Array, "*shape"]:
    """What the result of `round_to_grid` stands for."""
    if format.codes_per_item == 1:
        codes = codes.view(format.item_type)
    return decode(codes, grid.scales, grid.zeros, format)


def fit_row_grid(
    rows: Float[Array, "rows inputs"], format: WeightFormat, importance: Float[np.ndarray, "inputs"] | None = None
) -> Grid:
    """A scale for each row that reaches its largest weight; given the inputs' importance, the best one near that."""
    scales = jnp.abs(rows).max(-1, keepdims=True) / format.largest_code
    if importance is None or not format.has_integer_codes:
        return Grid(scales)

    # Each stretch rounds a row differently, and one of them happens to suit its few important inputs.
    def error(stretch: Float[Array, ""]) -> Float[Array, "rows"]:
        steps = rows * reciprocal(scales * stretch)
        misses = jnp.clip(jnp.round(steps), -format.largest_code, format.largest_code) - steps
        return (misses * misses * importance).sum(-1) * stretch**2

    best = jax.lax.map(error, STRETCHES).argmin(0)
    return Grid(scales * jnp.asarray(STRETCHES)[best, None])


def fit_group_grid(
    groups: Float[Array, "group *groups"],
    format: WeightFormat,
    shares: Array | None = None,
    shrink: Array | float = 1.0,
) -> Grid:
    """Each group's range, times `shrink`, at first; then the line that best fits the codes that it gave.

    `shares` say how much each weight's error counts, and sum to one over a group.
    """

    def average(x: Float[Array, "group *groups"]) -> Float[Array, "*groups"]:
        return x.mean(0) if shares is None else (shares * x).sum(0)

    low = jnp.minimum(groups.min(0), 0) * shrink
    high = jnp.maximum(groups.max(0), 0) * shrink
    grid = _storable_grid((high - low) / format.largest_code, low, format)
    mean = average(groups)
    for _ in range(REFITS):
        codes = round_to_grid(groups, grid, format)
        mean_code = average(codes)
        variance = average(codes * codes) - mean_code**2
        slope = (average(codes * groups) - mean_code * mean) * reciprocal(variance)
        slope = jnp.where((slope > 0) & (variance > 1e-3), slope, grid.scales)  # a constant group has no best line
        grid = _storable_grid(slope, mean - slope * mean_code, format)
    return grid


def join_nibbles(codes: Float[Array, "group *groups"]) -> UInt8[Array, "half_group *groups"]:
    """The inverse of `decoding.split_nibbles`, but on the first axis."""
    low, high = jnp.split(codes.astype(jnp.uint8), 2)
    return low | high << 4


def _storable_grid(scales: Float[Array, "*groups"], lowest: Float[Array, "*groups"], format: WeightFormat) -> Grid:
    """The nearest grid that the format can hold, where code 0 stands for `lowest`."""
    assert isinstance(format.offset, ZeroPoint), f"{format} has no zero points"
    zeros = jnp.round(-lowest * reciprocal(scales) / format.offset.step)
    zeros = jnp.clip(zeros, 0, np.iinfo(format.offset.dtype).max)
    return Grid(scales.astype(format.scale_type), zeros.astype(format.offset.dtype))


def fp8_bits(x: Float[Array, "*shape"]) -> UInt8[Array, "*shape"]:
    """The nearest e4m3, ties to even. XLA's own conversion takes many times as long on a CPU."""
    size = jnp.abs(x).view(jnp.uint32)
    is_odd = (size >> 20) & 1  # e4m3 keeps all but the last 20 bits of the mantissa
    rounded = (size + 0x7FFFF + is_odd) >> 20
    normal = rounded - ((127 - 7) << 3)  # the two types' exponents have different biases
    subnormal = jnp.round(jnp.abs(x) * 2**9).astype(jnp.int32).astype(jnp.uint32)
    sign = (x.view(jnp.uint32) >> 31) << 7
    return (jnp.where(jnp.abs(x) < 2**-6, subnormal, normal) | sign).astype(jnp.uint8)


def reciprocal(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.where(x > 0, 1 / x, 0)
