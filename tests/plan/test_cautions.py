"""`plan` shows what lowers the plain bound on a batch, and `bench` when a percentile rests on too few requests."""

import json

import pytest
from typer.testing import CliRunner

from pallasite.bench.tables import too_few_requests
from pallasite.cli import app
from pallasite.plan.hardware import CARDS, card_named

GIB = 2**30


def plan(*arguments):
    return CliRunner().invoke(app, ["plan", *arguments], catch_exceptions=False).stdout


def test_each_reserve_leads_from_the_plain_bound_to_the_largest_batch():
    arguments = "llama-2-7b", "--hardware", "a10", "--context", "4096"
    answer = json.loads(plan(*arguments, "--json"))
    plain, *reserves = answer["batch_bounds"]
    free = 24 * GIB - 2 * 6_738_415_616
    assert plain["max_batch_size"] == free // (2 * GIB) == 5  # a token has half a MiB of cache
    for reserve in reserves:
        free -= reserve["bytes"]
        assert reserve["max_batch_size"] == free // (2 * GIB)
    assert reserves[-1]["max_batch_size"] == answer["max_batch_size"] == 2
    text = plan(*arguments)
    assert all(words in text for words in ("Plain bound", "driver", "gpu_memory_utilization 0.9", "working space"))


def test_a_consumer_card_is_known_by_any_usual_spelling():
    assert card_named("RTX 4090") == card_named("rtx4090") == card_named("4090") == CARDS["rtx-4090"]
    plans = [json.loads(plan("smollm2-1.7b", "--hardware", name, "--json")) for name in ("3090", "5090")]
    assert plans[0]["max_batch_size"] < plans[1]["max_batch_size"] == plans[1]["batch_bounds"][-1]["max_batch_size"]


@pytest.mark.parametrize(("completed", "unfounded"), [(9, ["p90", "p99"]), (10, ["p99"]), (99, ["p99"]), (100, [])])
def test_a_percentile_needs_a_request_beyond_it(completed, unfounded):
    caution = too_few_requests({"runs": [{"completed": 500}, {"completed": completed}, {"completed": 0}]}) or ""
    assert [name for name in ("median", "p90", "p99") if name in caution] == unfounded
