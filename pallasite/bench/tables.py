"""A report as words and rows of text, for the terminal and the page alike."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from pallasite.bench.settings import PERCENTILES
from pallasite.plan import units

Report = Mapping[str, Any]
Run = Mapping[str, Any]
TIMES = {
    "time_to_first_token": "Time to first token",
    "time_per_output_token": "Time per output token",
    "time_between_tokens": "Time between tokens",
    "latency": "Latency",
}
FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "requests_per_second": ("Requests a second", units.number),
    "input_tokens_per_second": ("Input tokens a second", units.number),
    "output_tokens_per_second": ("Output tokens a second", units.number),
    "bandwidth_utilization": ("Bandwidth utilization", units.share),
    "flops_utilization": ("FLOPs utilization", units.share),
    "cost_per_million_output_tokens": ("Cost of 1M output tokens", units.number),
    "cost_per_million_tokens": ("Cost of 1M tokens, in and out", units.number),
    "meets_targets": ("Within the targets", lambda met: "yes" if met else "no"),
}


def facts(report: Report) -> dict[str, str]:
    lines = {"Model": report["model"], "Runs on": report["runs_on"]}
    if peaks := report["peaks"]:
        lines["Peaks"] = units.peaks(peaks)
    if failed := [run for run in report["runs"] if run["failed"]]:
        lines["Failed"] = f"{sum(run['failed'] for run in failed):,} requests; the first: {failed[0]['first_error']}"
    if not report["complete"]:
        lines["Incomplete"] = "the benchmark stopped before its last run"
    if targets := report["targets"]:
        limits = (f"{TIMES[name].lower()} {units.seconds(limit)}" for name, limit in targets["seconds"].items())
        lines["Targets"] = f"{', '.join(limits)}, at {targets['percentile']}"
    if caution := too_few_requests(report):
        lines["Caution"] = caution
    return lines


def too_few_requests(report: Report) -> str | None:
    """A percentile with no request beyond it only tells how slow the slowest were."""
    fewest = min((run["completed"] for run in report["runs"] if run["completed"]), default=math.inf)
    needed = {name: 100 // (100 - percent) for name, percent in PERCENTILES.items()}
    if not (unfounded := [name for name in needed if fewest < needed[name]]):
        return None
    needs = " and ".join(f"{name} needs {needed[name]}" for name in unfounded)
    return f"too few requests for the percentiles: {needs} at the least, and a run has {fewest}; raise --num-requests"


def tables(report: Report) -> dict[str, list[list[str]]]:
    """For each workload and way of batching, a title and rows. A column is a run, and the first row names its load."""
    groups: dict[tuple[str, str], list[Run]] = {}
    for run in sorted(report["runs"], key=lambda run: run["rate"] or 0):
        groups.setdefault((run["workload"], run["batching"]), []).append(run)
    highest = {(each["workload"], each["batching"]): each["rate"] for each in report["highest_rates"]}
    titles = {key: key[0] + (f", {key[1]} batching" if report["in_process"] else "") for key in groups}
    for key, rate in highest.items():
        found = f"the highest rate within the targets is {units.number(rate)} a second" if rate else None
        titles[key] += f": {found or 'no rate that was tried is within the targets'}"
    return {titles[key]: _rows(runs) for key, runs in groups.items()}


def _rows(runs: list[Run]) -> list[list[str]]:
    loads = [
        f"{units.number(run['rate'])} a second" if run["rate"] else f"{run['concurrency']} at once" for run in runs
    ]
    rows = [["", "", *loads], ["Requests completed", "", *(f"{run['completed']:,}" for run in runs)]]
    if any(run["failed"] for run in runs):
        rows.append(["Requests failed", "", *(f"{run['failed']:,}" for run in runs)])
    for name, label in TIMES.items():
        for index, percentile in enumerate(PERCENTILES):
            cells = (units.seconds(run[name][percentile]) if run[name] else "-" for run in runs)
            rows.append(["" if index else label, percentile, *cells])
    for name, (label, shown) in FIGURES.items():
        if any(run[name] is not None for run in runs):
            rows.append([label, "", *("-" if run[name] is None else shown(run[name]) for run in runs)])
    return rows


def as_text(report: Report) -> str:
    parts = [units.columns([[label, text] for label, text in facts(report).items()], left=2)]
    parts += [f"{title}\n{units.columns(rows, left=2)}" for title, rows in tables(report).items()]
    return "\n\n".join(parts)
