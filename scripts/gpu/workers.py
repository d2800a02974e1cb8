"""Running many GPU jobs in a few processes: they compile side by side, then take turns on a quiet machine."""

import fcntl
import json
import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

Job = tuple[str, Callable[[], Any]]  # a label, and a picklable function that returns JSON, or yields it in parts

LOCK = Path(tempfile.gettempdir()) / f"pallasite-gpu-{os.getuid()}.lock"


@contextmanager
def turn(alone: bool) -> Iterator[None]:
    """Jobs prepare in shared turns, and are timed alone: a busy host slows every launch."""
    with LOCK.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield


def allocate_as_users_do() -> None:
    """Undo the setting that lets many jobs share a GPU. It must come before JAX starts."""
    os.environ.pop("XLA_PYTHON_CLIENT_PREALLOCATE", None)


def add_xla_flag(flag: str) -> None:
    """It must come before JAX starts."""
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flag}"


def run_jobs(jobs: Sequence[Job], results: Path, processes: int, seconds: float, reuse_processes: bool) -> list[str]:
    """Print a line, and append it to `results`, as each job ends. Returns the jobs that did not pass in time."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + seconds
    taken, passed = context.Value("i", 0), context.Array("b", len(jobs))
    workers: list[Any] = []
    while time.monotonic() < deadline and (workers or taken.value < len(jobs)):
        workers = [worker for worker in workers if worker.is_alive()]
        if len(workers) < min(processes, len(jobs)) and taken.value < len(jobs):
            workers.append(context.Process(target=_work, args=(jobs, taken, passed, results, reuse_processes)))
            workers[-1].start()
        time.sleep(0.05)
    for worker in workers:
        for child in psutil.Process(worker.pid).children(recursive=True) if worker.is_alive() else ():
            child.kill()  # or it would keep the GPU's memory
        worker.kill()
        worker.join()
    return [label for (label, _), ok in zip(jobs, passed.get_obj(), strict=True) if not ok]


def _work(jobs: Sequence[Job], taken: Any, passed: Any, results: Path, takes_more: bool) -> None:
    while (index := _count(taken)) < len(jobs):
        (label, function), start = jobs[index], time.monotonic()
        try:
            returned = function()
            for result in returned if isinstance(returned, Iterator) else [returned]:
                _record(results, label, start, {"result": result})
            passed[index] = True
        except Exception:
            error = traceback.format_exc()[-1500:]
            _record(results, label, start, {"error": error})
            if "CUDA_ERROR" in error:  # a fault poisons the process
                os._exit(1)
        if not takes_more:
            return


def _record(results: Path, label: str, start: float, outcome: dict[str, Any]) -> None:
    line = json.dumps({"job": label, "seconds": round(time.monotonic() - start)} | outcome)
    with results.open("a") as file:
        print(line, file=file)
    print(line, flush=True)


def _count(counter: Any) -> int:
    with counter.get_lock():
        counter.value += 1
        return counter.value - 1
