"""The work that every engine is timed on. It imports only NumPy, since each engine has a Python of its own."""

import json
import re
import resource
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

PREFILLS = {"prefill 512": 512, "prefill 4k": 4000}  # tokens
DECODES = {"decode x1": (1, 128), "decode x16": (16, 128), "decode x1 at 2k": (1, 2048)}  # sequences, context
DECODE_STEPS = 48
CHUNK = 512

Prompts = list[list[int]]
Figures = dict[str, float]


class Engine(ABC):
    loading: Figures  # from `cost_of_loading`

    @abstractmethod
    def seconds(self, prompts: Prompts, new_tokens: int) -> float: ...

    def decoder(self, prompts: Prompts) -> Callable[[], float]:
        """Reads the prompts once. Each call of the result gives the seconds of `DECODE_STEPS` steps after them."""
        for tokens in (4, 1):  # fill the prefix cache and compile, so that the difference is decoding alone
            self.seconds(prompts, tokens)
        return lambda: self.seconds(prompts, 1 + DECODE_STEPS) - self.seconds(prompts, 1)

    def limit(self, count: int, context: int) -> Figures:
        """The tokens a second at which this decoding would take all of the memory's bandwidth, if that is known."""
        return {}


def random_prompts(count: int, length: int) -> Prompts:
    return np.random.default_rng().integers(100, 30_000, (count, length)).tolist()


def timer_of(engine: Engine, work: str) -> Callable[[], Figures]:
    if work in PREFILLS:
        length = PREFILLS[work]
        engine.seconds(random_prompts(1, length % CHUNK or CHUNK), 1)  # compiles the size of its last chunk
        return lambda: {"rate": length / engine.seconds(random_prompts(1, length), 1)}
    count, context = DECODES[work]
    decode_seconds = engine.decoder(random_prompts(count, context))
    return lambda: {"rate": count * DECODE_STEPS / decode_seconds(), **engine.limit(count, context)}


def answer_orders(engine: Engine) -> None:
    """Print the cost of loading, and then answer each line of the input with one of JSON.

    A work's name makes the engine ready for that work. An empty line times it once, in tokens a second.
    """
    print(json.dumps(engine.loading), flush=True)
    for line in sys.stdin:
        if work := line.strip():
            timer = timer_of(engine, work)
        print(json.dumps({} if work else timer()), flush=True)


@contextmanager
def cost_of_loading() -> Iterator[Figures]:
    """The result is filled in when the block ends."""
    cost: Figures = {}
    start, peak_before = time.perf_counter(), peak_megabytes()
    yield cost
    cost |= {"load, s": time.perf_counter() - start, "peak memory of loading, MB": peak_megabytes() - peak_before}


def peak_megabytes() -> float:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # On Linux, that figure starts at the peak of the parent process.
    [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6
