"""Gradients through a frozen base, by each of the backward pass's ways, against the same weights in float32."""

import jax
import numpy as np
import pytest
from fixtures import adapters, cases
from jax.flatten_util import ravel_pytree

from pallasite import LLM, OptionError
from pallasite.model.training import frozen, lora_model

TOKENS = np.array([adapters.TOKENS[:24], adapters.TOKENS[24:48]])


def random_adapter(model, *target_modules):
    random = np.random.RandomState(0)
    adapter = model.new_adapter(rank=2, target_modules=target_modules)
    return jax.tree.map(lambda array: random.normal(0, 0.03, array.shape).astype(np.float32), adapter)


def gradient_of(llm, *target_modules):
    model = llm.lora_model()
    gradient = jax.grad(lambda adapter: model.logprobs(adapter, TOKENS).sum())(random_adapter(model, *target_modules))
    return np.asarray(ravel_pytree(gradient)[0])


def distance(gradient, exact):
    return np.linalg.norm(gradient - exact) / np.linalg.norm(exact)


@pytest.mark.slow
def test_a_new_adapter_gives_the_engines_logprobs_where_the_mask_asks(llm):
    model = llm.lora_model()
    mask = TOKENS % 3 > 0
    scores = np.pad(llm.score([{"prompt_token_ids": row} for row in TOKENS.tolist()]), [(0, 0), (1, 0)])
    np.testing.assert_allclose(model.logprobs(model.new_adapter(), TOKENS, mask), scores * mask, rtol=0, atol=5e-3)


@pytest.mark.slow
def test_the_backward_pass_in_int8_stays_close_to_the_exact_gradient(llm, tiny_folder):
    assert 0 < distance(gradient_of(llm), gradient_of(LLM(tiny_folder, dtype="float32"))) < 0.03


@pytest.mark.parametrize(
    ("case", "kernels"),
    [
        pytest.param("qwen3_moe", "auto", marks=pytest.mark.slow),
        pytest.param("llama3", "auto", marks=pytest.mark.exhaustive),
        pytest.param("qwen3_moe", "xla", marks=pytest.mark.exhaustive),
    ],
)
def test_a_large_quantized_base_is_expanded_in_blocks_and_recomputed(case, kernels, tmp_path, monkeypatch):
    quantized = LLM(cases.write(tmp_path / "base", case), quantization="fp8", kernels=kernels, max_model_len=64)
    quantized.export(tmp_path / "floats")
    exact = gradient_of(LLM(tmp_path / "floats", kernels="xla", max_model_len=64))
    monkeypatch.setattr(lora_model, "SMALL_MODEL_WEIGHTS", 0)
    monkeypatch.setattr(lora_model, "KEPT_PRODUCT_BYTES", 0)
    monkeypatch.setattr(frozen, "EXPANDED_WEIGHTS", 2000)
    assert distance(gradient_of(quantized), exact) < (1e-4 if kernels == "xla" else 0.02)  # the head's is in int8


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=pytest.mark.slow if case == "gemma2" else pytest.mark.exhaustive)
        for case in cases.FAMILIES
    ],
)
def test_every_family_has_the_engines_logprobs_and_their_slope(case, tmp_path):
    model = LLM(cases.write(tmp_path, case), dtype="float32", max_model_len=128).lora_model()
    adapter, tokens = model.new_adapter(rank=2), np.array([adapters.TOKENS])
    logprobs, to_gradient = jax.vjp(lambda adapter: model.logprobs(adapter, tokens), adapter)
    np.testing.assert_allclose(logprobs[0, 1:], cases.expected(case)["logprobs"][: tokens.size - 1], rtol=0, atol=2e-3)
    [gradient] = to_gradient(np.ones(tokens.shape, np.float32))
    squared_norm = float(np.square(ravel_pytree(gradient)[0]).sum())
    rise = 0.05
    stepped = jax.tree.map(lambda array, slope: array + rise / squared_norm * slope, adapter, gradient)
    assert float((model.logprobs(stepped, tokens) - logprobs).sum()) == pytest.approx(rise, rel=0.05)


@pytest.mark.parametrize(
    ("token_ids", "message"),
    [
        ([1, 2], "integers as"),
        ([[1], [2, 3]], "differ in length"),
        ([[1, -100]], "from 0 to 269"),
        ([[1] * 641], "640"),
    ],
)
def test_bad_token_ids_are_refused(llm, token_ids, message):
    model = llm.lora_model()
    with pytest.raises(OptionError, match=message):
        model.logprobs(model.new_adapter(), token_ids)
