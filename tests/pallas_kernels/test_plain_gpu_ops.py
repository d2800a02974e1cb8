"""A T4's products of few rows, which read quantized weights as they are stored."""

import jax
import numpy as np
import pytest

from pallasite.model.formats.catalog import format_named
from pallasite.model.formats.matrix import MixedMatrix, Part
from pallasite.model.ops.batch import RowBatch
from pallasite.model.ops.checks.comparing import TOLERANCES
from pallasite.model.ops.checks.products import experts_error, linear_error, random_matrix
from pallasite.model.ops.gpu.plain import PlainGpuOps

OPS = PlainGpuOps("float32")


@pytest.mark.parametrize(
    ("format", "rows", "outputs"),
    [("int4", 4, 70), ("q6_k", 2, 7), ("nf4", 1, 8), ("mxfp4", 16, 8), ("fp8", 3, 8), ("int8", 64, 70)],
)
def test_a_product_of_few_rows_matches_the_reference(format, rows, outputs):
    assert linear_error(OPS, format_named(format), rows, (outputs, 200), biased=True) < TOLERANCES["float32"]


def test_experts_take_the_same_products():
    assert experts_error(OPS, format_named("int8"), [3, 0, 2], (8, 64)) < TOLERANCES["float32"]


def test_the_parts_of_a_mixed_matrix_take_them_too():
    parts = [Part(random_matrix((4, 64), format_named(name))) for name in ("int8", "q4_0")]
    matrix, x = MixedMatrix.of_parts(parts), np.random.default_rng(0).standard_normal((2, 64), np.float32)
    expected = x @ np.asarray(jax.jit(lambda: matrix.dequantize(np.float32))()).T
    np.testing.assert_allclose(jax.jit(OPS.linear)(x, matrix, RowBatch.of(2)), expected, atol=1e-5)


def test_activations_keep_their_precision_as_bytes_and_an_overflow_stays_visible():
    matrix = random_matrix((8, 256), format_named("int8"))
    x = np.random.default_rng(0).standard_normal((5, 256), np.float32)
    x[0, 0], x[1, 0], x[2], x[3, 5], x[4, 5] = 3000, -3000, 0, np.inf, np.nan
    matrix.codes[:, 0] = 0  # so the outliers add nothing, and their rounding of the others shows in full

    got = np.asarray(jax.jit(OPS.linear)(x, matrix, RowBatch.of(5)))

    expected = x[:3].astype(np.float64) @ (matrix.codes * matrix.scales).T
    np.testing.assert_allclose(got[:3], expected, atol=5e-4)
    assert not np.isfinite(got[3:]).any()
