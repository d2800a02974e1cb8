"""Trying each new grammar in another process first.

Nothing can interrupt llguidance's compiler, and no measure of a grammar foretells its cost. A process can be ended.
"""

import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from pallasite.model.errors import PallasiteError, RequestError

MAX_COMPILE_SECONDS = 2.0  # of processor time, so that a busy machine refuses no more than an idle one
MAX_COMPILE_BYTES = 1 << 30
POLL_SECONDS = 0.05
OUT_OF_TIME = 124  # the worker's exit status
WAY_OUT = "give it fewer properties, alternatives or repetitions"


@dataclass(frozen=True)
class Trial:
    lark: str = ""
    unenforced_keywords: Sequence[str] = ()
    error: str = ""


class Trials:
    """Any thread may run one. A worker is kept for the next trial, since starting it takes far longer than most."""

    def __init__(self) -> None:
        self._idle: list[_Worker] = []

    def run(self, source: str, is_schema: bool, abandoned: threading.Event) -> Trial:
        worker = self._take_worker()
        try:
            trial = worker.run(source, is_schema, abandoned)
        except BaseException:
            worker.end()
            raise
        self._idle.append(worker)
        return trial

    def _take_worker(self) -> "_Worker":
        with contextlib.suppress(IndexError):
            while True:
                if (worker := self._idle.pop()).is_alive:
                    return worker
        return _Worker()


class _Worker:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.trial_worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))},
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
        )
        self.end = weakref.finalize(self, _end, self._process)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def run(self, source: str, is_schema: bool, abandoned: threading.Event) -> Trial:
        jobs, outcomes = self._process.stdin, self._process.stdout
        assert jobs and outcomes
        job = {"source": source, "is_schema": is_schema, "seconds": MAX_COMPILE_SECONDS}
        answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()

        def exchange() -> None:
            line = b""
            with contextlib.suppress(OSError, ValueError):  # the worker has ended, and its exit status tells why
                jobs.write(json.dumps(job).encode() + b"\n")
                jobs.flush()
                line = outcomes.readline()
            answers.put(line)

        threading.Thread(target=exchange, daemon=True).start()
        while not abandoned.is_set():
            try:
                line = answers.get(timeout=POLL_SECONDS)
            except queue.Empty:
                self._check_memory()
                continue
            if not line:
                raise _cause_of_exit(self._process.wait())
            return Trial(**json.loads(line))
        raise RequestError("structured_outputs was not compiled, since its caller has gone", param="structured_outputs")

    def _check_memory(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(self._process.pid).memory_info().rss > MAX_COMPILE_BYTES:
                limit = f"{MAX_COMPILE_BYTES >> 20:,} MiB"
                raise RequestError(
                    f"structured_outputs takes over {limit} to compile; {WAY_OUT}", param="structured_outputs"
                )


def _cause_of_exit(status: int) -> PallasiteError:
    if status == OUT_OF_TIME:
        return RequestError(
            f"structured_outputs takes over {MAX_COMPILE_SECONDS:g} s to compile; {WAY_OUT}", param="structured_outputs"
        )
    if status < 0:  # a stack overflow, or an allocation that failed
        return RequestError(
            f"structured_outputs ended its compiler with signal {-status}; {WAY_OUT}", param="structured_outputs"
        )
    return PallasiteError(f"the grammar compiler exited with status {status}; standard error has the cause")


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError), process:  # leaving it closes the pipes, and waits
        process.kill()
