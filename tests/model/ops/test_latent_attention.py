"""Latent attention: the absorbed form against expanded heads in float64, on every back end."""

from dataclasses import replace

import numpy as np
import pytest
from builds import ONE_OF_EACH_WIDTH as BUILDS
from scipy import special

from pallasite.model.ops import gpu
from pallasite.model.ops.checks.comparing import TOLERANCES, row_error
from pallasite.model.ops.checks.latent_attention import attend_after_caching, latent_attention_error, random_inputs
from pallasite.model.ops.cpu import PlainCpuOps
from pallasite.model.ops.latent_types import LatentSpec
from pallasite.model.ops.reference import Ops

ODD = LatentSpec(heads=5, rank=41, key_size=13, rotary_size=6, value_size=19, scale=0.23, interleaved=True)
GLM = LatentSpec(heads=20, rank=512, key_size=192, rotary_size=64, value_size=256, scale=1 / 16)
EXHAUSTIVE = pytest.mark.exhaustive
# Their total seeds the inputs. With this one no latent lies on a tie, which a division and a reciprocal round apart.
RUNS = ((281, 1), (0, 1), (100, 110), (31, 2))


def expanded(spec, runs):
    inputs, up, rotation = random_inputs(spec, sum(map(sum, runs)), "bfloat16")
    turns = rotation.cos + 1j * rotation.sin

    def rotated(x):
        first, second = (x[..., 0::2], x[..., 1::2]) if spec.interleaved else np.split(x, 2, axis=-1)
        turned = (first + 1j * second) * turns[:, None]
        return np.concatenate([turned.real, turned.imag], axis=-1)

    queries = inputs.queries.reshape(len(turns), spec.heads, -1)
    heads = (inputs.latents @ up.values.astype(np.float64).T).reshape(len(turns), spec.heads, -1)
    queries = np.concatenate([queries[..., : spec.key_size], rotated(queries[..., spec.key_size :])], axis=-1)
    rotary_keys = rotated(inputs.rotary_keys[:, None]).repeat(spec.heads, axis=1)
    keys, values = np.concatenate([heads[..., : spec.key_size], rotary_keys], axis=-1), heads[..., spec.key_size :]
    start = 0
    for cached, new in runs:
        for token in range(start + cached, start + cached + new):
            weights = special.softmax(np.einsum("hd,khd->hk", queries[token], keys[start : token + 1]) * spec.scale, 1)
            yield np.einsum("hk,khd->hd", weights, values[start : token + 1]).ravel()
        start += cached + new


@pytest.mark.parametrize("interleaved", [True, pytest.param(False, marks=EXHAUSTIVE)])
def test_absorbed_reference_equals_attention_over_expanded_heads(interleaved):
    spec = replace(ODD, interleaved=interleaved)
    got = attend_after_caching(Ops(), spec, "float32", RUNS, 128)
    np.testing.assert_allclose(got, list(expanded(spec, RUNS)), atol=1e-4)


@pytest.mark.parametrize("name", BUILDS)
def test_native_kernel_equals_attention_over_expanded_heads(name):
    for spec, runs in ((ODD, RUNS), (GLM, ((130, 1), (3, 2)))):
        got = attend_after_caching(BUILDS[name], spec, "float32", runs, 128)
        np.testing.assert_allclose(got, list(expanded(spec, runs)), atol=1e-4)


@pytest.mark.parametrize(
    "cache_dtype",
    [
        pytest.param("int8", marks=pytest.mark.slow),
        pytest.param("float16", marks=EXHAUSTIVE),
        pytest.param("fp8", marks=EXHAUSTIVE),
    ],
)
def test_every_cpu_back_end_rounds_the_cache_as_the_reference_does(cache_dtype):
    expected = attend_after_caching(Ops(), ODD, cache_dtype, RUNS, 128, "float16")
    for ops in (*BUILDS.values(), PlainCpuOps()):
        assert row_error(attend_after_caching(ops, ODD, cache_dtype, RUNS, 128, "float16"), expected) < 1e-4


@pytest.mark.parametrize("cache_dtype", ["float16", pytest.param("int8", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", BUILDS)
def test_token_has_the_same_bits_decoded_or_in_any_chunk(name, cache_dtype):
    whole = attend_after_caching(BUILDS[name], ODD, cache_dtype, [(0, 300)], 300)
    for new in (1, 45):
        np.testing.assert_array_equal(
            attend_after_caching(BUILDS[name], ODD, cache_dtype, [(300 - new, new)], new), whole[-new:]
        )


@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "spec", "tokens"),
    [
        pytest.param("float32", "float32", ODD, 4, marks=pytest.mark.slow),  # contexts are split between blocks
        pytest.param("float32", "int8", ODD, 140, marks=pytest.mark.slow),  # and here they are not
        pytest.param("float32", "fp8", ODD, 4, marks=EXHAUSTIVE),
        pytest.param("bfloat16", "bfloat16", GLM, 4, marks=EXHAUSTIVE),
    ],
)
def test_triton_kernel_matches_the_reference(dtype, cache_dtype, spec, tokens):
    error = latent_attention_error(gpu.interpreted(dtype), spec, cache_dtype, ((70, 1), (31, 2)), tokens)
    assert error < TOLERANCES[dtype]
