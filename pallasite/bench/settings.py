"""A benchmark's settings: the keywords of `benchmark`, and the flags of `pallasite bench`."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pallasite.bench.workloads import LONG, MIXES, SHORT
from pallasite.model.errors import OptionError
from pallasite.plan.hardware import HARDWARE_NAMES, PRICE, card_named
from pallasite.runtime.config.declared import TEXT, Rule, check_settings, one_of, real, setting, whole
from pallasite.runtime.config.options import MOST_SEQUENCES

BATCHINGS = ("static", "dynamic", "continuous")
PERCENTILES = {"median": 50, "p90": 90, "p99": 99}
CONCURRENCIES = (1, 4, 16)
MOST_REQUESTS = 100_000
OPEN_LOOP_REQUESTS, OPEN_LOOP_BATCH, MAX_WAIT, LENGTH_SPREAD = 64, 16, 0.1, 0.5
SECONDS, TOKENS, AT_ONCE = real(0, 86400, above=True), whole(1, 2**20), whole(1, MOST_SEQUENCES)
LISTS = {"workload": TEXT, "concurrency": AT_ONCE, "rate": real(0.001, 1e5), "batching": one_of(*BATCHINGS)}
ALL = {"workload": tuple(MIXES), "batching": BATCHINGS}


def _several(name: str, help: str) -> Any:
    each = LISTS[name]
    rule = Rule(list[str], f"one or more values, each {each.description}", lambda given: all(map(each.accepts, given)))
    return setting(None, rule, help)


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    workload: Sequence[str] = _several(
        "workload",
        f"Input and output length: {', '.join(MIXES)} or all (short is {SHORT} tokens, long {LONG:,}); "
        "or a file of prompts, as `pallasite batch` reads. Default: short-short.",
    )
    input_tokens: int | None = setting(None, TOKENS, "Mean length of the prompts, in place of the workload's.")
    output_tokens: int | None = setting(
        None,
        TOKENS,
        f"Mean length of the answers. For a file, the max_tokens of lines that have none (default {SHORT}).",
    )
    length_spread: float | None = setting(
        None, real(0, 0.9), f"Lengths vary by up to this share of their mean. Default: {LENGTH_SPREAD}."
    )
    num_requests: int | None = setting(
        None,
        whole(1, MOST_REQUESTS),
        f"Requests in each run. Default: 4 a user and at least 8; {OPEN_LOOP_REQUESTS} at a rate; all of a file.",
    )
    concurrency: Sequence[int] = _several(
        "concurrency", "Users, who each send a request when their last has ended. Default: 1,4,16."
    )
    rate: Sequence[float] = _several("rate", "Requests a second, arriving at random (Poisson), such as 0.5,1,2.")
    batching: Sequence[str] = _several("batching", "static, dynamic, continuous (the default), several, or all.")
    batch_size: int | None = setting(
        None,
        AT_ONCE,
        f"Most requests in a batch. Default: the concurrency; at a rate, {OPEN_LOOP_BATCH}, or no limit if continuous.",
    )
    max_wait: float | None = setting(
        None, real(0, 3600), f"Seconds that a dynamic batch waits to fill. Default: {MAX_WAIT}."
    )
    max_ttft: float | None = setting(None, SECONDS, "Find the highest rate with this time to first token, in seconds.")
    max_tpot: float | None = setting(None, SECONDS, "The same for the time per output token.")
    max_latency: float | None = setting(None, SECONDS, "The same for a whole request's time.")
    percentile: str | None = setting(None, one_of(*PERCENTILES), "What those targets apply to. Default: p90.")
    hardware: str | None = setting(
        None,
        TEXT,
        f"Whose peaks utilization refers to: {HARDWARE_NAMES} (measured here). "
        "Default: this device's datasheet if it is one of those, else local; for a URL, none.",
    )
    price: float | None = setting(None, PRICE, "Price of one device for an hour, for the cost of a million tokens.")

    def __post_init__(self) -> None:
        for name in LISTS:
            object.__setattr__(self, name, _listed(name, getattr(self, name)))
        check_settings(self, OptionError)
        concurrency = () if self.rate else (1,) if self.targets else CONCURRENCIES
        for name, default in {"workload": ("short-short",), "batching": ("continuous",)}.items():
            object.__setattr__(self, name, getattr(self, name) or default)
        object.__setattr__(self, "concurrency", self.concurrency or concurrency)
        if self.hardware:
            card_named(self.hardware)
        self._refuse_what_has_no_effect()

    @property
    def targets(self) -> dict[str, float]:
        """The most seconds allowed, by the name of the figure."""
        limits = {"time_to_first_token": self.max_ttft, "time_per_output_token": self.max_tpot}
        return {name: limit for name, limit in (limits | {"latency": self.max_latency}).items() if limit}

    def _refuse_what_has_no_effect(self) -> None:
        drawn = any(name in MIXES for name in self.workload)
        needs = {
            "input_tokens": (drawn, "drawn prompts, not a file's"),
            "length_spread": (drawn, "drawn prompts, not a file's"),
            "max_wait": ("dynamic" in self.batching, "dynamic batching"),
            "percentile": (bool(self.targets), "max_ttft, max_tpot and max_latency"),
        }
        for name, (has_effect, purpose) in needs.items():
            if getattr(self, name) is not None and not has_effect:
                raise OptionError(f"{name} is only for {purpose}; leave it out")


def _listed(name: str, given: Any) -> tuple[Any, ...]:
    """One value, a list, or values with commas between them."""
    values: list[Any] = []
    several = isinstance(given, Iterable) and not isinstance(given, str)
    for each in given if several else [given] * (given is not None):
        if isinstance(each, os.PathLike) or (name == "workload" and isinstance(each, str) and Path(each).suffix):
            values.append(os.fspath(each))  # a file's name may have a comma
        elif not isinstance(each, str):
            values.append(each)
        else:
            values += [value for part in each.split(",") for value in _parsed(name, part.strip())]
    return tuple(dict.fromkeys(values))


def _parsed(name: str, text: str) -> Sequence[Any]:
    if text == "all" and name in ALL:
        return ALL[name]
    with contextlib.suppress(ValueError):
        return [LISTS[name].kind(text)]
    return [text]  # for the check to refuse
