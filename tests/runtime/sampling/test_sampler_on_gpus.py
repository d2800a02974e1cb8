"""The unbranched sampler that GPUs use, against a sort and against the general sampler, and the choice of one."""

from unittest import mock

import jax
import numpy as np
import pytest

from pallasite import LLM, SamplingParams
from pallasite.runtime.cache.geometry import CacheGeometry
from pallasite.runtime.config.sampling_params import NEUTRAL
from pallasite.runtime.execution.programs import Programs
from pallasite.runtime.execution.slots import blank_slot
from pallasite.runtime.sampling import sampler
from pallasite.runtime.sampling.draw import gumbel_noise
from pallasite.runtime.sampling.rows import SamplerLevel

ROWS, VOCAB, SAMPLABLE = 600, 90, 80


def sorted_choice(logits, noise, temperature, min_p, top_k, top_p):
    if not temperature:
        return logits.argmax()
    weights = np.exp((logits.astype(np.float64) - logits.max()) / temperature)
    kept = weights >= min_p
    if top_k:
        kept &= logits >= np.sort(logits)[::-1][:top_k][-1]
    ahead = np.array([weights[kept & (logits > own)].sum() for own in logits])
    kept &= (ahead == 0) | (ahead < top_p * weights[kept].sum()) | (top_p == 1)
    return np.where(kept, (logits - logits.max()) / temperature + noise, -np.inf).argmax()


@pytest.mark.parametrize("filtered", [False, True])
def test_the_unbranched_sampler_chooses_what_a_sort_and_the_general_sampler_do(filtered):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (ROWS, VOCAB)).astype(np.float32)
    logits[::3] = logits[::3].round()  # ties
    logits[-1, 5] = np.nan
    blank = jax.tree.map(lambda row: np.stack([row] * ROWS), blank_slot(4, CacheGeometry(4, (None,), 4)))
    settings = blank.sampler_rows._replace(
        key=rng.integers(0, 2**32, (ROWS, 2), np.uint32),
        temperature=rng.choice(np.float32([0, 1e-30, 0.7, 1, 5]), ROWS),
        min_p=rng.choice(np.float32([0, 0, 0.1, 1]), ROWS),
        top_k=rng.choice(np.int32([0, 1, 2, 7, 85, 2**31 - 1] if filtered else [0]), ROWS),
        top_p=rng.choice(np.float32([0, 0.31, 0.93, 1] if filtered else [1]), ROWS),
        repetition_penalty=np.ones(ROWS, np.float32),
        logprobs=np.full(ROWS, -1, np.int32),
    )
    positions = np.ones(ROWS, np.int32)
    batch = sampler.SamplerInput(logits, np.arange(ROWS), positions, np.ones(ROWS, bool))
    got = jax.jit(sampler.sample_unbranched, static_argnums=(2, 3))(batch, settings, SAMPLABLE, filtered)
    noise = np.asarray(jax.jit(gumbel_noise, static_argnums=2)(settings.key, positions, SAMPLABLE))
    rows = zip(logits[:-1, :SAMPLABLE], noise, *settings[1:5], strict=False)
    np.testing.assert_array_equal(got[:, 0], [*(sorted_choice(*row) for row in rows), -1])
    general = jax.jit(sampler.sample, static_argnums=3)
    np.testing.assert_array_equal(got, general(batch, settings, blank.token_ids, SAMPLABLE))


@pytest.mark.parametrize(
    ("settings", "level"),
    [
        ({"min_p": 0.1, "top_k": -1}, SamplerLevel.PLAIN),
        ({"temperature": 0, "top_p": 0.5}, SamplerLevel.PLAIN),
        ({"top_k": 5}, SamplerLevel.FILTERED),
        ({"top_p": 0}, SamplerLevel.FILTERED),
        ({"logprobs": 0}, SamplerLevel.FULL),
        ({"prompt_logprobs": 0}, SamplerLevel.FULL),
        ({"logit_bias": {1: 2}}, SamplerLevel.FULL),
        ({"min_tokens": 1}, SamplerLevel.FULL),
        ({"presence_penalty": -1}, SamplerLevel.FULL),
        ({"frequency_penalty": 1}, SamplerLevel.FULL),
        ({"repetition_penalty": 0.5}, SamplerLevel.FULL),
    ],
)
def test_a_request_gets_a_sampler_that_has_all_it_asks_for(settings, level):
    assert SamplerLevel.of(SamplingParams(**NEUTRAL | settings)) == level


@pytest.fixture
def llm_with_gpu_steps(tiny_folder, monkeypatch):
    """It runs on the CPU kernels, but its steps are put together as they are for a GPU."""
    build = Programs.__init__

    def build_for_a_gpu(*arguments, **keywords):
        with mock.patch.object(jax.Device, "platform", "gpu"):
            build(*arguments, **keywords)

    monkeypatch.setattr(Programs, "__init__", build_for_a_gpu)
    return LLM(tiny_folder, max_num_batched_tokens=4, max_num_seqs=4)


@pytest.fixture
def traced_samplers(monkeypatch):
    """The samplers that are built into programs, in order."""
    traced, unbranched, general = [], sampler.sample_unbranched, sampler.sample

    def traced_unbranched(batch, rows, num_known_ids, filtered):
        traced.append("filtered" if filtered else "plain")
        return unbranched(batch, rows, num_known_ids, filtered)

    def traced_general(*arguments, **keywords):
        traced.append("general")
        return general(*arguments, **keywords)

    monkeypatch.setattr(sampler, "sample_unbranched", traced_unbranched)
    monkeypatch.setattr(sampler, "sample", traced_general)
    return traced


def test_a_gpu_step_runs_the_simplest_sampler_that_serves_its_whole_batch(llm, llm_with_gpu_steps, traced_samplers):
    def tokens(llm, batch):
        params = [SamplingParams(max_tokens=8, seed=1, ignore_eos=True, **settings) for settings in batch]
        results = llm.generate([{"prompt_token_ids": [7]}] * len(batch), params)
        return [result.outputs[0].token_ids for result in results]

    plain, filtered, biased = {}, {"top_k": 2}, {"logit_bias": {5: 100}}
    batches = {"plain": [plain, plain], "filtered": [plain, filtered, plain], "general": [plain, biased, filtered]}
    for name, batch in batches.items():
        expected = tokens(llm, batch)
        traced_samplers.clear()
        assert tokens(llm_with_gpu_steps, batch) == expected
        assert traced_samplers == [name]
    assert len({tuple(own) for own in expected}) == 3  # so a setting that is ignored shows in the tokens
