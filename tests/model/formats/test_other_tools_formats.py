"""Other tools' codes become matrices with the very same weights."""

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallasite.model.formats import assembly, catalog
from pallasite.model.formats.gguf_blocks import format_of, matrix_from_blocks
from pallasite.model.formats.matrix import Matrix
from pallasite.model.formats.weight_format import E2M1

TIGHT_TYPES = "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 NVFP4 TQ2_0".split()  # noqa: SIM905
DECODED_TYPES = sorted({kind.name for kind in gguf.quants._type_traits} - {"BF16"})


def weights_of(matrix):
    return np.asarray(jax.jit(lambda matrix: matrix.dequantize("float32"))(matrix))


def random_blocks(type_name, rows, inputs):
    """Any bytes that decode to numbers of a usual size."""
    kind = gguf.GGMLQuantizationType[type_name]
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (20 * rows * inputs // size, block_bytes), np.uint8)
    if type_name == "TQ2_0":  # no code is 3
        blocks[:, :-2] &= ~(blocks[:, :-2] >> 1 & 0x55)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(-1)
    return blocks[(largest > 1e-9) & (largest < 1e9)][: rows * inputs // size].reshape(rows, -1)


@pytest.mark.parametrize("type_name", DECODED_TYPES)
def test_every_gguf_type_keeps_the_weights_that_its_own_package_decodes(type_name):
    data = random_blocks(type_name, 6, 512).reshape(2, 3, -1)
    matrix = matrix_from_blocks(data, type_name)
    np.testing.assert_array_equal(weights_of(matrix), gguf.dequantize(data, gguf.GGMLQuantizationType[type_name]))
    assert matrix.format == format_of(type_name) == catalog.format_named(matrix.format.name)
    assert matrix.nbytes <= (1.04 * data.nbytes if type_name in TIGHT_TYPES else 6 * 512 * 4.6 / 8)


@pytest.mark.parametrize(
    ("bits", "group_size", "scale_type", "has_zeros"),
    [
        (4, 128, "float16", True),
        (4, 96, "bfloat16", False),
        (4, None, "float32", True),
        (8, 32, "float16", True),
        (8, None, "bfloat16", False),
        (3, 256, "float16", True),
        (2, 16, "float16", False),
    ],
)
def test_integer_codes_keep_their_weights(bits, group_size, scale_type, has_zeros):
    rng, inputs = np.random.default_rng(0), 600
    group = np.arange(inputs) // (group_size or inputs)
    codes = rng.integers(0, 2**bits, (5, inputs), np.uint8)
    scales = rng.normal(size=(5, group[-1] + 1)).astype(jnp.dtype(scale_type))
    zeros = rng.integers(0, 2**bits, scales.shape) if has_zeros else np.full(scales.shape, 2 ** (bits - 1))
    matrix = assembly.integer_matrix(codes, scales, zeros if has_zeros else None, bits, group_size)
    expected = (codes - zeros[:, group]).astype(np.float32) * scales[:, group].astype(np.float32)
    np.testing.assert_array_equal(weights_of(matrix), expected)
    np.testing.assert_array_equal(weights_of(matrix.divided(32)), expected)


def test_float_codes_keep_their_weights():
    rng = np.random.default_rng(0)
    nibbles, scales = rng.integers(0, 16, (3, 320), np.uint8), rng.random((3, 20), np.float32)
    fp8, small_scales = rng.normal(size=(3, 320)).astype(jnp.float8_e4m3fn), scales.astype(jnp.float8_e4m3fn)
    by_block = fp8.astype(np.float32) * scales[:, :3].repeat(128, 1)[:, :320]
    np.testing.assert_array_equal(weights_of(assembly.fp8_matrix(fp8, scales[:, :3], 128)), by_block)
    nf4 = np.float32(catalog.NF4.levels)[nibbles] * scales[:, :5].repeat(64, 1)
    np.testing.assert_array_equal(weights_of(assembly.nf4_matrix(nibbles, scales[:, :5])), nf4)
    nvfp4 = np.float32(E2M1)[nibbles] * (small_scales.astype(np.float32) * np.float32(0.3)).repeat(16, 1)
    np.testing.assert_array_equal(weights_of(assembly.nvfp4_matrix(nibbles, small_scales, 0.3)), nvfp4)


def test_fused_parts_keep_their_own_formats_and_orders():
    q, v = (matrix_from_blocks(random_blocks(name, 4, 256), name) for name in ("Q4_K", "Q6_K"))
    order, floats = np.random.default_rng(0).permutation(256), np.ones((2, 256), np.float16)
    shuffled = np.empty((4, 256), np.float32)
    shuffled[:, order] = weights_of(q)
    fused = assembly.fuse([q, q, v, assembly.reordered(q, order), Matrix.of(floats)])
    assert [format.name for format in fused.formats] == ["q4_k", "q6_k", "q4_k", "float16"]
    expected = np.concatenate([weights_of(q), weights_of(q), weights_of(v), shuffled, floats])
    np.testing.assert_array_equal(weights_of(assembly.stack_experts([fused, fused])), [expected, expected])


def test_a_scheme_that_no_format_holds_is_refused():
    codes, scales = np.zeros((2, 48), np.uint8), np.ones((2, 2), np.float16)
    with pytest.raises(assembly.UnheldScheme, match="groups have 24 inputs"):
        assembly.integer_matrix(codes, scales, None, 4, 24)
    with pytest.raises(assembly.UnheldScheme, match=r"scales have the shape \(2, 2\)"):
        assembly.integer_matrix(codes, scales, None, 4, 16)
