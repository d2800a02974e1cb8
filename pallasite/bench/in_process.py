"""The engine as a benchmark's target. The benchmark's own thread takes the steps."""

import random
import secrets
import time
from collections.abc import Sequence
from typing import Any

from pallasite.bench.load import Batching, Trace, run_load
from pallasite.bench.workloads import Job
from pallasite.runtime.config.sampling_params import SamplingParams
from pallasite.runtime.driver import Driver
from pallasite.runtime.engine import Engine
from pallasite.runtime.requests.request import Request


class EngineTarget:
    def __init__(self, engine: Engine, seed: int = 0) -> None:
        self._engine, self._seed = engine, seed
        self._driver = Driver(engine)
        self._running: dict[Request, Trace] = {}

    def now(self) -> float:
        return time.perf_counter()  # the clock that the engine stamps tokens with

    def prepare(self, jobs: Sequence[Job], salt: bytes | None = None) -> list[Request]:
        """Every run has the same tokens. Its own salt hides the pages of other runs from it."""
        draws, salt = random.Random(self._seed), salt or secrets.token_bytes(16)
        requests = []
        for job in jobs:
            params = SamplingParams(**{"seed": draws.getrandbits(63), **job.settings})
            requests.append(self._engine.make_request(self._prompt(job, draws), params, job.name))
            requests[-1].completions[0].sequence.cache_salt += salt
        return requests

    def run(self, jobs: Sequence[Job], salt: bytes | None = None) -> list[Trace]:
        """All at once. Each must succeed."""
        traces = run_load(self, self.prepare(jobs, salt), [0.0] * len(jobs), Batching())
        for trace in traces:
            trace.request.raise_if_failed()
        return traces

    def start(self, traces: Sequence[Trace]) -> None:
        self._running |= {trace.request: trace for trace in traces}
        self._driver.add(trace.request for trace in traces)

    def wait(self, until: float) -> list[Trace]:
        if not self._running:
            time.sleep(max(until - self.now(), 0))
            return []
        ended = []
        for update in self._driver.step():
            request, trace = update.request, self._running[update.request]
            trace.token_times.append(update.time)
            if update.finished:
                trace.input_tokens = len(request.prompt_token_ids)
                trace.cached_tokens = request.num_cached_tokens
                trace.output_tokens = request.num_generated_tokens
                trace.end = update.time
                trace.error = str(update.error) if update.error else None
                ended.append(self._running.pop(request))
        return ended

    def cancel(self) -> None:
        self._driver.abort_all()
        self._running = {}

    def _prompt(self, job: Job, draws: random.Random) -> Any:
        match job.prompt:
            case int(length):
                ids = range(self._engine.num_known_ids)
                return {"prompt_token_ids": draws.choices(ids, k=length)}
            case str(text):
                return text
            case [int(), *_]:
                return {"prompt_token_ids": job.prompt}
        return self._engine.prompts.chat(job.prompt)
