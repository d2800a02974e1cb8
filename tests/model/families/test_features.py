"""Every feature on every family. A family in tests/fixtures/families is tried here with no more work.

The default run tries a few pairs, the slow run gives each family one feature, and the rest is exhaustive.
"""

import contextlib
import zlib
from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import pytest
import tiny
from builds import as_the_kernel_reads
from fixtures import cases
from flax import nnx
from situations import assert_drafts_were_accepted_and_rejected, preempted

from pallasite import LLM, BeamSearchParams, PallasiteError, SamplingParams
from pallasite.model.training.language_model import LanguageModel
from pallasite.model.training.ops import DifferentiableOps
from pallasite.plan.deployment import Deployment
from pallasite.plan.hardware import CARDS
from pallasite.plan.planning import make_plan
from pallasite.plan.sources import found
from pallasite.runtime.config.options import EngineOptions
from pallasite.runtime.execution import memory
from pallasite.runtime.execution.programs import geometry_of

TOLERANCE = 2e-3
CHUNK = 16
SMALL = {"max_num_batched_tokens": CHUNK, "max_num_seqs": 4, "max_model_len": 192}
SAMPLED = SamplingParams(max_tokens=40, seed=1, ignore_eos=True, logprobs=2)


class Case:
    def __init__(self, name, scratch):
        self.scratch = scratch
        self.folder = cases.write(scratch / "checkpoint", name)
        self.expected = cases.expected(name)
        self.text = {"prompt_token_ids": cases.PROMPT["prompt_token_ids"] + self.expected["new_tokens"]}

    def llm(self, **options):
        return LLM(self.folder, **SMALL | options)

    def errors(self, llm):
        """Of each token's logprob, against transformers."""
        return np.abs(llm.score(self.text)[0] - self.expected["logprobs"])


def answers(llm, prompts, params=SAMPLED):
    return llm.generate(prompts, params, use_tqdm=False)


def bits(results):
    return [(result.outputs[0].token_ids, result.outputs[0].logprobs) for result in results]


def same_bits(case):
    """Alone, in a batch that cuts the prompts into other chunks, and from the prefix cache."""
    llm, prompts = case.llm(), [tiny.random_prompt(length, seed=length) for length in (3, 70, 101, 150)]
    together = answers(llm, prompts)
    cached = answers(llm, prompts[::-1])[::-1]
    afresh = replace(SAMPLED, prompt_logprobs=0)  # a scored prompt takes nothing from the cache
    alone = [answers(llm, prompt, afresh)[0] for prompt in prompts]
    assert not any(result.num_cached_tokens for result in together + alone)
    assert cached[-1].num_cached_tokens > cases.WINDOW["sliding_window"]
    assert bits(together) == bits(cached) == bits(alone)


def preemption(case):
    roomy, params = case.llm(), replace(SAMPLED, max_tokens=130)
    pages = geometry_of(roomy._engine.model, CHUNK).peak_pages(SMALL["max_model_len"]) * 3 // 2
    # A size in bytes would not do: where states are large, half of it is more pages than the sequences need.
    with mock.patch.object(memory, "pool_size", return_value=memory.PoolSize(pages, state_slots=8)):
        crowded = case.llm()
    prompts = [tiny.random_prompt(20, seed) for seed in range(4)]
    results = answers(crowded, prompts, params)
    preempted(results)
    assert bits(results) == bits(answers(roomy, prompts, params))


def speculation(case):
    params = replace(SAMPLED, max_tokens=90, temperature=2, logit_bias=dict.fromkeys(b"ab", 60.0))
    prompts = [{"prompt_token_ids": [*b"abbabaab" * 3, *b"ab"[:seed]]} for seed in range(3)]
    drafting = case.llm(speculative_config={"method": "ngram"})
    results = [answers(drafting, prompt, params)[0] for prompt in prompts]
    assert_drafts_were_accepted_and_rejected(results)
    assert bits(results) == bits(answers(case.llm(), prompts, params))


def beams(case):
    llm, length = case.llm(), len(cases.PROMPT["prompt_token_ids"])
    [search] = llm.beam_search(cases.PROMPT, BeamSearchParams(3, 30, ignore_eos=True))
    scores = llm.score([{"prompt_token_ids": sequence.tokens} for sequence in search.sequences])
    assert [beam.cum_logprob for beam in search.sequences] == [sum(own[length - 1 :].tolist()) for own in scores]
    assert len({tuple(beam.tokens) for beam in search.sequences}) == 3


