"""Other tools' formats on every build of the native kernels and in plain XLA, against float64 arithmetic."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builds import EVERY_BUILD, ONE_OF_EACH_WIDTH, ROUNDING_BUILDS, allowed_to_round

from pallasite.model.formats import assembly
from pallasite.model.formats.catalog import GGUF_FORMATS, NF4, Q4_K, Q6_K, format_named
from pallasite.model.formats.weight_format import FLOAT16
from pallasite.model.ops.batch import ExpertBatch, RowBatch
from pallasite.model.ops.checks.products import random_matrix
from pallasite.model.ops.cpu import PlainCpuOps
from pallasite.model.ops.reference import Ops

BUILDS = {name: ops for name, ops in EVERY_BUILD.items() if name not in ("avx512_bf16", "amx")}  # those are as avx512
ALL_OPS = {**ONE_OF_EACH_WIDTH, "xla": Ops(), "xla-cpu": PlainCpuOps()}
FLOATS = "mxfp4 nvfp4 nf4 fp8_g128 fp8_g128_by_32"
INTEGERS = "q4_k_by_64 int4_g128_float16_zeros int4_g16_bfloat16 int8_g64_float32_zeros"
FORMATS = [*GGUF_FORMATS, *map(format_named, FLOATS.split() + INTEGERS.split())]


def exact_in_bytes(rows, inputs):
    """Inputs that every integer kernel rounds with no loss: each group reaches 127 steps, and no pair passes that."""
    rng = np.random.default_rng(0)
    steps = rng.integers(-63, 64, (rows, -(-inputs // 32), 32))
    steps[..., :2] = 127, 0
    return np.float32(steps * rng.uniform(0.005, 0.02, (rows, steps.shape[1], 1))).reshape(rows, -1)[:, :inputs]


def weights_of(matrix):
    return np.asarray(jax.jit(lambda matrix: matrix.dequantize("float32"))(matrix))


def product_in_any_batch(ops, x, matrix, bias=None):
    """Fewer rows must give the same bits."""
    linear, packed = jax.jit(ops.linear), ops.pack(matrix)
    whole = np.asarray(linear(x, packed, RowBatch.of(len(x)), bias))
    for count in (*range(1, 14), 65):
        padded = np.where(np.arange(len(x))[:, None] < count, x, np.nan)
        some = np.asarray(linear(padded, packed, RowBatch.of(count), bias))
        np.testing.assert_array_equal(some[:count], whole[:count], err_msg=ops.describe())
    return whole


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_products_are_right_and_the_same_bits_in_any_batch(format):
    matrix, x, bias = random_matrix((70, 600), format), exact_in_bytes(110, 600), np.arange(70, dtype=np.float32) / 70
    expected = x.astype(float) @ weights_of(matrix).T + bias
    for name, ops in BUILDS.items():
        np.testing.assert_allclose(product_in_any_batch(ops, x, matrix, bias), expected, atol=2e-5, err_msg=name)
        packed = ops.pack(matrix)
        assert ops.packed_bytes(matrix) == packed.nbytes
        jax.tree.map(np.testing.assert_array_equal, ops.unpack(packed), matrix)


@pytest.mark.parametrize(
    "format", ["int4_g128_float16_zeros", "int4_g16_bfloat16", "nf4", "nvfp4", "q2_k", "q3_k", "q5_k", "q6_k"]
)
def test_long_rows_take_their_scales_in_several_stretches(format):
    matrix, x = random_matrix((33, 8448), format_named(format)), exact_in_bytes(3, 8448)
    expected = x.astype(float) @ weights_of(matrix).T
    for name, ops in BUILDS.items():
        packed = ops.pack(matrix)
        one, three = (np.asarray(ops.linear(x, packed, RowBatch.of(count))) for count in (1, 3))
        np.testing.assert_allclose(three, expected, atol=2e-5, err_msg=name)
        np.testing.assert_array_equal(one[0], three[0], err_msg=name)


@pytest.mark.parametrize("format", ["q3_k", "q5_k", "q6_k"])
def test_codes_in_two_planes_are_looked_up_from_their_fields(format):
    matrix, ids = random_matrix((70, 512), format_named(format)), np.int32([69, 0, 33])
    for name, ops in ONE_OF_EACH_WIDTH.items():
        rows = jax.jit(ops.lookup)(ops.pack(matrix), ids)
        np.testing.assert_array_equal(rows, weights_of(matrix)[ids], err_msg=name)


@pytest.mark.parametrize("name", BUILDS)
def test_a_wide_nf4_matrix_is_multiplied_in_bytes_where_that_is_allowed(name):
    ops, matrix, x = allowed_to_round(name), random_matrix((530, 200), NF4), exact_in_bytes(70, 200)
    in_bytes = replace(matrix, format=replace(NF4, levels=tuple(round(level * 112) / 112 for level in NF4.levels)))
    np.testing.assert_allclose(product_in_any_batch(ops, x, matrix), x @ weights_of(in_bytes).T, atol=2e-5)
    assert np.abs(np.subtract(in_bytes.format.levels, NF4.levels)).max() < 0.004
    np.testing.assert_array_equal(ops.lookup(ops.pack(matrix), np.arange(9)), weights_of(matrix)[:9])


@pytest.mark.parametrize("format", ["fp8_g128", "fp8_g128_by_32"])
@pytest.mark.parametrize("name", ROUNDING_BUILDS)
def test_wide_fp8_in_blocks_gets_inputs_in_bfloat16_on_vectors(name, format):
    matrix, x = random_matrix((530, 300), format_named(format)), exact_in_bytes(70, 300)
    matrix.codes[0] = 1 / 8  # so that it does not suit fixed point
    as_read = x if name == "amx" else x.astype(jnp.bfloat16)
    expected = as_read.astype(float) @ weights_of(matrix).T
    np.testing.assert_allclose(product_in_any_batch(allowed_to_round(name), x, matrix), expected, atol=2e-5)


@pytest.mark.parametrize(
    "name", ["q8_0", "q6_k", "q5_0", "q5_k", "q4_0", "iq4_nl", "iq3_xxs", "iq3_s", "mxfp4", "nvfp4"]
)
def test_the_largest_products_do_not_saturate_and_nan_is_not_lost(name):
    matrix = random_matrix((3, 256), format_named(name))
    matrix.codes[0], matrix.codes[1] = np.iinfo(matrix.codes.dtype).min, np.iinfo(matrix.codes.dtype).max
    matrix.codes[2] = 0x77  # the largest level of a float code, whose top bit is its sign
    x = np.float32([[1], [-1], [np.nan]]).repeat(256, 1)
    for ops in BUILDS.values():
        y = ops.linear(x, ops.pack(matrix), RowBatch.of(3))
        np.testing.assert_allclose(y, x @ weights_of(matrix).T, rtol=0.01)


def mixed_matrix(seed):
    """Its order moves whole groups and pairs within them, so that `exact_in_bytes` stays so."""
    rng = np.random.default_rng(seed)
    order = (32 * rng.permutation(8)[:, None, None] + 2 * rng.permutation(16)[:, None] + np.arange(2)).ravel()
    gptq = random_matrix((9, 256), format_named("int4_g64_float16_zeros"), seed)
    others = [random_matrix((40, 256), format, seed) for format in (Q4_K, Q6_K, FLOAT16)]
    return assembly.fuse([*others, assembly.reordered(gptq, order)])


@pytest.mark.parametrize("name", ALL_OPS)
def test_a_mixed_matrix_is_multiplied_looked_up_and_unpacked(name):
    ops, matrix, x = ALL_OPS[name], mixed_matrix(0), exact_in_bytes(5, 256)
    packed, weights, ids, bias = ops.pack(matrix), weights_of(matrix), np.int32([128, 0, 40, 119]), np.ones(129, "f")
    np.testing.assert_allclose(jax.jit(ops.linear)(x, packed, RowBatch.of(5), bias), x @ weights.T + 1, atol=2e-5)
    np.testing.assert_array_equal(jax.jit(ops.lookup)(packed, ids), weights[ids])
    jax.tree.map(np.testing.assert_array_equal, ops.unpack(packed), matrix)
    assert ops.packed_bytes(matrix) == packed.nbytes


@pytest.mark.parametrize("name", ALL_OPS)
def test_mixed_experts_meet_their_own_rows_in_their_own_orders(name):
    ops, x, sizes = ALL_OPS[name], exact_in_bytes(12, 256), np.int32([3, 0, 7])
    matrices = assembly.stack_experts([mixed_matrix(seed) for seed in range(3)])
    expected = np.einsum("ri,roi->ro", x[:10], weights_of(matrices)[np.repeat(np.arange(3), sizes)])
    result = jax.jit(ops.grouped_linear)(x, ops.pack(matrices), ExpertBatch.of(sizes))
    np.testing.assert_allclose(np.asarray(result)[:10], expected, atol=2e-5)
