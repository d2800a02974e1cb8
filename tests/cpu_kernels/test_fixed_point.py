"""Products in 16-bit integers, for bfloat16 and fp8 weights, against float64 arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builds import FIXED_POINT_BUILDS, ROUNDING_BUILDS, allowed_to_round
from tiny import normal

from pallasite.model.formats.catalog import FP8_BLOCKS
from pallasite.model.formats.matrix import Matrix
from pallasite.model.formats.quantize import quantize
from pallasite.model.formats.weight_format import FORMATS, FP8
from pallasite.model.ops.batch import ExpertBatch, RowBatch

OUTPUTS = 531  # wide enough to round, and not whole panels
# Of a row of results, relative to its size. Rounding the inputs to bfloat16 would cost 2**-9.2.
LARGEST_ERROR = {"bfloat16": 2**-12, "fp8": 2**-10.5, "fp8_g128": 2**-10.5}

pytestmark = pytest.mark.parametrize("build", FIXED_POINT_BUILDS)
each_format = pytest.mark.parametrize("format", LARGEST_ERROR)


def matrix_in(format, weights):
    if format in FORMATS:
        return quantize(Matrix.of(weights), FORMATS[format])
    inputs = weights.shape[-1]
    scales = np.maximum.reduceat(np.abs(weights), np.arange(0, inputs, 128), axis=-1) / 448
    codes = (weights / scales.repeat(128, -1)[..., :inputs]).astype(FP8.code_type)
    return fp8_in_groups(codes, scales)


def fp8_in_groups(codes, scales):
    padded = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % 128)])
    return Matrix.from_arrays({"codes": padded, "scales": scales}, FP8_BLOCKS, codes.shape[-1])


def values_of(matrix):
    return np.asarray(matrix.dequantize("float32")).astype(float)


def product(build, x, matrix):
    ops = allowed_to_round(build)
    return np.asarray(ops.linear(x, ops.pack(matrix), RowBatch.of(len(x))))


def without_fixed_point(build, x):
    """The inputs as a matrix that does not suit fixed point gets them."""
    return x.astype(jnp.bfloat16).astype("f") if build in ROUNDING_BUILDS else x


def errors(got, expected):
    return np.linalg.norm(got - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


@each_format
@pytest.mark.parametrize("inputs", [100, 256, 257, 1100])
def test_a_row_is_right_and_has_the_same_bits_in_any_batch(build, format, inputs):
    ops, matrix, x = allowed_to_round(build), matrix_in(format, normal(OUTPUTS, inputs)), normal(270, inputs)
    linear, packed = jax.jit(ops.linear), ops.pack(matrix)
    whole = np.asarray(linear(x, packed, RowBatch.of(len(x))))
    error = errors(whole, x @ values_of(matrix).T)
    assert 2**-16 < error.min() < error.max() < LARGEST_ERROR[format]
    for count in (*range(1, 15), 16, 132, 133, 264, 265):
        padded = np.where(np.arange(len(x))[:, None] < count, x, np.nan)
        np.testing.assert_array_equal(np.asarray(linear(padded, packed, RowBatch.of(count)))[:count], whole[:count])


@each_format
def test_inputs_that_point_the_way_of_the_weights_do_not_overflow(build, format):
    """Such sums are the largest. The rows' sizes fill an octave, so that some just miss a coarser step."""
    weights = np.sign(normal(OUTPUTS, 512)) * np.linspace(1, 2, OUTPUTS, dtype="f")[:, None]
    weights[::3, ::17] *= 4
    matrix = matrix_in(format, weights)
    x = values_of(matrix)
    np.testing.assert_allclose(np.diag(product(build, x.astype("f"), matrix)), (x * x).sum(1), rtol=1e-3)


@each_format
def test_the_largest_inputs_beside_the_largest_weights_have_the_bits_of_a_lone_row(build, format):
    """Many rows may add each input to a neighbour's weight in 16 bits, and a lone row never does."""
    weights = normal(OUTPUTS, 256) / 16
    weights[:, :4] = np.sign(normal(OUTPUTS, 4)) * 255 / 128
    x = np.concatenate([np.eye(4, 256, dtype="f"), -np.eye(4, 256, dtype="f")]).repeat(3, 0)
    ops = allowed_to_round(build)
    linear, packed = jax.jit(ops.linear), ops.pack(matrix_in(format, weights))
    alone = np.concatenate([linear(row[None], packed, RowBatch.of(1)) for row in x])
    np.testing.assert_array_equal(linear(x, packed, RowBatch.of(len(x))), alone)


@each_format
def test_the_error_follows_the_length_of_the_inputs_whatever_their_sizes(build, format):
    matrix, x = matrix_in(format, normal(OUTPUTS, 600)), normal(6, 600)
    x[0] *= 1e-25
    x[1] *= 1e25
    x[2, 300] = 3e4
    x[3, :256] = 0
    x[4, 1:] = 0
    x[5, ::40] *= 100
    error = errors(product(build, x, matrix), x @ values_of(matrix).T)
    if (build, format) == ("avx512_bf16", "bfloat16"):
        error[2] /= 2  # its outlier gets 15 bits, to leave room for a weight in the same 16
    assert error.max() < LARGEST_ERROR[format]


