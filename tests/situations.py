"""Checks that the situation which a test names really arose, read from the results' metrics."""


def assert_drafts_were_accepted_and_rejected(results):
    drafted = sum(result.metrics.num_draft_tokens for result in results)
    accepted = sum(result.metrics.num_accepted_tokens for result in results)
    assert 0 < accepted < drafted, f"{accepted} of {drafted} draft tokens were accepted"


def preempted(results):
    """The results whose requests were preempted. There must be one."""
    found = [result for result in results if result.metrics.num_preemptions]
    assert found, "no request was preempted"
    return found
