"""Latent attention on the builds that multiply 16-bit integers, against the reference with an exact cache."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import tiny
from builds import EVERY_BUILD, INTEGER_CACHE_WIDTHS, allowed_to_round
from fixtures import cases

from pallasite import LLM, SamplingParams
from pallasite.llm import engine_of
from pallasite.model.layers.cache import PagedLatents
from pallasite.model.ops.checks.attention import flat_batch
from pallasite.model.ops.checks.comparing import row_error
from pallasite.model.ops.checks.latent_attention import attend_after_caching, random_inputs
from pallasite.model.ops.latent_types import LatentSpec
from pallasite.model.ops.reference import Ops

ODD = LatentSpec(heads=5, rank=41, key_size=13, rotary_size=6, value_size=19, scale=0.23, interleaved=True)
WIDE = replace(ODD, rank=512, rotary_size=64, scale=0.1)
RUNS = ((281, 1), (0, 1), (100, 110), (31, 2))
LENGTH = 300

pytestmark = pytest.mark.parametrize("name", INTEGER_CACHE_WIDTHS)


def attend_in_one_chunk(ops, cache_dtype, change):
    inputs, up, rotation = random_inputs(WIDE, LENGTH, "bfloat16")
    change(inputs)
    batch = flat_batch([(0, LENGTH)], LENGTH, ops.page_size)
    pages = PagedLatents(WIDE.shape).new_pages(ops, int(batch.page_table.max()) + 1, cache_dtype)
    attended, _ = jax.jit(ops.latent_attention, static_argnums=5)(inputs, up, rotation, pages, batch, WIDE)
    return np.asarray(attended)


def all_alike(inputs):
    """Equal weights on equal codes make the largest sums of values."""
    inputs.queries[:], inputs.latents[:] = 0, np.eye(1, WIDE.rank)


def parallel_to_the_queries(inputs):
    """These make the largest products of keys."""
    inputs.queries[:], inputs.rotary_keys[:] = 0.2, 1


def peaked(inputs):
    inputs.queries[:] *= 5


def with_an_outlier(inputs):
    inputs.latents[:, 7] += 30


def tiny_and_huge(inputs):
    inputs.latents[:150] *= 1e-8
    inputs.latents[150:] *= 1e8
    inputs.queries[:] *= 1e-8


def zeros_among_them(inputs):
    inputs.latents[1::3], inputs.rotary_keys[::2], inputs.queries[::5] = 0, 0, 0


@pytest.mark.parametrize("spec", [ODD, WIDE], ids=["odd", "wide"])
def test_integers_are_finer_than_float16(name, spec):
    exact = attend_after_caching(Ops(), spec, "float32", RUNS, 128)
    integers, halves = (
        row_error(attend_after_caching(EVERY_BUILD[name], spec, cache, RUNS, 128), exact)
        for cache in ("scaled_int16", "float16")
    )
    assert integers < halves


@pytest.mark.parametrize(
    "change", [all_alike, parallel_to_the_queries, peaked, with_an_outlier, tiny_and_huge, zeros_among_them]
)
def test_they_neither_overflow_nor_lose_a_row(name, change):
    exact = attend_in_one_chunk(Ops(), "float32", change)
    assert row_error(attend_in_one_chunk(EVERY_BUILD[name], "scaled_int16", change), exact) < 2**-9


@pytest.mark.parametrize("part", ["latents", "rotary_keys"])
@pytest.mark.parametrize("wrong", [np.nan, np.inf])
def test_what_is_not_finite_shows_in_every_row_that_sees_it(name, part, wrong):
    def spoil(inputs):
        getattr(inputs, part)[200, 3] = wrong

    attended = attend_in_one_chunk(EVERY_BUILD[name], "scaled_int16", spoil)
    assert np.isnan(attended[200:]).all()
    assert np.isfinite(attended[:190]).all()  # the rows between may share a tile with one that sees it


def test_an_int8_cache_is_multiplied_in_integers_only_where_rounding_is_allowed(name):
    rounded, unrounded = (
        attend_after_caching(ops, WIDE, "int8", RUNS, 128) for ops in (allowed_to_round(name), EVERY_BUILD[name])
    )
    assert 0 < row_error(rounded, unrounded) < 2**-11


@pytest.mark.parametrize("cache_dtype", ["scaled_int16", "int8"])
def test_a_token_has_the_same_bits_decoded_or_in_any_chunk(name, cache_dtype):
    def last_rows(count):
        return attend_after_caching(allowed_to_round(name), ODD, cache_dtype, [(LENGTH - count, count)], count)

    whole = last_rows(LENGTH)
    for count in (1, 45):
        np.testing.assert_array_equal(last_rows(count), whole[-count:])


@pytest.mark.slow
def test_the_engine_keeps_latents_in_integers_and_scores_as_it_decodes(name, tmp_path):
    folder, prompt = cases.write(tmp_path, "glm4_moe_lite"), tiny.random_prompt(40, seed=0)
    llm, exact = LLM(folder, kernels=name), LLM(folder, kernels=name, dtype="float32")
    assert [engine_of(each).model.cache_dtype for each in (llm, exact)] == ["scaled_int16", "float32"]

    [reply] = llm.generate(prompt, SamplingParams(max_tokens=20, seed=0, logprobs=0, ignore_eos=True))[0].outputs
    decoded = [logprobs[token].logprob for token, logprobs in zip(reply.token_ids, reply.logprobs, strict=True)]
    whole = {"prompt_token_ids": prompt["prompt_token_ids"] + reply.token_ids}
    assert llm.score(whole)[0][-20:].tolist() == decoded
    assert np.abs(exact.score(whole)[0][-20:] - decoded).mean() < 0.002
