"""In a large bucket the last feed-forward skips the rows whose logits nobody wants, and no bit changes."""

from dataclasses import replace
from unittest import mock

import pytest
from fixtures import adapters, cases
from tiny import random_prompt

from pallasite import LLM, LoRARequest, SamplingParams
from pallasite.model.decoder import Decoder
from pallasite.runtime.execution.forward import FEWEST_TOKENS_TO_SKIP

SAMPLED = SamplingParams(max_tokens=2, seed=1, logprobs=2)
# The first step wants one prompt's last row, all the rows of a scored prompt, and none of the third.
PROMPTS = [random_prompt(length, seed=length) for length in (20, 11, 60)]
PARAMS = [SAMPLED, replace(SAMPLED, prompt_logprobs=1), SAMPLED]


def assert_skipping_changes_no_bit(folder, lora_request=None):
    def run(step_tokens):
        llm = LLM(folder, max_num_batched_tokens=step_tokens, max_num_seqs=4, enable_lora=bool(lora_request))
        with mock.patch.object(Decoder, "__call__", autospec=True, side_effect=Decoder.__call__) as traced:
            results = llm.generate(PROMPTS, PARAMS, lora_request=lora_request, use_tqdm=False)
        has_skipped = any(call.kwargs["wanted"] for call in traced.call_args_list)
        assert has_skipped == (step_tokens == FEWEST_TOKENS_TO_SKIP)
        return [(result.outputs, result.prompt_logprobs) for result in results]

    assert run(FEWEST_TOKENS_TO_SKIP) == run(16)


def tier(family):
    return pytest.mark.slow if family in ("gemma4_experts", "gpt_neox") else pytest.mark.exhaustive


@pytest.mark.parametrize("name", [pytest.param(name, marks=tier(name)) for name in cases.FAMILIES])
def test_in_every_family(tmp_path, name):
    assert_skipping_changes_no_bit(cases.write(tmp_path, name))


def test_each_row_keeps_its_own_adapter(tmp_path):
    adapter = LoRARequest("adapter", 1, adapters.write_peft(tmp_path / "adapter", "all_linear"))
    assert_skipping_changes_no_bit(adapters.write_base(tmp_path / "base", "all_linear"), [None, adapter, None])