def quantized_weights(case):
    """Rounding moves a random model a long way, so plain arithmetic gets the kernels' codes, of the inputs too."""
    llm = case.llm(quantization="int4")
    expected = _logprobs_with_rounded_inputs(llm._engine.model, case.text)
    assert np.median(np.abs(llm.score(case.text)[0] - expected)) < 0.1
    assert llm._engine.model.weight_bytes < case.llm(dtype="float32")._engine.model.weight_bytes / 2


def quantized_cache(case):
    assert 0 < np.median(case.errors(case.llm(dtype="float32", kv_cache_dtype="int8"))) < 0.1


def tensor_parallel(case):
    assert case.errors(case.llm(dtype="float32", tensor_parallel_size=4)).max() < TOLERANCE


def pipeline_parallel(case):
    llm = case.llm(dtype="float32", pipeline_parallel_size=2, tensor_parallel_size=2)
    assert case.errors(llm).max() < TOLERANCE


def hidden_states(case):
    params = SamplingParams(max_tokens=0, hidden_states=[0, 1, -1])
    states = answers(case.llm(dtype="float32"), cases.PROMPT, params)[0].outputs[0].hidden_states
    projected = [states[depth] @ cases.direction(states[depth].shape[-1]) for depth in (0, 1, -1)]
    np.testing.assert_allclose(projected, case.expected["hidden_states"], rtol=1e-4, atol=TOLERANCE)


def flax_model(case):
    model = case.llm(dtype="float32").model
    np.testing.assert_allclose(_logprobs_of(model, case.text), case.expected["logprobs"], rtol=0, atol=TOLERANCE)
    tokens = np.array([cases.PROMPT["prompt_token_ids"]])
    gradients = jax.tree.leaves(nnx.jit(nnx.grad(lambda model: jax.nn.log_softmax(model(tokens)).mean()))(model))
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    assert np.mean([gradient.any() for gradient in gradients]) > 0.9  # a bias that only picks experts has none


def save(case):
    llm = case.llm(quantization="int8", tensor_parallel_size=2)
    llm.save(case.scratch / "saved")
    [scores] = LLM(case.scratch / "saved", **SMALL).score(case.text)
    np.testing.assert_array_equal(scores, case.llm(quantization="int8").score(case.text)[0])


def plan(case):
    with found(str(case.folder)) as blueprint:
        on_a_gpu = make_plan(Deployment(blueprint, CARDS["h100"], EngineOptions()), batch_size=2, context=128)
        here = Deployment(blueprint, None, EngineOptions())
        assert here.weight_bytes == case.llm()._engine.model.weight_bytes
    assert on_a_gpu["fits"] and on_a_gpu["kv_cache_bytes"] > 0


def _logprobs_of(model, text):
    tokens = np.array(text["prompt_token_ids"])
    logits = nnx.jit(lambda model: model(tokens[None]))(model)[0]
    return jax.nn.log_softmax(logits)[np.arange(len(tokens) - 1), tokens[1:]]


def _logprobs_with_rounded_inputs(loaded, text):
    def rounded(x, matrix):
        return jax.pure_callback(lambda x: as_the_kernel_reads(np.asarray(x), loaded.ops, matrix.format.name), x, x)

    class RoundingOps(DifferentiableOps):
        def _product(self, x, matrix):
            return super()._product(rounded(x, matrix), matrix)

        def grouped_linear(self, x, matrices, batch):
            return super().grouped_linear(rounded(x, matrices), matrices, batch)

    model = LanguageModel(loaded.config, {name: loaded.plain(name) for name in loaded.names})
    with mock.patch("pallasite.model.training.language_model.DifferentiableOps", RoundingOps):
        return _logprobs_of(model, text)


# Each feature, and the family that tries it in the default run, if any.
FEATURES = {
    same_bits: "gpt_oss",
    preemption: None,
    speculation: None,
    beams: None,
    quantized_weights: None,
    quantized_cache: "gemma4_experts",
    tensor_parallel: None,
    pipeline_parallel: "gemma4",
    hidden_states: None,
    flax_model: None,
    save: None,
    plan: "gemma4",
}


def pairs():
    for name in cases.FAMILIES:
        drawn = list(FEATURES)[zlib.crc32(name.encode()) % len(FEATURES)]
        for feature, usual in FEATURES.items():
            tier = pytest.mark.slow if feature is drawn else pytest.mark.exhaustive
            yield pytest.param(name, feature, id=f"{name}-{feature.__name__}", marks=() if name == usual else tier)


@pytest.mark.parametrize(("name", "feature"), list(pairs()))
def test_feature_works_or_is_refused_by_name(name, feature, tmp_path):
    refusal = cases.REFUSED.get(name, {}).get(feature.__name__)
    with pytest.raises(PallasiteError, match=refusal) if refusal else contextlib.nullcontext():
        feature(Case(name, tmp_path))
