"""Sending requests to a target: when each is due, and when a way of batching lets it in."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from pallasite.bench.workloads import Job


@dataclass(eq=False)
class Trace:
    """What became of one request, on the target's clock."""

    request: Any  # as the target prepared it
    due: float = 0.0
    start: float = 0.0  # when its batch was let in
    token_times: list[float] = field(default_factory=list)  # of each piece of the stream, which may be several tokens
    input_tokens: int = 0
    cached_tokens: int = 0  # of the input, found in a prefix cache
    output_tokens: int = 0
    end: float = 0.0
    error: str | None = None


class LoadTarget(Protocol):
    def now(self) -> float: ...

    def prepare(self, jobs: Sequence[Job]) -> list[Any]:
        """Requests for one run, which share no cached prefix with those of another."""

    def start(self, traces: Sequence[Trace]) -> None: ...

    def wait(self, until: float) -> list[Trace]:
        """Let the started requests advance, until about then at the latest. Returns those that ended."""

    def cancel(self) -> None:
        """Give up whatever has not ended."""


@dataclass(frozen=True)
class Batching:
    """Static and dynamic batching start a batch only once the last has ended; continuous fills each free place."""

    name: str = "continuous"
    size: int | None = None  # most requests that run at once
    patience: float = 0.0  # seconds that a dynamic batch waits to fill

    def admitted(self, waiting: Sequence[Trace], running: int, now: float, more_will_come: bool) -> int:
        room = min(len(waiting), self.size - running if self.size else len(waiting))
        if self.name == "continuous":
            return room
        has_waited_enough = now >= self.deadline(waiting, running) if self.name == "dynamic" else not more_will_come
        return room if not running and (room == self.size or has_waited_enough) else 0

    def deadline(self, waiting: Sequence[Trace], running: int) -> float:
        return waiting[0].due + self.patience if self.name == "dynamic" and waiting and not running else math.inf


def run_load(
    target: LoadTarget,
    requests: Sequence[Any],
    arrivals: Sequence[float],
    batching: Batching,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[Trace]:
    """The first requests are due at `arrivals`, in seconds from now. Each further one is due when another ends."""
    traces, start = [Trace(request) for request in requests], target.now()
    for trace, offset in zip(traces, arrivals, strict=False):
        trace.due = start + offset
    scheduled, unscheduled = deque(traces[: len(arrivals)]), deque(traces[len(arrivals) :])
    waiting, running, done = deque[Trace](), 0, 0
    try:
        while done < len(traces):
            now = target.now()
            while scheduled and scheduled[0].due <= now:
                waiting.append(scheduled.popleft())
            if count := batching.admitted(waiting, running, now, more_will_come=bool(scheduled)):
                batch = [waiting.popleft() for _ in range(count)]
                for trace in batch:
                    trace.start = now
                target.start(batch)
                running += count
            next_due = scheduled[0].due if scheduled else math.inf
            for ended in target.wait(min(next_due, batching.deadline(waiting, running))):
                running, done = running - 1, done + 1
                progress(done, len(traces))
                if unscheduled:
                    unscheduled[0].due = ended.end
                    scheduled.append(unscheduled.popleft())
    finally:
        target.cancel()
    return traces
