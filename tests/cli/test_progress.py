"""What the progress bar of `generate` is told."""

import contextlib
from types import SimpleNamespace

from pallasite import LLM, SamplingParams


def test_the_bar_counts_every_token_of_a_step_that_accepts_drafts(tiny_folder, monkeypatch):
    llm = LLM(tiny_folder, speculative_config={"method": "ngram"}, max_num_batched_tokens=16, max_num_seqs=4)
    shown, clock = [], iter([0])

    def progress_bar(*_):
        return contextlib.nullcontext(lambda *update: shown.append(update))

    monkeypatch.setattr("pallasite.llm.progress_bar", progress_bar)
    monkeypatch.setattr("pallasite.llm.time", SimpleNamespace(perf_counter=lambda: next(clock, 1)))
    (result,) = llm.generate("aaaaaaa", SamplingParams(max_tokens=40, temperature=0, logit_bias={ord("a"): 100}))
    assert result.metrics.num_accepted_tokens > 20
    assert shown[-1] == (1, 1, "40 tokens/s")
