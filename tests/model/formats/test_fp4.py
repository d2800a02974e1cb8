"""Our own rounding to the 4-bit floats."""

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallasite.model.formats.decoding import decode_scales
from pallasite.model.formats.matrix import Matrix
from pallasite.model.formats.quantize import quantize
from pallasite.model.formats.weight_format import MXFP4, NVFP4

WEIGHTS = np.float32(
    np.random.default_rng(0).standard_t(5, (6, 640)) * np.array([[0], [1e-8], [0.02], [1], [1], [1e4]])
)


@pytest.mark.parametrize("format", [MXFP4, NVFP4], ids=str)
def test_each_weight_takes_the_nearest_4_bit_float(format):
    matrix = quantize(Matrix.of(WEIGHTS), format)
    factors = 1 if matrix.block_scales is None else matrix.block_scales
    steps = np.repeat(decode_scales(jnp.asarray(matrix.scales), format) * factors, format.group_size, 1)
    nearest = (WEIGHTS / np.where(steps, steps, 1)).clip(-6, 6).astype(jnp.float4_e2m1fn).astype(np.float32)
    np.testing.assert_array_equal(matrix.dequantize("float32"), nearest * steps)


def test_no_row_is_rounded_worse_than_by_the_formats_own_recipes():
    def errors(rounded):
        return np.square(np.asarray(rounded, float) - WEIGHTS).sum(1)[1:]

    kind = gguf.GGMLQuantizationType.MXFP4
    theirs_mx = gguf.dequantize(gguf.quantize(WEIGHTS, kind), kind)
    groups, factors = WEIGHTS.reshape(6, -1, 16), np.abs(WEIGHTS).max(1)[:, None, None] / (6 * 448) + 1e-30
    steps = (np.abs(groups).max(-1, keepdims=True) / 6 / factors).astype(jnp.float8_e4m3fn) * factors + 1e-30
    theirs_nv = ((groups / steps).clip(-6, 6).astype(jnp.float4_e2m1fn) * steps).reshape(6, -1)
    for format, theirs in ((MXFP4, theirs_mx), (NVFP4, theirs_nv)):
        ours = jax.jit(lambda matrix: matrix.dequantize("float32"))(quantize(Matrix.of(WEIGHTS), format))
        assert (errors(ours) <= errors(theirs)).all(), format
