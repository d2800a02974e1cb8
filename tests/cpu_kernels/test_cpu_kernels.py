"""The products, norms and activations of every build that runs here, against float64 and the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builds import (
    EVERY_BUILD,
    FIXED_POINT_BUILDS,
    ONE_OF_EACH_WIDTH,
    ROUNDING_BUILDS,
    allowed_to_round,
    as_the_kernel_reads,
)
from scipy import special
from tiny import normal

from pallasite.model.formats.assembly import stack_experts
from pallasite.model.formats.catalog import format_named
from pallasite.model.formats.matrix import Matrix
from pallasite.model.formats.quantize import quantize
from pallasite.model.formats.weight_format import FORMATS, INT8
from pallasite.model.ops.batch import ExpertBatch, RowBatch
from pallasite.model.ops.checks.products import random_matrix
from pallasite.model.ops.cpu import PlainCpuOps
from pallasite.model.ops.reference import Activation, Ops

ALL_OPS = {**EVERY_BUILD, "xla": Ops(), "xla-cpu": PlainCpuOps()}
DISTINCT_OPS = [*ONE_OF_EACH_WIDTH, "xla", "xla-cpu"]


def matrix_in(format, *shape):
    return quantize(Matrix.of(normal(*shape)), FORMATS[format])


def live(count):
    return RowBatch.of(count)


@pytest.mark.parametrize("name", EVERY_BUILD)
def test_the_largest_int8_products_do_not_saturate(name):
    ops, signs = EVERY_BUILD[name], np.array([[1], [-1]], np.float32)
    matrix = quantize(Matrix.of(signs * np.ones(64, np.float32)), INT8)
    x = np.float32([[1] * 64, [-1] * 64, [63.5] * 64, [126.5, 0.5] * 32, [-125.5, -1.5] * 32])
    np.testing.assert_allclose(ops.linear(x, ops.pack(matrix), live(5)), x.sum(1, keepdims=True) * signs.T, rtol=0.01)


@pytest.mark.parametrize("name", EVERY_BUILD)
def test_the_largest_int4_codes_and_inputs_do_not_wrap_around(name):
    ops, rng = EVERY_BUILD[name], np.random.default_rng(0)
    matrix = quantize(Matrix.of(rng.choice(np.float32([-1, 1]), (8, 64))), FORMATS["int4"])
    x = rng.choice(np.float32([-1, 1]), (40, 64))
    expected = x @ np.asarray(matrix.dequantize("float32")).T
    np.testing.assert_allclose(ops.linear(x, ops.pack(matrix), live(40)), expected, atol=1e-4)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", ALL_OPS)
def test_linear_is_right_and_ignores_padding(name, format):
    ops, matrix, x, bias = ALL_OPS[name], matrix_in(format, 301, 1100), normal(140, 1100), normal(301)
    expected = as_the_kernel_reads(x, ops, format).astype(float) @ np.asarray(matrix.dequantize("float32")).T + bias
    linear, packed = jax.jit(ops.linear), ops.pack(matrix)
    whole = np.asarray(linear(x, packed, live(140), bias))
    np.testing.assert_allclose(whole, expected, atol=5e-4)
    for count in (*range(1, 14), 16, 17, 65):
        padded = np.where(np.arange(140)[:, None] < count, x, np.nan)
        np.testing.assert_array_equal(np.asarray(linear(padded, packed, live(count), bias))[:count], whole[:count])
    np.testing.assert_allclose(jax.jit(ops.linear)(x[:1], packed, live(1), bias), expected[:1], atol=5e-4)


@pytest.mark.parametrize("format", ["float32", "float16", "bfloat16", "fp8", "fp8_g128", "int8", "int4"])
@pytest.mark.parametrize("name", FIXED_POINT_BUILDS)
def test_a_lone_row_of_a_wide_matrix_has_the_bits_that_it_has_beside_another(name, format):
    """AMD's processors read it in four streams. These widths end them unevenly, and within a panel."""
    ops, x = allowed_to_round(name), normal(2, 330)
    linear = jax.jit(ops.linear, static_argnums=4)
    for outputs, activation in [(523, None), (544, Activation("silu", gated=True)), (576, Activation("gelu", False))]:
        packed, bias = ops.pack(random_matrix((outputs, 330), format_named(format))), normal(outputs)
        alone, beside = (linear(x, packed, live(count), bias, activation)[0] for count in (1, 2))
        assert np.isfinite(alone).all()
        np.testing.assert_array_equal(alone, beside)


