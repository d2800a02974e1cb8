"""The formats' rounding, with and without data, against plain numpy."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from pallasite.model.formats.matrix import Matrix
from pallasite.model.formats.quantize import quantize
from pallasite.model.formats.rounding import Grid, round_to_grid
from pallasite.model.formats.weight_format import FORMATS, FP8, INT4
from pallasite.model.training.rounding import moments_of, round_matrix


def normal(*shape, seed=0):
    return np.random.RandomState(seed).standard_normal(shape).astype(np.float32)


def nearest(weights, format, importance=None):
    return quantize(Matrix.of(weights), FORMATS[format], importance)


def values(matrix):
    return np.asarray(jax.jit(Matrix.dequantize, static_argnums=1)(matrix, "float32"))


def test_fp8_codes_are_the_nearest_with_ties_to_even():
    exact = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    ties = (exact[1:] + exact[:-1]) / 2
    sizes = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 500)])
    x = np.concatenate([sizes, -sizes])
    codes = jax.jit(round_to_grid, static_argnums=2)(x, Grid(jnp.float32(1)), FP8)
    np.testing.assert_array_equal(codes, x.astype(ml_dtypes.float8_e4m3fn).view(np.uint8))


def test_int8_is_each_row_rounded_to_its_largest_weight_across_chunks():
    weights = normal(3, 2600, 72) * np.exp(normal(3, 2600, 1, seed=1))
    step = np.abs(weights).max(-1, keepdims=True) / 127
    assert (np.abs(values(nearest(weights, "int8")) - weights) <= 0.5001 * step).all()


def test_a_searched_int8_scale_spares_the_important_inputs():
    weights, importance = normal(500, 72), np.where(np.arange(72) < 3, 1000, 1).astype(np.float32)
    searched, plain = (values(nearest(weights, "int8", each)) - weights for each in (importance, None))
    assert np.mean(searched**2 * importance) < 0.5 * np.mean(plain**2 * importance)


def test_int4_is_packed_and_beats_rounding_to_each_groups_range():
    weights = normal(4200, 64)
    groups = weights.reshape(-1, 32)
    low, step = groups.min(1, keepdims=True), np.ptp(groups, axis=1, keepdims=True) / 15
    plain = np.round((groups - low) / step) * step + low
    matrix = nearest(weights, "int4")
    assert matrix.nbytes * 8 == 4.75 * weights.size
    assert np.mean((values(matrix) - weights) ** 2) < 0.92 * np.mean((plain - groups) ** 2)


@pytest.mark.parametrize("format", ["int8", "int4", "fp8"])
def test_zero_and_constant_rows_of_any_width_survive_on_both_paths(format):
    weights = np.repeat(np.float32([[0], [0.5], [-2]]), 72, axis=1)
    whole = jax.jit(nearest, static_argnums=1)(weights, format)  # what an accelerator runs
    for matrix in (nearest(weights, format), whole):
        np.testing.assert_allclose(values(matrix), weights, rtol=2e-3)


@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_compensated_rounding_halves_the_error_of_outputs_on_unseen_inputs(format):
    weights = normal(40, 72)
    inputs = normal(3000, 72, seed=1) * np.logspace(0, -2, 72, dtype=np.float32) @ normal(72, 72, seed=2)
    inputs[:, 5] = 0  # a dead input leaves the moments singular
    seen, unseen = inputs[:2000], inputs[2000:]
    seen[0] *= 1000  # as a text's first token is
    rounded = round_matrix(Matrix.of(weights), moments_of(np.concatenate([seen, seen])), FORMATS[format])
    plain = nearest(weights, format)
    errors = [np.mean((unseen @ (values(matrix) - weights).T) ** 2) for matrix in (rounded, plain)]
    assert errors[0] < 0.5 * errors[1]
    assert jax.tree.map(lambda a: (a.shape, a.dtype), rounded) == jax.tree.map(lambda a: (a.shape, a.dtype), plain)


def test_rounding_makes_up_for_the_error_of_earlier_matrices():
    weights, original = normal(40, 72), normal(2000, 72, seed=1)
    actual = original @ (np.eye(72, dtype=np.float32) + 0.03 * normal(72, 72, seed=2))
    rounded = round_matrix(Matrix.of(weights), moments_of(np.concatenate([original, actual])), INT4)
    errors = [np.mean((actual @ each.T - original @ weights.T) ** 2) for each in (values(rounded), weights)]
    assert errors[0] < 0.5 * errors[1]
