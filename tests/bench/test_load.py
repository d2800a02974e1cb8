"""Arrivals, batching and figures, on a simulated engine whose clock makes every value exact."""

import math

import numpy as np
import pytest
import scipy.stats

from pallasite import OptionError
from pallasite.bench import metrics
from pallasite.bench.load import Batching, run_load
from pallasite.bench.measuring import workloads_of
from pallasite.bench.series import Series
from pallasite.bench.settings import BenchSettings
from pallasite.bench.workloads import drawn_job, drawn_jobs, poisson_arrivals
from pallasite.plan.deployment import Deployment
from pallasite.plan.hardware import CARDS
from pallasite.plan.roofline import Peaks
from pallasite.plan.sources import found
from pallasite.runtime.config.options import EngineOptions


class Simulated:
    """Each step gives a token to the oldest `places` requests."""

    def __init__(self, step=1.0, places=None, interrupted_at=math.inf):
        self.time, self.step, self.places, self.interrupted_at, self.running = 0.0, step, places, interrupted_at, []

    def now(self):
        return self.time

    def prepare(self, jobs):
        return jobs

    def start(self, traces):
        self.running += traces

    def wait(self, until):
        if self.time >= self.interrupted_at:
            raise KeyboardInterrupt
        self.time = self.time + self.step if self.running else max(until, self.time)
        for trace in self.running[: self.places]:
            trace.token_times.append(self.time)
            trace.input_tokens, trace.output_tokens, trace.end = trace.request.prompt, len(trace.token_times), self.time
        ended = [trace for trace in self.running if trace.output_tokens == trace.request.settings["max_tokens"]]
        self.running = [trace for trace in self.running if trace not in ended]
        return ended

    def cancel(self):
        self.running = []


def simulate(outputs, arrivals, batching=None, prompt=10, **target):
    jobs = [drawn_job(prompt, tokens) for tokens in outputs]
    return run_load(Simulated(**target), jobs, arrivals, batching or Batching())


def series_of(target, **settings):
    series = Series(target, BenchSettings(input_tokens=10, output_tokens=10, length_spread=0, **settings))
    return series, series.measure(workloads_of(series.settings, EngineOptions()))


@pytest.mark.parametrize(
    ("batching", "first_tokens"),
    [
        (Batching("continuous", 2), [1, 6, 7, 21, 31]),  # the third takes the second's place
        (Batching("dynamic", 2, patience=2), [3, 13, 13, 23, 33]),  # a lone request waits two seconds for company
        (Batching("static", 2), [6, 6, 21, 21, 31]),  # only the last batch may be short
    ],
)
def test_each_way_of_batching_starts_requests_when_it_should(batching, first_tokens):
    traces = simulate([10, 1, 3, 1, 1], [0, 5, 5, 20, 30], batching)
    assert [trace.token_times[0] for trace in traces] == first_tokens


def test_a_user_sends_the_next_request_when_the_last_has_ended():
    assert [trace.due for trace in simulate([5, 2, 2, 2, 2], [0, 0])] == [0, 0, 2, 4, 5]


def test_a_static_batch_larger_than_the_concurrency_still_starts():
    assert [trace.end for trace in simulate([3, 1, 1, 1], [0, 0], Batching("static", 8))] == [3, 1, 4, 4]


def test_times_count_from_when_a_request_was_due_so_a_backlog_shows():
    figures = metrics.timings(simulate([4] * 11, range(11), Batching("continuous", 1)), hourly_price=36)
    assert figures["time_to_first_token"] == pytest.approx({"mean": 16, "median": 16, "p90": 28, "p99": 30.7})
    assert figures["latency"]["median"] == 19
    assert figures["time_per_output_token"]["p99"] == figures["time_between_tokens"]["p99"] == 1
    rates = [figures[f"{name}_per_second"] for name in ("requests", "input_tokens", "output_tokens")]
    assert rates == [0.25, 2.5, 1]
    assert figures["cost_per_million_output_tokens"] == pytest.approx(10_000)
    assert figures["cost_per_million_tokens"] == pytest.approx(10_000 / 3.5)


def test_a_stall_shows_between_tokens_but_is_averaged_in_the_time_per_token():
    [trace] = simulate([5], [0])
    trace.token_times[-1] = trace.end = 13
    figures = metrics.timings([trace])
    assert figures["time_per_output_token"]["median"] == 3
    assert figures["time_between_tokens"]["median"] == 1 and figures["time_between_tokens"]["p99"] > 8


def test_failed_requests_and_lone_tokens_add_no_false_times():
    traces = simulate([1, 9], [0, 0])
    traces[1].error = "gone"
    figures = metrics.timings(traces)
    assert (figures["completed"], figures["failed"], figures["first_error"]) == (1, 1, "gone")
    assert figures["time_per_output_token"] is None and figures["output_tokens_per_second"] == 1 / 9


