"""Every kernel against the reference, over awkward shapes, as jobs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from workers import Job

from pallasite.model.formats.catalog import format_named
from pallasite.model.formats.weight_format import FORMATS, WeightFormat
from pallasite.model.ops.attention_types import AttentionSpec
from pallasite.model.ops.batch import RowBatch
from pallasite.model.ops.checks.attention import attention_error, flat_batch
from pallasite.model.ops.checks.comparing import TOLERANCES, row_error
from pallasite.model.ops.checks.products import experts_error, linear_error, random_matrix
from pallasite.model.ops.checks.rowwise import norm_error
from pallasite.model.ops.gpu import GpuOps
from pallasite.model.ops.gpu.fp8_activations import Fp8ActivationOps, product_error
from pallasite.model.ops.reference import Activation, Ops

SPECS = {
    "llama": AttentionSpec(8, 2, 128, 0.09),
    "three to a group": AttentionSpec(15, 5, 64, 0.125),
    "window and cap": AttentionSpec(4, 2, 256, 0.06, window=100, soft_cap=2.0),
    "alibi": AttentionSpec(3, 3, 80, 0.11, alibi_slopes=(0.5, 0.06, 0.004)),
    "head 96": AttentionSpec(4, 4, 96, 0.1, window=64),
}
BATCHES = {1: [(2500, 1)], 16: [(63, 1), (64, 1), (0, 3), (700, 5)], 256: [(300, 1), (0, 70), (127, 1), (190, 131)]}


def kernel_jobs(ops: GpuOps) -> Iterator[Job]:
    def job(name: str, error: Callable[..., float], *arguments: Any) -> Job:
        return f"kernel {ops.dtype} {name}", partial(_within_tolerance, error, ops, *arguments)

    quantized = [format for format in FORMATS.values() if format.is_quantized]
    of_files = map(format_named, ("q4_k", "q6_k", "q8_0", "int4_g128_float16_zeros", "fp8_g128", "nf4"))
    for format in (FORMATS[ops.dtype], *quantized, *of_files):
        for rows, shape, activation in [
            (1, (512, 4096), None),
            (4, (1024, 1024), Activation("silu", True)),
            (32, (512, 1024), Activation("gelu_tanh", False)),
            (16, (1001, 72), None),
            (256, (512, 1024), Activation("silu", True)),
            (2048, (200, 960), None),
        ]:
            yield job(f"linear {format} {rows}x{shape}", linear_error, format, rows, shape, activation, rows > 1)
        yield job(f"overlap {format}", _overlap_error, format)
        yield job(f"experts {format}", experts_error, format, [3, 0, 70, 1], (200, 576))
    if ops.generation.target.native_fp8:
        for rows, shape in [(70, (200, 600)), (256, (4096, 4096)), (4096, (6144, 1024))]:
            yield job(f"fp8 activations {rows}x{shape}", _fp8_activations_error, rows, shape)
    yield job("norm", norm_error, 4096)
    yield job("layer norm", norm_error, 768, True)
    for name, spec in SPECS.items():
        for tokens, runs in BATCHES.items():
            yield job(f"attention {name} {tokens}", attention_error, spec, ops.dtype, runs, tokens)
    for cache_dtype in ("int8", "fp8"):
        for tokens, runs in BATCHES.items():
            yield job(f"attention {cache_dtype} {tokens}", attention_error, SPECS["llama"], cache_dtype, runs, tokens)
    for cache_dtype, gibibytes in ((ops.dtype, 3), ("int8", 2), ("int8", 5)):
        yield job(f"last pages of {gibibytes} GiB of {cache_dtype} keys", _far_pages_error, cache_dtype, gibibytes)


def _fp8_activations_error(ops: GpuOps, rows: int, shape: tuple[int, int]) -> float:
    fp8_ops = Fp8ActivationOps(**vars(ops), fp8_backends=ops.matmul_backends)
    return product_error(fp8_ops, FORMATS["fp8"], rows, shape)


def _far_pages_error(ops: GpuOps, cache_dtype: str, gibibytes: int) -> float:
    """Offsets that overflow would read and write other pages than they do at the start of the same pool."""
    spec, near = SPECS["llama"], flat_batch([(0, 1), (0, 130)], 256, ops.page_size)
    count = (gibibytes << 30) // ops.new_pages(1, spec.kv_shape, cache_dtype).keys.nbytes
    far_pages = jnp.where(near.token_pages < 0, -1, count - near.token_pages)
    far = near._replace(token_pages=far_pages, page_table=count - jnp.maximum(near.page_table, 1))
    qkv = np.random.default_rng(0).standard_normal((256, 12 * 128), np.float32)
    attention = jax.jit(ops.attention, static_argnums=4, donate_argnums=2)
    expected, pages = attention(qkv, None, ops.new_pages(count, spec.kv_shape, cache_dtype), near, spec)
    got, pages = attention(qkv, None, pages, far, spec)
    values = jax.jit(lambda values: (values[1], values[-1]))(pages.values)
    return max(row_error(np.asarray(got)[:131], np.asarray(expected)[:131]), row_error(*values))


def _overlap_error(ops: GpuOps, format: WeightFormat) -> float:
    """A long chain, against the same kernels run strictly in turn: one that starts early must not read early."""
    serial = replace(ops, generation=replace(ops.generation, target=ops.generation.target._replace(overlap=False)))
    matrix, live = ops.pack(random_matrix((2048, 2048), format)), RowBatch.of(1)

    @partial(jax.jit, static_argnums=0)
    def chain(ops: Ops, x: jax.Array, matrix: Any) -> jax.Array:
        update = x
        for _ in range(16):
            x, normed = ops.add_norm(x, update, scale, None, 1e-5, False, live)
            update = ops.linear_parts(normed, matrix, live)
        return x

    scale, *inputs = np.random.default_rng(0).standard_normal((21, 2048), np.float32)
    return max(row_error(chain(ops, x[None], matrix), chain(serial, x[None], matrix)) for x in inputs)


def _within_tolerance(error: Callable[..., float], ops: Ops, *arguments: Any) -> float:
    if (found := error(ops, *arguments)) > TOLERANCES[ops.dtype]:
        raise AssertionError(f"a row is off by {found:.2g} of its size")
    return found
