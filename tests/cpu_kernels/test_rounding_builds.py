"""Through the engine, on a model wide enough for the builds that multiply in 16 bits to round."""

import numpy as np
import pytest
import tiny
from builds import FIXED_POINT_BUILDS, INTEGER_CACHE_BUILDS, ROUNDING_BUILDS

from pallasite import LLM, SamplingParams
from pallasite.llm import engine_of
from pallasite.model.checkpoints import loading

WIDE = {
    "hidden_size": 544,
    "intermediate_size": 288,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
}
PROMPTS = [tiny.random_prompt(length, seed=length) for length in (300, 33, 5)]

pytestmark = pytest.mark.parametrize("build", sorted({*ROUNDING_BUILDS, *FIXED_POINT_BUILDS}))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_llama(tmp_path_factory.mktemp("wide"), **WIDE)


def test_a_decoded_token_has_the_bits_that_it_has_in_any_chunk_of_a_prompt(folder, build):
    llm = LLM(folder, kernels=build, max_num_batched_tokens=16, enable_prefix_caching=False)
    results = llm.generate(PROMPTS, SamplingParams(max_tokens=40, seed=0, logprobs=0, ignore_eos=True))
    in_one_chunk = LLM(folder, kernels=build)
    for result in results:
        [reply] = result.outputs
        [scores] = in_one_chunk.score({"prompt_token_ids": result.prompt_token_ids + reply.token_ids})
        decoded = [logprobs[token].logprob for token, logprobs in zip(reply.token_ids, reply.logprobs, strict=True)]
        assert scores[-40:].tolist() == decoded


def test_rounding_costs_little_and_float32_has_none(folder, build, monkeypatch):
    def error(kernels=build, **options):
        return np.abs(LLM(folder, kernels=kernels, **options).score(PROMPTS[0])[0] - exact).mean()

    [exact] = LLM(folder, kernels="xla", dtype="float32").score(PROMPTS[0])
    assert error(dtype="float32") < 1e-4 < error() < (0.02 if build in ROUNDING_BUILDS else 0.002)
    monkeypatch.setattr(loading, "choose_cache", lambda *_: "float16")
    assert error() > 1.2 * error(kernels="portable")  # which rounds only that cache


def test_the_cache_has_the_type_that_the_build_multiplies(folder, tmp_path, build):
    def cache_dtype(folder, **options):
        return engine_of(LLM(folder, kernels=build, **options)).model.cache_dtype

    expected = dict.fromkeys(INTEGER_CACHE_BUILDS, "int16") | dict.fromkeys(ROUNDING_BUILDS, "bfloat16")
    assert cache_dtype(folder) == expected[build]
    assert cache_dtype(folder, dtype="float16") == "int16"
    assert cache_dtype(folder, dtype="float32") == "float32"
    assert cache_dtype(tiny.write_llama(tmp_path, **WIDE | {"head_dim": 72})) == "float16"