def test_utilization_counts_the_weights_once_a_step_and_each_sequences_cache():
    with found("llama-2-7b") as blueprint:
        model = Deployment(blueprint, CARDS["a100-80gb"], EngineOptions()).whole
    traces = simulate([48] * 4, [0] * 4, prompt=1000, step=0.014)
    figures = metrics.utilization(traces, model, Peaks(2e12, 300e12, "datasheet"))
    multiplied, cache = 6_738_415_616 - 32000 * 4096, 4 * 1024 * 2**19
    assert figures["decode"]["batch_size"] == pytest.approx(4) and figures["prefill"] is None
    assert figures["bandwidth_utilization"] == pytest.approx((2 * multiplied + cache) / 0.014 / 2e12, rel=1e-3)
    flops = 2 * (multiplied - 32000 * 4096) * 1047 + 2 * 32000 * 4096 * 48 + 32 * 4 * 4096 * 1047 * 1048 / 2
    assert figures["flops_utilization"] == pytest.approx(4 * flops / (48 * 0.014) / 300e12, rel=1e-3)


def test_arrivals_have_exponential_gaps_at_the_rate_asked():
    gaps = np.diff(poisson_arrivals(4000, 5, seed=0))
    assert gaps.mean() == pytest.approx(0.2, rel=0.01) and scipy.stats.kstest(gaps, "expon", (0, 0.2)).pvalue > 0.05


def test_drawn_lengths_vary_about_an_exact_mean_and_longer_runs_begin_alike():
    jobs = drawn_jobs(128, 1024, 0.5, 0, 200)
    lengths = np.array([(job.prompt, job.settings["max_tokens"]) for job in jobs]) / (128, 1024)
    assert lengths.mean(0).tolist() == [1, 1] and 0.5 <= lengths.min() < 0.55 and 1.45 < lengths.max() <= 1.5
    assert drawn_jobs(128, 1024, 0.5, 0, 7) == jobs[:7] != drawn_jobs(128, 1024, 0.5, 1, 7)


def test_the_search_brackets_the_highest_rate_within_the_target():
    series, _ = series_of(Simulated(0.1, places=2), max_ttft=1, num_requests=100)  # it can serve two a second
    [highest] = series.highest_rates
    missed = min(run["rate"] for run in series.runs if run["rate"] and not run["meets_targets"])
    assert 1 < highest["rate"] < missed <= highest["rate"] + 2 / 32 + 1e-6
    assert next(run for run in series.runs if run["rate"] == highest["rate"])["time_to_first_token"]["p90"] <= 1


def test_a_loose_target_is_met_at_capacity_and_an_impossible_one_ends_the_search_at_once():
    loose, _ = series_of(Simulated(0.1, places=2), max_latency=1000)
    assert loose.highest_rates[0]["rate"] == pytest.approx(2)
    impossible, _ = series_of(Simulated(0.1), max_tpot=0.05)
    assert impossible.highest_rates[0]["rate"] is None and len(impossible.runs) == 1


def test_given_rates_are_judged_in_place_of_a_search():
    series, _ = series_of(Simulated(0.1, places=2), max_ttft=2, percentile="p99", rate="0.2,0.5,8")
    assert [run["meets_targets"] for run in series.runs] == [True, True, False]
    assert series.highest_rates[0]["rate"] == 0.5


def test_an_interruption_keeps_the_finished_runs():
    with pytest.warns(UserWarning, match="stopped early"):
        series, complete = series_of(Simulated(interrupted_at=90))
    assert not complete and [run["concurrency"] for run in series.runs] == [1]


def test_lists_are_taken_with_commas_repeated_or_as_all():
    settings = BenchSettings(concurrency=["1, 2", "8"], rate=2, batching="all", workload=["all", "a,b.csv"])
    assert (settings.concurrency, settings.rate, len(settings.batching)) == ((1, 2, 8), (2,), 3)
    assert settings.workload == ("short-short", "short-long", "long-short", "long-long", "a,b.csv")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"concurrency": "1,x"}, "concurrency is .*whole number"),
        ({"concurrency": 0}, "from 1 to 4096"),
        ({"rate": "inf"}, "rate is"),
        ({"batching": "greedy"}, "static, dynamic, continuous"),
        ({"num_requests": 10**9}, "num_requests"),
        ({"hardware": "tpu"}, "one of t4"),
        ({"max_wait": 1}, "only for dynamic"),
        ({"percentile": "p99"}, "only for max_ttft"),
        ({"workload": "a.csv", "input_tokens": 5}, "only for drawn"),
    ],
)
def test_settings_that_are_wrong_or_would_do_nothing_are_refused(settings, message):
    with pytest.raises(OptionError, match=message):
        BenchSettings(**settings)
