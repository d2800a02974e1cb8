"""The unbranched sampler that GPUs use, against a sort and against the general sampler, and the choice of one."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
from sorting import sorted_choice

from pallasite import LLM, SamplingParams
from pallasite.model.ops.reference import Ops
from pallasite.model.ops.reference.draw import gumbel_noise
from pallasite.runtime.cache.geometry import CacheGeometry
from pallasite.runtime.config.sampling_params import NEUTRAL
from pallasite.runtime.execution.programs import Programs
from pallasite.runtime.execution.slots import blank_slot
from pallasite.runtime.features.grammars.masks import GRAMMAR
from pallasite.runtime.requests.admission import Admission
from pallasite.runtime.sampling import sampler
from pallasite.runtime.sampling.likeliest import likeliest_ids
from pallasite.runtime.sampling.results import read_results
from pallasite.runtime.sampling.rows import SamplerLevel, sampler_row

ROWS, VOCAB, SAMPLABLE = 600, 90, 80

unbranched = jax.jit(partial(sampler.sample_unbranched, Ops()), static_argnums=(3, 4))
general = jax.jit(partial(sampler.sample, Ops()), static_argnums=3)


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
    level = SamplerLevel.FULL if filtered else SamplerLevel.PLAIN
    got = unbranched(batch, settings, blank.token_ids, SAMPLABLE, level)
    noise = np.asarray(jax.jit(gumbel_noise, static_argnums=2)(settings.key, positions, SAMPLABLE))
    rows = zip(logits[:-1, :SAMPLABLE], noise, *settings[1:5], strict=False)
    np.testing.assert_array_equal(got[:, 0], [*(sorted_choice(*row) for row in rows), -1])
    np.testing.assert_array_equal(got, general(batch, settings, blank.token_ids, SAMPLABLE))


@pytest.mark.parametrize("level", [SamplerLevel.REPORTING, SamplerLevel.FULL])
def test_masks_biases_penalties_and_logprobs_come_out_as_in_the_general_sampler(level):
    rng, length = np.random.default_rng(1), 40
    choices = {"temperature": [0, 0.7], "logprobs": [None, 0, 20], "logit_bias": [None, {3: 4, 9: -100}]}
    choices |= {"min_tokens": [0, 15], "seed": [1, 2, 3]}
    if level == SamplerLevel.FULL:
        choices |= {"top_k": [0, 5], "presence_penalty": [0, 1.5], "frequency_penalty": [0, -0.4]}
        choices |= {"repetition_penalty": [1, 1.7]}
    settings = [{name: values[rng.integers(len(values))] for name, values in choices.items()} for _ in range(200)]
    params = [SamplingParams(**NEUTRAL | own, max_tokens=20, prompt_logprobs=20) for own in settings]
    rows = jax.tree.map(lambda *row: np.stack(row), *(sampler_row(own, 0, 10, range(20)) for own in params))
    logits = rng.normal(0, 2, (len(params), VOCAB)).astype(np.float32)
    logits[::3] = logits[::3].round()
    slots, positions = np.arange(len(params)), rng.integers(0, length - 1, len(params))
    masks = rng.integers(0, 2**32, (len(params), 3), np.uint32)
    batch = sampler.SamplerInput(logits, slots, positions, np.ones(len(params), bool), masks)
    token_ids = rng.integers(0, SAMPLABLE, (len(params), length))

    got = read_results(np.asarray(unbranched(batch, rows, token_ids, SAMPLABLE, level)).tobytes())

    expected = read_results(np.asarray(general(batch, rows, token_ids, SAMPLABLE)).tobytes())
    for own, wanted, position, token in zip(params, expected, positions, got, strict=True):
        assert token.id == wanted.id
        assert bool(token.rank) == (position < 9 or own.logprobs is not None)
        if token.rank:
            assert token.rank == wanted.rank and token.logprob == pytest.approx(wanted.logprob, abs=1e-6)
            np.testing.assert_allclose(token.top, wanted.top, rtol=0, atol=1e-6)


@pytest.mark.parametrize("num_ids", [20, 641, 11_003])  # with no level of blocks, one and two
def test_the_likeliest_ids_are_the_first_of_a_stable_sort(num_ids):
    scores = np.random.default_rng(0).normal(0, 2, (6, num_ids)).astype(np.float32)
    scores[1], scores[2], scores[3] = scores[1].round(), np.sort(scores[2]), 0
    scores[4, :-3] = -np.inf
    got = jax.jit(likeliest_ids, static_argnums=1)(scores, 20)
    np.testing.assert_array_equal(got, np.argsort(-scores, kind="stable")[:, :20])


@pytest.mark.parametrize(
    ("settings", "level"),
    [
        ({"min_p": 0.1, "top_k": -1}, SamplerLevel.PLAIN),
        ({"temperature": 0, "top_p": 0.5}, SamplerLevel.PLAIN),
        ({"logprobs": 0}, SamplerLevel.REPORTING),
        ({"prompt_logprobs": 0}, SamplerLevel.REPORTING),
        ({"logit_bias": {1: 2}}, SamplerLevel.REPORTING),
        ({"min_tokens": 1}, SamplerLevel.REPORTING),
        ({"top_k": 5, "logprobs": 0}, SamplerLevel.FULL),
        ({"top_p": 0}, SamplerLevel.FULL),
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
def traced_levels(monkeypatch):
    """Of the unbranched samplers that are built into programs, in order."""
    traced, sample = [], sampler.sample_unbranched

    def traced_sample(*arguments):
        traced.append(arguments[-1])
        return sample(*arguments)

    monkeypatch.setattr(sampler, "sample_unbranched", traced_sample)
    return traced


def tokens(llm, batch):
    params = [SamplingParams(max_tokens=8, seed=1, ignore_eos=True, **settings) for settings in batch]
    results = llm.generate([{"prompt_token_ids": [7]}] * len(batch), params)
    return [result.outputs[0].token_ids for result in results]


def test_a_gpu_step_runs_the_simplest_sampler_that_serves_its_whole_batch(llm, llm_with_gpu_steps, traced_levels):
    plain, filtered, masked = {}, {"top_k": 2}, {"allowed_token_ids": [5, 6]}
    batches = {
        SamplerLevel.PLAIN: [plain, plain],
        SamplerLevel.REPORTING: [plain, masked, plain],
        SamplerLevel.FULL: [plain, masked, filtered],
    }
    for level, batch in batches.items():
        expected = tokens(llm, batch)
        traced_levels.clear()
        assert tokens(llm_with_gpu_steps, batch) == expected
        assert traced_levels == [level]
    assert len({tuple(own) for own in expected}) == 3  # so a setting that is ignored shows in the tokens


def test_a_gpu_step_obeys_a_grammar_that_no_setting_shows(llm_with_gpu_steps, monkeypatch):
    """As that of a required tool call or a thinking budget."""
    only_five = SimpleNamespace(error=None, advance=lambda _: None, masks=lambda _: [np.uint32([1 << 5])])

    def attach(_, sequences, *__):
        GRAMMAR.attach(*sequences, only_five)

    monkeypatch.setattr(Admission, "_attach_constraints", attach)
    assert tokens(llm_with_gpu_steps, [{}]) == [[5] * 8]
