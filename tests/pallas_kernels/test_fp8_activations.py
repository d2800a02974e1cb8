"""fp8 activations for fp8 weights, interpreted."""

import jax
import numpy as np
import pytest

from pallasite import LLM
from pallasite.model.checkpoints.loading import Blueprint
from pallasite.model.errors import OptionError
from pallasite.model.formats.catalog import FP8_BLOCKS
from pallasite.model.formats.weight_format import FP8, INT8
from pallasite.model.ops import gpu
from pallasite.model.ops.batch import RowBatch
from pallasite.model.ops.checks.comparing import row_error
from pallasite.model.ops.checks.products import random_matrix
from pallasite.model.ops.gpu.fp8_activations import Fp8ActivationOps, product_error, with_fp8_activations
from pallasite.model.weights import WeightFormats
from pallasite.runtime import startup
from pallasite.sharding.mesh import DeviceGroup

OPS = gpu.interpreted("float32")
FP8_OPS = Fp8ActivationOps(**vars(OPS))


@pytest.mark.parametrize("format", [FP8, FP8_BLOCKS], ids=str)
def test_inputs_that_fp8_holds_give_the_exact_product(format, strays):
    assert product_error(FP8_OPS, format) < 1e-5


@pytest.mark.slow
def test_a_model_with_fp8_weights_rounds_the_inputs_of_many_rows(tiny_folder):
    model = Blueprint.find(tiny_folder).build([DeviceGroup.first()], OPS, WeightFormats("float32", "fp8"), "float32")
    ops, matrix = startup.with_fp8_activations(model).ops, random_matrix((64, 256), FP8)
    x = np.random.default_rng(0).standard_normal((32, 256), np.float32)
    exact = x @ np.asarray(matrix.dequantize("float32")).T
    many, few = (jax.jit(ops.linear)(x[:rows], ops.pack(matrix), RowBatch.of(rows)) for rows in (32, 4))
    assert 0.01 < row_error(many, exact) < 2**-4  # e4m3 keeps three bits of the mantissa
    assert row_error(few, exact[:4]) < 1e-5


def test_other_weights_and_older_gpus_are_refused():
    with pytest.raises(OptionError, match="needs fp8 weights"):
        with_fp8_activations(OPS, [INT8])
    with pytest.raises(OptionError, match=r"FP8 tensor cores.*Ampere"):
        with_fp8_activations(gpu.for_capability((8, 0), "bfloat16"), [FP8])


def test_a_cpu_is_refused(tiny_folder):
    with pytest.raises(OptionError, match=r"fp8_activations needs.*CPU"):
        LLM(tiny_folder, quantization="fp8", fp8_activations=True)
