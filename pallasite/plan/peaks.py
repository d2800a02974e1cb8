"""Measuring what this machine's device can do. Each peak is the best of several tries."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallasite.model.checkpoints.kept_formats import KeptFormats, Run, random_codes
from pallasite.model.formats.matrix import AnyMatrix, Matrix
from pallasite.model.formats.quantize import quantize
from pallasite.model.formats.weight_format import FLOAT32, FORMATS, WeightFormat
from pallasite.model.ops.batch import RowBatch
from pallasite.model.ops.choice import Types, choose_ops
from pallasite.model.ops.reference import Ops
from pallasite.plan.footprint import Footprint
from pallasite.plan.hardware import Card
from pallasite.plan.roofline import Peaks
from pallasite.runtime.execution import memory

STREAMED_BYTES = 1 << 30  # several times a large processor's caches
TRIES = 8


def peaks_of(device: Any, model: Footprint) -> Peaks:
    """In this model's number types: from the table for a card, and measured for a JAX device."""
    activations, weight_format = model.ops.dtype, FORMATS[model.formats.quantization or model.formats.dtype]
    if isinstance(model.formats, KeptFormats):
        weight_format = model.formats.commonest
    if isinstance(device, Card):
        return device.peaks(activations)
    if device.platform == "cpu":
        flops = max(_cpu_flops(format) for format in {FLOAT32, weight_format})
        return Peaks(cpu_bandwidth(), flops, "measured")
    return Peaks(_accelerator_bandwidth(device), _accelerator_flops(device, activations), "measured")


@functools.cache
def cpu_bandwidth() -> float:
    stream, num_bytes = cpu_stream()
    return num_bytes / _least_seconds(stream)


def cpu_stream() -> tuple[Callable[[], Any], int]:
    """A call that only reads memory, and how many bytes. XLA's own ops understate a CPU, so it is a native product."""
    weights = _noise(4096, 4096)
    count = max(1, min(STREAMED_BYTES, memory.free_host_bytes() // 4) // weights.nbytes)
    ops = _cpu_ops()
    return _products(ops, 1, [ops.pack(Matrix.of(weights.copy())) for _ in range(count)]), count * weights.nbytes


@functools.cache
def _cpu_flops(format: WeightFormat) -> float:
    """Integer weights have a higher peak, on processors with instructions for them."""
    ops, weights, rows, count = _cpu_ops(), _noise(2048, 1024), 256, 8
    if format.name in FORMATS:
        matrix = quantize(Matrix.of(weights), format)
    else:
        matrix = random_codes((Run(format, len(weights)),), weights.shape)
    products = _products(ops, rows, [ops.pack(matrix) for _ in range(count)])
    return 2 * rows * weights.size * count / _least_seconds(products)


def _cpu_ops() -> Ops:
    """With the default types, under which the kernels may round a product's inputs."""
    return choose_ops(jax.local_devices(backend="cpu")[0], "auto", Types("bfloat16", "float32", "float16"), (), ())[0]


def _products(ops: Ops, rows: int, matrices: list[AnyMatrix]) -> Callable[[], Any]:
    x, batch = jnp.asarray(_noise(rows, matrices[0].shape[1])), RowBatch.of(rows)
    products = jax.jit(lambda x, matrices: [ops.linear(x, matrix, batch) for matrix in matrices])
    return lambda: products(x, matrices)


def _accelerator_bandwidth(device: Any, calls: int = 8) -> float:
    array, total = jnp.ones((STREAMED_BYTES // 4 // 4096, 4096), jnp.float32, device=device), jax.jit(jnp.sum)
    return calls * array.nbytes / _least_seconds(lambda: [total(array) for _ in range(calls)])


def _accelerator_flops(device: Any, dtype: str, size: int = 8192) -> float:
    square = jax.device_put(_noise(size, size).astype(dtype), device)  # tensor cores run faster on zeros
    product = jax.jit(functools.partial(jnp.dot, precision="highest" if dtype == "float32" else None))
    return 2 * size**3 / _least_seconds(lambda: product(square, square))


def _noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).random(shape, np.float32) - 0.5


def _least_seconds(run: Callable[[], Any]) -> float:
    times = []
    for _ in range(TRIES):
        start = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - start)
    return min(times)
