from dataclasses import replace

import jax
import numpy as np
import pytest

from pallasite.model.ops import gpu
from pallasite.model.ops.attention_types import AttentionSpec
from pallasite.model.ops.checks.attention import attention_error, flat_batch
from pallasite.model.ops.checks.comparing import TOLERANCES
from pallasite.pallas_kernels.tiles import GENERATIONS

pytestmark = pytest.mark.usefixtures("strays")

# Sequences as (cached, new) tokens, and their bucket.
DECODES = [(63, 1), (64, 1), (0, 1), (330, 2)], 8
MIXED = [(191, 1), (0, 3), (100, 41), (64, 1), (56, 8)], 64


@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "spec", "batch"),
    [
        ("float32", "float32", AttentionSpec(6, 2, 24, 0.2), MIXED),
        ("float32", "float32", AttentionSpec(3, 3, 80, 0.1, alibi_slopes=(0.5, 0.06, 0.004)), MIXED),
        ("float32", "int8", AttentionSpec(2, 1, 96, 0.1, window=30, soft_cap=2.0), MIXED),
        ("float16", "float16", AttentionSpec(2, 1, 256, 0.06, window=100), DECODES),
        ("bfloat16", "fp8", AttentionSpec(4, 1, 128, 0.09), DECODES),
    ],
)
def test_attention_and_the_pool_match_the_reference(
    dtype: str, cache_dtype: str, spec: AttentionSpec, batch: tuple[list[tuple[int, int]], int]
) -> None:
    error = attention_error(gpu.interpreted(dtype), spec, cache_dtype, *batch, rotary=spec.alibi_slopes is None)
    assert error < TOLERANCES[dtype]


@pytest.mark.parametrize("borrows_cache", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_sinks_partial_rotary_and_borrowed_pages_match_the_reference(borrows_cache: bool) -> None:
    ops, spec = gpu.interpreted("float32"), AttentionSpec(6, 2, 24, 0.2, window=90, borrows_cache=borrows_cache)
    assert attention_error(ops, spec, "float32", *MIXED, rotary_share=0.25, with_sinks=True) < TOLERANCES["float32"]


def test_an_unsplit_decode_reads_fp8_without_the_instruction_for_it() -> None:
    ampere = GENERATIONS["ampere"]
    unsplit = tuple((backend, tile._replace(blocks=1)) for backend, tile in ampere.decode)
    ops = replace(gpu.interpreted("float32"), generation=replace(ampere, decode=unsplit))
    assert (
        attention_error(ops, AttentionSpec(2, 1, 64, 0.125), "fp8", *DECODES, with_sinks=True) < TOLERANCES["float32"]
    )


def test_the_bounds_check_notices_a_page_outside_the_pool(strays: list[tuple[int, ...]]) -> None:
    ops, spec, batch = gpu.interpreted("float32"), AttentionSpec(1, 1, 16, 1.0), flat_batch([(64, 1)], 1, 64)
    batch.page_table[0, 0] = 3
    pages, qkv = ops.new_pages(3, spec.kv_shape, "float32"), np.ones((1, 48), np.float32)
    jax.block_until_ready(jax.jit(ops.attention, static_argnums=4)(qkv, None, pages, batch, spec))
    jax.effects_barrier()
    assert set(strays) == {pages.keys.shape}
    strays.clear()
