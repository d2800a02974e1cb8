"""The runs of a benchmark: each workload, under each way of batching, at each load."""

import itertools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pallasite.bench import metrics
from pallasite.bench.load import Batching, LoadTarget, run_load
from pallasite.bench.settings import MAX_WAIT, OPEN_LOOP_BATCH, OPEN_LOOP_REQUESTS, BenchSettings
from pallasite.bench.workloads import Workload, poisson_arrivals
from pallasite.model.errors import RequestError
from pallasite.plan.roofline import Peaks
from pallasite.progress import progress_bar

if TYPE_CHECKING:
    from pallasite.plan.footprint import Footprint

BISECTIONS = 5
Run = dict[str, Any]


@dataclass
class Series:
    target: LoadTarget
    settings: BenchSettings
    seed: int = 0
    devices: int = 1
    limits: "tuple[Footprint, Peaks] | None" = None  # of all the devices together
    runs: list[Run] = field(default_factory=list)
    highest_rates: list[dict[str, Any]] = field(default_factory=list)

    def measure(self, workloads: Sequence[Workload]) -> bool:
        """Whether it got to the end. The runs before an interruption, or before a server went down, are kept."""
        try:
            for workload, batching in itertools.product(workloads, self.settings.batching):
                for users in self.settings.concurrency:
                    self._run(workload, batching, users=users)
                at_rates = [self._run(workload, batching, rate=rate) for rate in self.settings.rate]
                if self.settings.targets:
                    met = [run["rate"] for run in at_rates or self._search(workload, batching) if run["meets_targets"]]
                    highest = {"workload": workload.name, "batching": batching, "rate": max(met, default=None)}
                    self.highest_rates.append(highest)
        except (KeyboardInterrupt, RequestError) as error:
            if not self.runs:
                raise
            warnings.warn(f"the benchmark stopped early ({str(error) or 'interrupted'})", stacklevel=1)
            return False
        return True

    def most_requests(self, workload: Workload) -> int:
        open_loop = [None] if self.settings.rate or self.settings.targets else []
        return max(self._count(workload, users) for users in (*self.settings.concurrency, *open_loop))

    def _search(self, workload: Workload, batching: str) -> list[Run]:
        """A short run can absorb a backlog, so the search stays below the rate at which a burst is served."""
        own = (run for run in self.runs if (run["workload"], run["batching"]) == (workload.name, batching))
        alone = next((run for run in own if run["concurrency"] == 1), None) or self._run(workload, batching, users=1)
        if not alone["meets_targets"]:
            return []
        burst = self._run(workload, batching, users=self._count(workload, None), open_loop=True)
        low, high, tried = 0.0, burst["requests_per_second"], list[Run]()
        for _ in range(BISECTIONS + 1):
            rate = (low + high) / 2 if tried else high
            tried.append(self._run(workload, batching, rate=rate))
            low, high = (rate, high) if tried[-1]["meets_targets"] else (low, rate)
            if low == high:
                break
        return tried

    def _run(
        self, workload: Workload, batching: str, users: int = 0, rate: float = 0.0, open_loop: bool = False
    ) -> Run:
        settings, closed = self.settings, bool(users) and not open_loop
        count = self._count(workload, users if closed else None)
        if users > count:
            warnings.warn(f"{count} requests are too few for a concurrency of {users}", stacklevel=1)
            users = count
        size = settings.batch_size or (users if closed else None if batching == "continuous" else OPEN_LOOP_BATCH)
        policy = Batching(batching, size, MAX_WAIT if settings.max_wait is None else settings.max_wait)
        arrivals = poisson_arrivals(count, rate, self.seed) if rate else [0.0] * users
        requests = self.target.prepare(workload.jobs(count))
        with progress_bar(f"{batching.capitalize()}, {f'{rate:.3g} a second' if rate else f'{users} at once'}") as bar:
            bar(0, count)
            traces = run_load(self.target, requests, arrivals, policy, bar)
        if all(trace.error for trace in traces):
            raise RequestError(f"every request failed: {traces[0].error}")
        run: Run = {"workload": workload.name, "batching": batching, "batch_size": size}
        run |= {"concurrency": users or None, "rate": rate or None}
        run |= metrics.timings(traces, settings.price and settings.price * self.devices)
        run |= metrics.utilization(traces, *self.limits) if self.limits else metrics.NO_UTILIZATION
        self.runs.append(run | {"meets_targets": self._meets_targets(run) if settings.targets else None})
        return self.runs[-1]

    def _count(self, workload: Workload, users: int | None) -> int:
        return self.settings.num_requests or workload.size or (max(8, 4 * users) if users else OPEN_LOOP_REQUESTS)

    def _meets_targets(self, run: Run) -> bool:
        percentile, targets = self.settings.percentile or "p90", self.settings.targets
        return not run["failed"] and all(not run[name] or run[name][percentile] <= targets[name] for name in targets)
