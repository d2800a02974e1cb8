"""The work that every engine is timed on. It imports only NumPy, since each engine has a Python of its own."""

import json
import resource
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

PREFILLS = {"prefill 512": 512, "prefill 4k": 4000}  # tokens
DECODES = {"decode x1": (1, 128), "decode x16": (16, 128), "decode x1 at 2k": (1, 2048)}  # sequences, context
DECODE_STEPS = 48
CHUNK = 512

Prompts = list[list[int]]


class Engine(ABC):
    loading: dict[str, float]  # from `cost_of_loading`

    @abstractmethod
    def seconds(self, prompts: Prompts, new_tokens: int) -> float: ...

    def decode_seconds(self, prompts: Prompts) -> float:
        for tokens in (4, 1):  # fill the prefix cache and compile, so that the difference is decoding alone
            self.seconds(prompts, tokens)
        return self.seconds(prompts, 1 + DECODE_STEPS) - self.seconds(prompts, 1)

    def limits(self) -> dict[str, float]:
        """For each kind of decoding, the tokens a second at which it would take all of the memory's bandwidth."""
        return {}


def print_figures(engine: Engine) -> None:
    """Tokens a second, and the cost of loading, as a line of JSON."""

    def prompts(count: int, length: int) -> Prompts:
        return np.random.default_rng().integers(100, 30_000, (count, length)).tolist()

    for length in PREFILLS.values():  # each size of chunk is compiled before it is timed
        engine.seconds(prompts(1, length % CHUNK or CHUNK), 1)
    rates = {name: length / engine.seconds(prompts(1, length), 1) for name, length in PREFILLS.items()}
    rates |= {name: n * DECODE_STEPS / engine.decode_seconds(prompts(n, at)) for name, (n, at) in DECODES.items()}
    limits = {f"limit of {work}": rate for work, rate in engine.limits().items()}
    print(json.dumps(rates | limits | engine.loading))


@contextmanager
def cost_of_loading() -> Iterator[dict[str, float]]:
    """The result is filled in when the block ends."""
    cost: dict[str, float] = {}
    start, peak_before = time.perf_counter(), peak_megabytes()
    yield cost
    cost |= {"load, s": time.perf_counter() - start, "peak memory of loading, MB": peak_megabytes() - peak_before}


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
