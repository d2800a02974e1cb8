"""fp8 activations for fp8 weights, interpreted."""

from dataclasses import replace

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
from pallasite.model.ops.checks.comparing import TOLERANCES, row_error
from pallasite.model.ops.checks.products import random_matrix
from pallasite.model.ops.gpu import fp8_products
from pallasite.model.ops.gpu.fp8_activations import (
    MOSAIC_TRIALS,
    TRIAL_CORES,
    Fp8ActivationOps,
    product_error,
    with_fp8_activations,
)
from pallasite.model.ops.reference import Activation
from pallasite.model.weights import WeightFormats
from pallasite.pallas_kernels.fp8_tiles import WIDTHS, best_fp8_tile
from pallasite.runtime import startup
from pallasite.sharding.mesh import DeviceGroup

OPS = gpu.interpreted("float32")
FP8_OPS = Fp8ActivationOps(**vars(OPS))
needs_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="Mosaic's interpreter needs JAX 0.12.1")


def on_mosaic(cores):
    """So few cores that each takes several tiles. The interpreter raises on a race."""
    ops = gpu.interpreted("bfloat16", "mosaic").with_cores(cores)
    return Fp8ActivationOps(**vars(ops), fp8_backends=("mosaic", "triton"))


@pytest.mark.parametrize("format", [FP8, FP8_BLOCKS], ids=str)
def test_inputs_that_fp8_holds_give_the_exact_product(format, strays):
    assert product_error(FP8_OPS, format) < 1e-5


@needs_mosaic
@pytest.mark.parametrize(
    ("rows", "shape", "cores"),
    [(128, (256, 2048), 4), (384, (768, 640), 2), (2304, (256, 128), 4)],
    ids=["split", "several turns", "teams in two bands"],
)
def test_hoppers_kernel_gives_the_exact_product(rows, shape, cores, monkeypatch):
    monkeypatch.delattr("pallasite.pallas_kernels.triton.fp8_matmul.matmul")
    assert product_error(on_mosaic(cores), FP8, rows, shape) < 1e-5


@needs_mosaic
@pytest.mark.parametrize(
    ("activation", "biased"),
    [
        (None, True),
        (Activation("silu", gated=True), False),
        (Activation("silu", gated=True), True),
        (Activation("gelu_tanh", gated=False), False),
        (Activation("gelu", gated=False), False),
    ],
    ids=str,
)
def test_hoppers_kernel_agrees_with_tritons_beside_padding(activation, biased):
    rng, matrix = np.random.default_rng(0), random_matrix((256, 1024), FP8)
    x = rng.standard_normal((384, 1024), np.float32)
    x[200:] = np.nan
    bias = rng.standard_normal(256, np.float32) if biased else None
    ours, tritons = (
        jax.jit(ops.linear, static_argnums=4)(x, ops.pack(matrix), RowBatch.of(200), bias, activation)[:200]
        for ops in (on_mosaic(12), replace(on_mosaic(12), fp8_backends=("triton",)))
    )
    assert row_error(ours, tritons) < TOLERANCES["bfloat16"]


@needs_mosaic
def test_triton_serves_if_hoppers_kernel_fails_its_check(monkeypatch):
    ops = gpu.interpreted("bfloat16", "mosaic")
    assert with_fp8_activations(ops, [FP8]).fp8_backends == ("mosaic", "triton")
    right = fp8_products.on_mosaic
    monkeypatch.setattr(fp8_products, "on_mosaic", lambda *arguments: right(*arguments) * 1.1)
    with pytest.warns(UserWarning, match="With Mosaic, the fp8 matmul kernel disagreed"):
        assert with_fp8_activations(ops, [FP8]).fp8_backends == ("triton",)


def test_the_start_up_check_takes_every_kind_of_tile():
    def tile(rows, shape, format, activation=None):
        return fp8_products.mosaic_tile(kernels, rows, random_matrix(shape, format), activation)

    kernels = on_mosaic(TRIAL_CORES)._kernels(())
    widths, _, teams, splits = zip(*(tile(**trial.keywords) for trial in MOSAIC_TRIALS), strict=True)
    assert set(widths) == set(WIDTHS) and set(teams) == {1, 2} and max(splits) > 1


def test_the_chosen_tile_leaves_few_cores_idle():
    for rows, outputs in [(256, 4096), (1024, 6144), (2048, 4096)]:
        tile = best_fp8_tile(rows, outputs, 4096, parts=1, may_split=True, cores=132)
        count = rows // 128 * outputs // tile.outputs * tile.splits
        assert -count % 132 < 0.1 * count
    assert best_fp8_tile(64, 4096, 4096, parts=1, may_split=True, cores=132) is None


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
