"""Bringing about the situation that a test names, and checking from the results' metrics that it arose."""

import tiny


def write_draft_model(folder):
    """The engine drafts only with a model that is much smaller. This one is right when sampling noise decides."""
    return tiny.write_llama(
        folder, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, head_dim=8
    )


def assert_drafts_were_accepted_and_rejected(results):
    drafted = sum(result.metrics.num_draft_tokens for result in results)
    accepted = sum(result.metrics.num_accepted_tokens for result in results)
    assert 0 < accepted < drafted, f"{accepted} of {drafted} draft tokens were accepted"


def preempted(results):
    """The results whose requests were preempted. There must be one."""
    found = [result for result in results if result.metrics.num_preemptions]
    assert found, "no request was preempted"
    return found
