"""Every build of the native kernels that this processor can run, against float64 arithmetic and the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builds import EVERY_BUILD, ONE_OF_EACH_WIDTH, ROUNDING_BUILDS, allowed_to_round, as_the_kernel_reads
from scipy import special

from pallasite.model.formats.matrix import Matrix
from pallasite.model.formats.quantize import quantize
from pallasite.model.formats.weight_format import FORMATS, INT8
from pallasite.model.ops.attention_types import AttentionSpec, Rotation
from pallasite.model.ops.batch import ExpertBatch, FlatBatch, RowBatch
from pallasite.model.ops.cpu import PlainCpuOps
from pallasite.model.ops.reference import Activation, Ops

ALL_OPS = {**EVERY_BUILD, "xla": Ops(), "xla-cpu": PlainCpuOps()}
DISTINCT_OPS = [*ONE_OF_EACH_WIDTH, "xla", "xla-cpu"]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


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


@pytest.mark.parametrize("format", ["bfloat16", "fp8"])
@pytest.mark.parametrize("name", ROUNDING_BUILDS)
def test_wide_matrices_get_inputs_in_bfloat16_where_that_is_allowed(name, format):
    ops = allowed_to_round(name)
    linear, x = jax.jit(ops.linear), normal(70, 150)
    for outputs, as_read in [(40, x), (530, x.astype(jnp.bfloat16))]:
        matrix = matrix_in(format, outputs, 150)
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


def dense_attention(qkv, angles, spec, cache_dtype):
    """One whole sequence, in float64, with keys and values rounded as the cache rounds them."""

    def rotated(x):
        low, high, cos, sin = *np.split(x, 2, -1), np.cos(angles)[:, None], np.sin(angles)[:, None]
        return np.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

    def cached(x):
        if "float" in cache_dtype:
            return x.astype(jnp.dtype(cache_dtype)).astype(float)
        scale = np.abs(x).max(-1, keepdims=True) / (127 if cache_dtype == "int8" else 448)
        return (np.rint(x / scale) if cache_dtype == "int8" else (x / scale).astype(jnp.float8_e4m3fn)) * scale.astype(
            float
        )

    q, k, v = np.split(qkv.reshape(len(qkv), -1, spec.head_size), [spec.heads, spec.heads + spec.kv_heads], 1)
    k, v = (np.repeat(cached(x), spec.heads // spec.kv_heads, 1).swapaxes(0, 1) for x in (rotated(k), v))
    as_multiplied = cached if cache_dtype == "bfloat16" else np.asarray
    scores = as_multiplied(rotated(q)).swapaxes(0, 1) @ k.swapaxes(1, 2) * spec.scale
    scores = spec.soft_cap * np.tanh(scores / spec.soft_cap) if spec.soft_cap else scores
    distance = np.arange(len(q)) - np.arange(len(q))[:, None]
    scores = scores + np.reshape(spec.alibi_slopes or 0, (-1, 1, 1)) * distance
    weights = np.exp(scores) * ((distance <= 0) & (distance > -(spec.window or 1e9)))
    return (weights @ v / weights.sum(-1, keepdims=True)).swapaxes(0, 1).reshape(len(q), -1)


def flat_batch(runs, tables, tokens):
    positions = np.concatenate([np.arange(*run) for run in runs])
    ids = np.repeat(np.arange(len(runs)), [end - start for start, end in runs])
    starts = np.cumsum([0, *(end - start for start, end in runs)])
    padding = (0, tokens - len(ids))
    pages = np.pad(tables[ids, positions // 32], padding, constant_values=-1)
    fields = np.pad(positions, padding), np.pad(ids, padding), pages, starts, [end for _, end in runs], tables
    return FlatBatch(*(np.asarray(field, np.int32) for field in fields)), ids, positions


ATTENTION_CASES = [
    (AttentionSpec(6, 2, 24, 0.2), "float32"),
    (AttentionSpec(14, 1, 80, 0.1, window=70), "float16"),
    (AttentionSpec(3, 3, 64, 0.3, soft_cap=2.0, alibi_slopes=(0.5, 0.01, 0.002)), "int8"),
    (AttentionSpec(4, 2, 128, 0.1, window=300), "fp8"),
]


@pytest.mark.parametrize(("spec", "cache_dtype"), ATTENTION_CASES, ids=[dtype for _, dtype in ATTENTION_CASES])
@pytest.mark.parametrize("name", [*ONE_OF_EACH_WIDTH, "xla-cpu"])
def test_paged_attention_matches_dense_attention_with_nan_in_unused_pages(name, spec, cache_dtype):
    # A key that lies on a rounding boundary may fall either way, so the error is taken over the whole batch.
    assert attention_error(ALL_OPS[name], spec, cache_dtype) < 2e-4


@pytest.mark.parametrize("name", ROUNDING_BUILDS)
@pytest.mark.parametrize(
    "spec", [AttentionSpec(15, 5, 64, 0.2), AttentionSpec(2, 2, 96, 0.1, 70, soft_cap=2.0, alibi_slopes=(0.5, 0.01))]
)
def test_attention_in_bfloat16_is_off_by_no_more_than_the_rounding_of_its_weights(name, spec):
    assert attention_error(EVERY_BUILD[name], spec, "bfloat16") < 2**-9


@pytest.mark.parametrize("cache_dtype", ["float16", "int8"])
@pytest.mark.parametrize("name", ONE_OF_EACH_WIDTH)
def test_a_few_tokens_have_the_bits_that_they_have_in_a_prompt(name, cache_dtype):
    """Three heads share each KV head, so these are tiles of one pass, tiles of two, and several tiles."""
    ops, spec, length = ONE_OF_EACH_WIDTH[name], AttentionSpec(6, 2, 22, 0.2, window=290), 300
    qkv, tables = normal(length, 10 * spec.head_size), np.arange(10)[None]
    attention, pages = jax.jit(ops.attention, static_argnums=4), ops.new_pages(10, spec.kv_shape, cache_dtype)
    whole, pages = attention(qkv, None, pages, flat_batch([(0, length)], tables, length)[0], spec)
    for count in range(1, 10):
        batch, _, _ = flat_batch([(length - count, length)], tables, length)
        few, pages = attention(np.roll(qkv, count, axis=0), None, pages, batch, spec)
        np.testing.assert_array_equal(few[:count], whole[-count:])


def attention_error(ops, spec, cache_dtype):
    """The largest of several steps, which read and decode three sequences."""
    lengths, errors = (530, 33, 65), []
    qkv = normal(3, 530, (spec.heads + 2 * spec.kv_heads) * spec.head_size)
    angles = normal(530, spec.head_size // 2)
    expected = [dense_attention(qkv[s, :n], angles[:n], spec, cache_dtype) for s, n in enumerate(lengths)]
    tables = np.random.default_rng(0).permutation(54).reshape(3, 18)
    all_ones = lambda part: np.full(part.nbytes, 255, np.uint8).view(part.dtype).reshape(part.shape)  # noqa: E731
    pages = jax.tree.map(all_ones, ops.new_pages(54, spec.kv_shape, cache_dtype))  # NaN in every float format
    steps = [[(0, 255), (0, 1), (0, 0)], [(255, 256), (1, 32), (0, 64)], [(256, 529), (32, 32), (64, 65)]]
    for runs in [*steps, [(529, 530), (32, 33), (65, 65)]]:
        tokens = 288 if runs in steps else 4
        batch, ids, positions = flat_batch(runs, tables, tokens)
        rows = np.pad(qkv[ids, positions], ((0, tokens - len(ids)), (0, 0)), constant_values=np.nan)
        rotation = Rotation(np.cos(angles[batch.positions]), np.sin(angles[batch.positions]))
        attended, pages = jax.jit(ops.attention, static_argnums=4)(rows, rotation, pages, batch, spec)
        wanted = np.stack([expected[s][p] for s, p in zip(ids, positions, strict=True)])
        errors.append(np.linalg.norm(np.asarray(attended)[: len(ids)] - wanted) / np.linalg.norm(wanted))
    return np.max(errors)