SCALED_IN_STREAMS = """
    q4_0 q5_0 q8_0 q4_k q5_k q6_k iq4_nl iq4_xs mxfp4 nvfp4 nf4
    int4_g128_float16_zeros int4_g64_bfloat16 int4_g32_bfloat16_zeros int8_g128_float16
"""
NEARLY_THOSE = "q4_1 q4_k_by_64 iq2 int4_g16_float16 int4_g128_float32 int8_g32_float16_zeros"


@pytest.mark.parametrize("format", (SCALED_IN_STREAMS + NEARLY_THOSE).split())
@pytest.mark.parametrize("name", [name for name in EVERY_BUILD if name in ("avx2", "avx_vnni")])
def test_a_lone_row_has_those_bits_too_with_a_scale_for_each_group(name, format):
    """Each common format has a kernel of its own for streams, which must not take another that looks like it."""
    ops, x = allowed_to_round(name), normal(2, 330)
    linear, packed = jax.jit(ops.linear), ops.pack(random_matrix((523, 330), format_named(format)))
    alone, beside = (linear(x, packed, live(count))[0] for count in (1, 2))
    assert np.isfinite(alone).all()
    np.testing.assert_array_equal(alone, beside)


@pytest.mark.parametrize("format", ["bfloat16", "fp8"])
@pytest.mark.parametrize("name", ROUNDING_BUILDS)
def test_wide_matrices_get_inputs_in_bfloat16_where_that_is_allowed(name, format):
    ops = allowed_to_round(name)
    linear, x = jax.jit(ops.linear), normal(70, 150)
    for outputs, as_read in [(40, x), (530, x.astype(jnp.bfloat16))]:
        matrix = matrix_in(format, outputs, 150)
        matrix.codes[:, ::2] = 0  # neither this in bfloat16, nor the next in fp8, suits fixed point
        matrix.codes[0] = 1 / 8
        packed = ops.pack(matrix)
        whole = np.asarray(linear(x, packed, live(70)))
        np.testing.assert_allclose(whole, as_read.astype(float) @ np.asarray(matrix.dequantize("float32")).T, atol=5e-4)
        for count in (1, 12, 13, 16, 17, 33):
            np.testing.assert_array_equal(np.asarray(linear(x, packed, live(count)))[:count], whole[:count])


@pytest.mark.parametrize("name", EVERY_BUILD)
def test_every_finite_fp8_code_is_multiplied_as_its_value(name):
    ops, matrix = EVERY_BUILD[name], matrix_in("fp8", 8, 32)
    codes = np.arange(256, dtype=np.uint8).reshape(8, 32)
    codes = np.where(codes % 128 == 127, 0, codes).view(matrix.codes.dtype)
    matrix = Matrix.from_arrays(matrix.arrays | {"codes": codes}, matrix.format, 32)
    expected = np.asarray(matrix.dequantize("float32")).T
    for count in (3, 32):
        y = ops.linear(np.eye(32, dtype=np.float32), ops.pack(matrix), live(count))
        np.testing.assert_allclose(y[:count], expected[:count], rtol=1e-6)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", DISTINCT_OPS)
def test_packed_weights_can_be_looked_up_and_unpacked(name, format):
    ops, matrix, ids = ALL_OPS[name], matrix_in(format, 77, 1100), np.array([76, 0, 33], np.int32)
    packed = ops.pack(matrix)
    np.testing.assert_array_equal(jax.jit(ops.lookup)(packed, ids), np.asarray(matrix.dequantize("float32"))[ids])
    for restored, original in zip(jax.tree.leaves(ops.unpack(packed)), jax.tree.leaves(matrix), strict=True):
        assert (restored.dtype, restored.shape) == (original.dtype, original.shape)
        assert np.asarray(restored).tobytes() == np.asarray(original).tobytes()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", DISTINCT_OPS)
