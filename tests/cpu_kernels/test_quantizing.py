"""The native rounding of weights, against the plain XLA that does it on other devices."""

import jax
import numpy as np
import pytest
from builds import ONE_OF_EACH_WIDTH

from pallasite.cpu_kernels import library
from pallasite.cpu_kernels.calls import quantizing
from pallasite.model.formats.matrix import Matrix
from pallasite.model.formats.quantize import quantize
from pallasite.model.formats.weight_format import FP8, INT4, INT8


@pytest.fixture(params=ONE_OF_EACH_WIDTH, autouse=True)
def build(request, monkeypatch):
    monkeypatch.setattr(library, "fastest_instruction_set", lambda: request.param)
    quantizing._functions.cache_clear()
    assert quantizing.can_read(np.float32([1]))
    yield
    quantizing._functions.cache_clear()


def weights_of(*shape, dtype="float32"):
    """Some rows are zero, constant, of one sign, or far from the others in size."""
    weights = np.random.default_rng(shape).standard_t(5, shape) / 50
    weights[..., 0, :], weights[..., 1, :] = 0, -0.3
    weights[..., 2, :] = np.abs(weights[..., 2, :])
    weights[..., 3, :] *= 1e-4
    weights[..., 4, :] *= 1e4
    return Matrix.of(weights.astype(jax.numpy.dtype(dtype)))


def by_xla(matrix, format, importance=None):
    return jax.jit(lambda traced: quantize(traced, format, importance))(matrix)


def squared_errors(quantized, matrix, importance=1):
    misses = np.asarray(quantized.dequantize("float32"), float) - np.asarray(matrix.values).astype(float)
    return (misses**2 * importance).sum(-1)


@pytest.mark.parametrize("format", [INT8, FP8], ids=str)
@pytest.mark.parametrize(("shape", "dtype"), [((301, 1003), "bfloat16"), ((2, 9, 64), "float16"), ((7, 3), "float32")])
def test_bytes_and_their_scales_are_the_same(format, shape, dtype):
    matrix = weights_of(*shape, dtype=dtype)
    ours, expected = quantize(matrix, format), by_xla(matrix, format)
    np.testing.assert_array_equal(ours.scales, expected.scales)
    assert ours.codes.tobytes() == np.asarray(expected.codes).tobytes()


def test_the_search_for_int8_scales_finds_the_same_ones():
    matrix, importance = weights_of(200, 333), np.random.default_rng(0).exponential(size=333).astype("f") ** 4
    ours, expected = quantize(matrix, INT8, importance), by_xla(matrix, INT8, importance)
    np.testing.assert_allclose(ours.scales, expected.scales, rtol=1e-6)
    unsearched = squared_errors(quantize(matrix, INT8), matrix, importance)
    assert np.median(squared_errors(ours, matrix, importance)[5:] / unsearched[5:]) < 0.8


@pytest.mark.parametrize(("shape", "dtype"), [((301, 1003), "bfloat16"), ((2, 9, 64), "float16"), ((7, 3), "float32")])
def test_int4_differs_only_where_the_order_of_a_sum_tips_a_rounding(shape, dtype):
    matrix = weights_of(*shape, dtype=dtype)
    ours, expected = quantize(matrix, INT4), by_xla(matrix, INT4)
    for name, array in ours.arrays.items():
        assert (array != np.asarray(expected.arrays[name])).mean() < 0.005
    assert squared_errors(ours, matrix).sum() == pytest.approx(squared_errors(expected, matrix).sum(), rel=1e-3)


@pytest.mark.parametrize("format", [INT8, FP8, INT4], ids=str)
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_weight_that_is_not_finite_is_not_hidden(format, value):
    weights = weights_of(8, 64).values
    weights[6, 40] = value
    is_finite = np.isfinite(quantize(Matrix.of(weights), format).dequantize("float32"))
    assert is_finite.all(1).tolist() == [row != 6 for row in range(8)]
