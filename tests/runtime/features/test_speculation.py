"""Speculation may change the speed, and nothing else."""

from dataclasses import replace

import pytest
import tiny
from situations import assert_drafts_were_accepted_and_rejected, preempted
from tiny import random_prompt

from pallasite import LLM, OptionError, SamplingParams, StructuredOutputsParams
from pallasite.runtime.execution.memory import page_bytes
from pallasite.runtime.features.speculation.ngram_drafter import NgramDrafter
from pallasite.runtime.features.speculation.speculator import Speculator

SMALL = {"max_num_batched_tokens": 16, "max_num_seqs": 4}
GREEDY = SamplingParams(temperature=0, max_tokens=90, ignore_eos=True, logprobs=2)
FEW_TOKENS = dict.fromkeys(b"ab", 30.0)  # so that the text repeats itself, but not always
SETTINGS = [
    replace(GREEDY, logit_bias=FEW_TOKENS),
    SamplingParams(seed=1, max_tokens=70, top_p=0.9, frequency_penalty=0.05, logit_bias=FEW_TOKENS, logprobs=1),
    SamplingParams(seed=2, max_tokens=90, logit_bias=FEW_TOKENS, stop="abbab", min_tokens=30, prompt_logprobs=0),
    SamplingParams(seed=3, logit_bias=FEW_TOKENS, structured_outputs=StructuredOutputsParams(regex="([ab]{5}-){9}")),
]

pytestmark = pytest.mark.usefixtures("cheap_drafts")


@pytest.fixture(scope="module")
def windowed_folder(tmp_path_factory):
    return tiny.write_llama(tmp_path_factory.mktemp("windowed"), model_type="mistral", sliding_window=9)


@pytest.mark.parametrize("windowed", [False, True])
@pytest.mark.parametrize("method", ["ngram", "model"])
def test_output_is_bit_identical_to_plain_decoding(tiny_folder, windowed_folder, method, windowed):
    folder = windowed_folder if windowed else tiny_folder
    config = {"method": "ngram"} if method == "ngram" else {"model": folder, "quantization": "int4"}
    plain = LLM(folder, **SMALL)
    pool = (5 if windowed else 7) * page_bytes(plain._engine.model) * (2 if method == "model" else 1)
    fast = LLM(folder, speculative_config=config, kv_cache_memory_bytes=pool, **SMALL)
    prompts = [random_prompt(40, seed) for seed in range(4)]
    expected = plain.generate(prompts, SETTINGS)
    alone = [fast.generate(prompt, params)[0] for prompt, params in zip(prompts, SETTINGS, strict=True)]
    together = fast.generate(prompts, SETTINGS)
    for results in (alone, together):
        assert [(r.outputs, r.prompt_logprobs) for r in results] == [(r.outputs, r.prompt_logprobs) for r in expected]
    assert all(result.metrics.num_accepted_tokens for result in alone)
    assert 0 < alone[1].metrics.acceptance_rate < 1 and expected[1].metrics.acceptance_rate is None
    assert_drafts_were_accepted_and_rejected(preempted(together))
    assert "".join(piece.text for piece in fast.stream(prompts[2], SETTINGS[2])) == expected[2].outputs[0].text

    loop = fast._engine._loop
    for scheduler in filter(None, [loop.scheduler, getattr(loop.features[-1].drafter, "scheduler", None)]):
        assert scheduler.cache.pool.num_free == scheduler.cache.pool.num_pages


def test_a_draft_model_shares_the_noise_of_its_target(tiny_folder):
    llm = LLM(tiny_folder, speculative_config=f'{{"model": "{tiny_folder}", "num_speculative_tokens": 3}}', **SMALL)
    metrics = llm.generate("a", SamplingParams(max_tokens=41, temperature=2, ignore_eos=True))[0].metrics
    assert (metrics.num_draft_tokens, metrics.acceptance_rate) == (30, 1)

    drafter, params = llm._engine._loop.features[-1].drafter, SamplingParams(seed=0, temperature=0)
    misled, fresh = (llm._engine.make_request("a", params).completions[0].sequence for _ in range(2))
    guesses = drafter.draft({misled: 3})[misled]
    for sequence in (misled, fresh):
        sequence.token_ids += [guesses[0], guesses[1] ^ 1, 7]
    drafts = drafter.draft({misled: 8, fresh: 8})
    assert drafts[misled] == drafts[fresh]  # so it has kept nothing of its wrong guess


def decoding_sequences(llm, count, prompt="abc"):
    sequences = [each.sequence for each in llm._engine.make_request(prompt, SamplingParams(n=count)).completions]
    for sequence in sequences:
        sequence.num_computed_tokens = len(sequence.token_ids) - 1
    return sequences


def test_draft_length_follows_acceptance_and_load(llm):
    speculator = Speculator(NgramDrafter(), max_draft_tokens=8, max_step_tokens=512, balance_rows=6)
    good, bad = decoding_sequences(llm, 2)
    for _ in range(12):
        speculator.observe(good, 8, 8)
        speculator.observe(bad, 8, 0)
    assert [speculator.draft_lengths(batch) for batch in ([good], [bad])] == [{good: 8}, {}]
    assert speculator.draft_lengths([good, *decoding_sequences(llm, 31)]) == {}
    assert any(speculator.draft_lengths([bad]) for _ in range(300))


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [([1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3, 4, 5, 6], [7, 8, 9, 1]), ([1, 2, 7, 8, 1, 2], [7]), ([5] * 7, [5] * 4),
     ([256, 256, 0, 9, 1, 1], []), ([1], [])],
)  # fmt: skip
def test_lookup_continues_the_latest_match(llm, tokens, draft):
    (sequence,) = decoding_sequences(llm, 1, {"prompt_token_ids": tokens})
    assert NgramDrafter().draft({sequence: 4}) == {sequence: draft}


def test_a_draft_with_another_vocabulary_is_refused_at_load(tiny_folder):
    with pytest.raises(OptionError, match="another vocabulary"):
        LLM(tiny_folder, speculative_config={"model": tiny.SMOLLM})


@pytest.mark.parametrize(
    "config",
    [{}, "ngram", {"method": "eagle"}, {"method": "ngram", "model": "x"}, {"method": "ngram", "depth": 2},
     {"method": "ngram", "num_speculative_tokens": 0}, {"method": "ngram", "quantization": "int4"}],
    ids=str,
)  # fmt: skip
def test_a_bad_config_is_refused(tiny_folder, config):
    with pytest.raises(OptionError, match=r"speculative|method"):
        LLM(tiny_folder, speculative_config=config)