def test_each_run_of_rows_meets_its_own_expert(name, format):
    ops, matrices, x, sizes = ALL_OPS[name], matrix_in(format, 4, 45, 72), normal(24, 72), np.array([3, 0, 17, 1], "i")
    weights = np.asarray(matrices.dequantize("float32"))[np.repeat(np.arange(4), sizes)]
    expected = np.einsum("ri,roi->ro", as_the_kernel_reads(x, ops, format)[:21].astype(float), weights)
    result = jax.jit(ops.grouped_linear)(x, ops.pack(matrices), ExpertBatch.of(sizes))
    np.testing.assert_allclose(np.asarray(result)[:21], expected, atol=1e-4)


@pytest.mark.parametrize("format", ["bfloat16", "int4", "q4_k"])
@pytest.mark.parametrize("name", EVERY_BUILD)
def test_an_expert_gives_the_same_bits_on_one_thread_as_on_all(name, format):
    """Among many, small experts each get one thread, and the busy one is shared. Alone, every expert is shared."""
    ops, sizes = allowed_to_round(name), np.int32([1, 0, 2, 90, *[1, 3, 4] * 3])
    shape = 544, 256  # wide enough to round, and to be read in streams
    experts = [random_matrix(shape, format_named(format), seed) for seed in range(len(sizes))]
    packed, x = ops.pack(stack_experts(experts)), normal(sizes.sum(), shape[1])
    grouped = jax.jit(ops.grouped_linear)
    together = np.asarray(grouped(x, packed, ExpertBatch.of(sizes)))
    for expert, (size, end) in enumerate(zip(sizes, sizes.cumsum(), strict=True)):
        only_its_own = ExpertBatch.of(sizes * (np.arange(len(sizes)) == expert))
        alone = np.asarray(grouped(np.roll(x, size - end, axis=0), packed, only_its_own))
        np.testing.assert_array_equal(together[end - size : end], alone[:size])


SPREAD = normal(5, 150) * np.array([[1e-3], [1], [3], [10], [200]], np.float32)
FUNCTIONS = {
    "silu": lambda x: x * special.expit(x),
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
}


@pytest.mark.parametrize("name", ONE_OF_EACH_WIDTH)
def test_norms_match_the_reference(name):
    def run(ops, x):
        by_head = ops.norm(x.reshape(5, 3, 50), normal(3, 50), None, 1e-5, False, live(5))
        return by_head, *ops.add_norm(x, x[::-1], normal(150), normal(150, seed=1), 1e-5, True, live(5))

    results = [jax.jit(run, static_argnums=0)(ops, SPREAD) for ops in (ALL_OPS[name], Ops())]
    for ours, reference in zip(*results, strict=True):
        np.testing.assert_allclose(ours, reference, rtol=1e-5, atol=3e-5)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("name", ONE_OF_EACH_WIDTH)
def test_activations_match_their_formulas(name, function):
    plain, gated = (ALL_OPS[name].activate(SPREAD, Activation(function, gated), live(5)) for gated in (False, True))
    expected = FUNCTIONS[function](SPREAD.astype(float))
    np.testing.assert_allclose(plain, expected, rtol=1e-5, atol=3e-5)
    np.testing.assert_allclose(gated, expected[:, :75] * SPREAD[:, 75:], rtol=1e-5, atol=3e-5)


@pytest.mark.parametrize(("format", "outputs"), [("bfloat16", 192), ("int8", 192), ("int4", 70)])
@pytest.mark.parametrize("name", EVERY_BUILD)
def test_activating_within_a_product_gives_the_bits_of_activating_after_it(name, format, outputs):
    ops, x, bias = EVERY_BUILD[name], normal(70, 100), normal(outputs)
    activations = [Activation("silu", gated=True), Activation("gelu", gated=False)]

    @jax.jit
    def both_ways(packed, batch):
        y = ops.linear(x, packed, batch, bias)
        return [(ops.linear(x, packed, batch, bias, each), ops.activate(y, each, batch)) for each in activations]

    packed = ops.pack(matrix_in(format, outputs, 100))
    for count in (1, 16, 70):
        for within, after in both_ways(packed, live(count)):
            np.testing.assert_array_equal(np.asarray(within)[:count], np.asarray(after)[:count])
