"""Other tools' formats on the Triton kernels, interpreted, against the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallasite.model.formats import assembly
from pallasite.model.formats.catalog import format_named
from pallasite.model.ops import gpu
from pallasite.model.ops.batch import RowBatch
from pallasite.model.ops.checks.comparing import TOLERANCES, row_error
from pallasite.model.ops.checks.products import experts_error, linear_error, random_matrix
from pallasite.model.ops.reference import Activation, Ops

pytestmark = pytest.mark.usefixtures("strays")

OPS = gpu.interpreted("float32")
COMMON = ["q4_k", "q6_k", "int4_g128_float16_zeros", "fp8_g128", "nvfp4"]
OTHERS = [
    *("q8_0", "q4_0", "q4_1", "q5_0", "q5_k", "q2_k", "q3_k", "iq4_xs", "iq2", "mxfp4", "nf4", "q4_k_by_64"),
    *("int4_g16_bfloat16", "int8_g32_float32_zeros", "int8_g16_float16"),
]


@pytest.mark.parametrize("name", [*COMMON, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_a_format_is_multiplied_and_unpacked(name):
    format = format_named(name)
    assert linear_error(OPS, format, 3, (70, 600), biased=True) < TOLERANCES["float32"]
    matrix = random_matrix((70, 600), format)
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(OPS.unpack(OPS.pack(matrix))), matrix)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "name", "rows"),
    [("bfloat16", "q4_k", 64), ("float16", "int4_g32_float16", 16), ("float16", "q8_0", 4), ("float32", "q6_k", 2048)],
)
def test_every_tile_and_the_expansion_read_the_general_layout(dtype, name, rows):
    error = linear_error(gpu.interpreted(dtype), format_named(name), rows, (200, 512), Activation("silu", gated=True))
    assert error < TOLERANCES[dtype]


@pytest.mark.slow
def test_experts_read_the_general_layout():
    assert experts_error(OPS, format_named("mxfp4"), (70, 0, 3), (70, 200)) < TOLERANCES["float32"]


@pytest.mark.slow
def test_a_mixed_matrix_is_multiplied_and_looked_up():
    parts = [random_matrix((20, 256), format_named(name)) for name in ("q5_0", "float32", "int4_g64_float16")]
    matrix = assembly.fuse([*parts[:2], assembly.reordered(parts[2], np.random.default_rng(0).permutation(256))])
    x, ids, gate = np.random.default_rng(1).normal(size=(3, 256)), jnp.array([59, 0, 21]), Activation("silu", True)
    got, expected = (ops.linear(x, ops.pack(matrix), RowBatch.of(3), jnp.ones(60), gate) for ops in (OPS, Ops()))
    assert row_error(got, expected) < TOLERANCES["float32"]
    np.testing.assert_array_equal(jax.jit(OPS.lookup)(OPS.pack(matrix), ids), matrix.dequantize("float32")[ids])
