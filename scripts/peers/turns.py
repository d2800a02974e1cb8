"""Engines that stay loaded, each in a process of its own, and take turns at one work after another.

A shared machine's bandwidth can change by half within a minute, so a ratio is only fair between neighbouring turns.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO

from workloads import Figures

SETTLING_SECONDS = 0.3  # for the threads of the engine before to stop spinning

Command = list[object]
Round = dict[str, Figures]  # by engine


@dataclass
class EngineProcess:
    """It runs `workloads.answer_orders`."""

    name: str
    process: subprocess.Popen[str]
    log: IO[str]

    def order(self, line: str) -> Figures:
        time.sleep(SETTLING_SECONDS)
        if self.process.poll() is None:
            print(line, file=self.process.stdin, flush=True)
        return self.answer()

    def answer(self) -> Figures:
        assert self.process.stdout
        for line in self.process.stdout:
            if line.startswith("{"):  # an engine may print other lines too
                return json.loads(line)
        status = self.process.wait()
        self.log.seek(0)
        sys.exit(f"{self.name} failed with status {status}:\n{self.log.read()[-2000:]}")


@contextmanager
def loaded(commands: dict[str, Command]) -> Iterator[tuple[list[EngineProcess], Round]]:
    """The engines, and what loading cost each. They load one at a time, and end when their input is closed."""
    with ExitStack() as stack:
        engines, loading = [], {}
        for name, command in commands.items():
            log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            process = stack.enter_context(subprocess.Popen(list(map(str, command)), text=True, **pipes))
            engines.append(EngineProcess(name, process, log))
            loading[name] = engines[-1].answer()
        yield engines, loading


def rounds_of(work: str, engines: list[EngineProcess], count: int) -> list[Round]:
    for engine in engines:
        engine.order(work)
    rounds = []
    for number in range(count):
        first = number % len(engines)  # so that no engine always follows the same other
        figures = {engine.name: engine.order("") for engine in engines[first:] + engines[:first]}
        rounds.append({engine.name: figures[engine.name] for engine in engines})
    return rounds
