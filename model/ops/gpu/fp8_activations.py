"""The GPU ops with fp8 activations for fp8 weights, which a user must ask for, since they round the inputs too."""

import warnings
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from pallasite.model.errors import OptionError
from pallasite.model.formats.weight_format import FP8, WeightFormat
from pallasite.model.ops.batch import RowBatch
from pallasite.model.ops.checks.comparing import TOLERANCES, row_error
from pallasite.model.ops.checks.products import random_matrix
from pallasite.model.ops.gpu.choice import Trial, explain, failure
from pallasite.model.ops.gpu.kernel_set import KernelSet
from pallasite.model.ops.gpu.ops import GpuOps
from pallasite.model.ops.reference import Activation, Ops
from pallasite.model.ops.reference.rowwise import activate
from pallasite.pallas_kernels.triton import fp8_matmul
from pallasite.pallas_kernels.triton.fp8_rounding import LARGEST_FP8

WAY_OUT = "leave fp8_activations out"


@dataclass(frozen=True)
class Fp8ActivationOps(GpuOps):
    fp8_backends: tuple[str, ...] = ("triton",)

    def describe(self) -> str:
        return f"{super().describe()} with fp8 activations"

    def _kernels(self, backends: tuple[str, ...]) -> KernelSet:
        return super()._kernels(backends)._replace(fp8_backends=self.fp8_backends)


def with_fp8_activations(ops: Ops, formats: Collection[WeightFormat]) -> Fp8ActivationOps:
    """Ops that read the same packed matrices, once their kernel has matched the reference in each of these formats."""
    if not (isinstance(ops, GpuOps) and ops.generation.target.native_fp8 and "triton" in ops.matmul_backends):
        raise OptionError(
            "fp8_activations needs the Triton kernels on a GPU with FP8 tensor cores (Ada, Hopper or newer), "
            f"but this model runs on {ops.describe()}; {WAY_OUT}"
        )
    readable = [format for format in formats if fp8_matmul.can_read(format)]
    if not readable:
        raise OptionError(f"fp8_activations needs fp8 weights; set quantization='fp8', load an FP8 model, or {WAY_OUT}")
    fp8_ops = Fp8ActivationOps(**vars(ops))
    for format in readable:
        if (error := product_error(fp8_ops, format)) > TOLERANCES["float16"]:  # the tensor cores' sums are that short
            raise OptionError(f"the fp8 kernel disagreed with the reference (relative error {error:.2g}); {WAY_OUT}")
    can_use_mosaic = "mosaic" in ops.matmul_backends and FP8 in readable and ops.dtype != "float32"
    return _with_mosaic(fp8_ops) if can_use_mosaic else fp8_ops


def _with_mosaic(ops: Fp8ActivationOps) -> Fp8ActivationOps:
    """With Hopper's own kernel for many rows, unless that fails its check."""
    faster = replace(ops, fp8_backends=("mosaic", "triton"))
    if problem := failure(faster.with_cores(TRIAL_CORES), None, MOSAIC_TRIALS):
        warnings.warn(explain("fp8 matmul", faster.fp8_backends, problem), stacklevel=1)
        return ops
    return faster


def product_error(
    ops: Ops,
    format: WeightFormat,
    rows: int = 70,
    shape: tuple[int, int] = (200, 600),
    activation: Activation | None = None,
) -> float:
    """On inputs that e4m3 holds exactly, so that rounding them hides no fault."""
    matrix, rng = random_matrix(shape, format), np.random.default_rng(0)
    codes = rng.normal(0, 50, (rows, shape[1])).astype(jnp.float8_e4m3fn).astype(np.float32)
    codes[:, 0] = LARGEST_FP8
    x = codes * np.exp2(rng.integers(-8, 0, (rows, 1)), dtype=np.float32)
    linear = jax.jit(partial(ops.linear, activation=activation))
    got = linear(x, ops.pack(matrix), jax.device_get(RowBatch.of(rows)))
    expected = x @ np.asarray(matrix.dequantize(jnp.float32)).T
    return row_error(got, activate(expected, activation) if activation else expected)


# On so few cores these take each width of tile, a split, teams, a gate, and several tiles for a block.
TRIAL_CORES = 4
MOSAIC_TRIALS: list[Trial] = [
    partial(product_error, format=FP8, rows=128, shape=(256, 2048)),
    partial(product_error, format=FP8, rows=256, shape=(1152, 640)),
    partial(product_error, format=FP8, rows=512, shape=(512, 640), activation=Activation("silu", gated=True)),
]