@each_format
def test_zeros_give_zeros_and_what_is_not_finite_stays_in_its_own_row(build, format):
    x = normal(4, 300)
    x[0], x[1, 299], x[2, 0] = 0, np.nan, np.inf
    y = product(build, x, matrix_in(format, normal(OUTPUTS, 300)))
    assert not y[0].any()
    assert not np.isfinite(y[1:3]).any()
    assert np.isfinite(y[3]).all()


def test_a_weight_is_exact_unless_it_is_far_below_the_largest_of_its_block(build):
    matrix = matrix_in("bfloat16", normal(OUTPUTS, 256))
    weights = values_of(matrix)
    largest = np.abs(weights).max(1, keepdims=True)
    as_multiplied = product(build, np.eye(256, dtype="f"), matrix).T
    # An input of one is rounded too, but by the same factor in every row.
    as_multiplied = as_multiplied / (as_multiplied[0, 0] / weights[0, 0])
    error = np.abs(as_multiplied - weights) / largest
    assert error[np.abs(weights) >= largest / 16].max() < 2**-21
    assert 2**-16 < error.max() <= 2**-12


@pytest.mark.parametrize("rows", [3, 32])
def test_every_finite_fp8_code_is_multiplied_as_the_nearest_step(build, rows):
    matrix = matrix_in("fp8", np.full((OUTPUTS, 32), 448, "f"))
    codes = (np.arange(OUTPUTS)[:, None] + 37 * np.arange(32)).astype(np.uint8)
    codes = np.where(codes % 128 == 127, 0, codes).view(matrix.codes.dtype)
    matrix = Matrix.from_arrays(matrix.arrays | {"codes": codes}, matrix.format, 32)
    expected = values_of(matrix).T[:rows]
    y = product(build, np.eye(32, dtype="f")[:rows], matrix)
    is_exact = np.abs(expected) >= 1 / 4
    np.testing.assert_allclose(y[is_exact], expected[is_exact], rtol=1e-4)
    assert not y[np.abs(expected) < 1 / 64].any()
    np.testing.assert_allclose(y[~is_exact], expected[~is_exact], atol=1 / 64, rtol=1e-3)


@pytest.mark.parametrize("small_rows", [slice(None), slice(400, 401)])
@pytest.mark.parametrize("sign", [1, -1])
def test_fp8_rows_with_only_small_codes_are_not_rounded(build, small_rows, sign):
    """As in a checkpoint that was cast to fp8 with no scale, or that has one for a whole tensor."""
    matrix, x = matrix_in("fp8", normal(OUTPUTS, 256)), normal(5, 256)
    codes = matrix.codes.copy()
    codes[small_rows] = (sign * np.abs(normal(*codes[small_rows].shape)) / 50).astype(codes.dtype)
    matrix = Matrix.from_arrays(matrix.arrays | {"codes": codes}, matrix.format, 256)
    assert errors(product(build, x, matrix).T, values_of(matrix) @ without_fixed_point(build, x).T).max() < 1e-5


@pytest.mark.parametrize(
    ("first_codes", "first_scale", "is_rounded"),
    [(1, 1, True), (0.02, 1, True), (0.02, 100, False), (0, 100, True)],
    ids=["alike", "small codes", "small codes of the coarsest scale", "a block of zeros"],
)
def test_fp8_in_blocks_is_rounded_only_if_its_steps_are_fine_for_every_row(build, first_codes, first_scale, is_rounded):
    codes, scales, x = 20 * normal(OUTPUTS, 256), np.ones((OUTPUTS, 2), "f"), normal(5, 256)
    codes[400, :128] *= first_codes
    scales[400, 0] = first_scale
    matrix = fp8_in_groups(codes.astype(FP8.code_type), scales)
    as_read = x if is_rounded else without_fixed_point(build, x)
    error = errors(product(build, x, matrix), as_read @ values_of(matrix).T)
    assert error.max() < LARGEST_ERROR["fp8_g128"]
    assert (error.min() > 1e-5) == is_rounded


@each_format
def test_each_run_of_rows_meets_its_own_expert(build, format):
    weights, x, sizes = normal(3, OUTPUTS, 96), normal(12, 96), np.int32([3, 1, 8])
    weights[1, :, ::2] = 0  # so that this expert alone is held in sixteen bits
    x[3] = without_fixed_point(build, x[3])  # that expert's row
    ops, matrices = allowed_to_round(build), matrix_in(format, weights)
    expected = np.einsum("ri,roi->ro", x, values_of(matrices)[np.repeat(np.arange(3), sizes)])
    got = jax.jit(ops.grouped_linear)(x, ops.pack(matrices), ExpertBatch.of(sizes))
    assert errors(got, expected).max() < LARGEST_ERROR[format]
