"""The rate of generated tokens in a large offline batch, as jobs."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from engine_checks import checked_llm
from models import Config, write_folder
from profiles import keep_cuda_graphs_in_profiles, profile
from speed import generate_with
from workers import Job, allocate_as_users_do, turn

VARIANTS: dict[str, dict[str, Any]] = {"16-bit": {}, "fp8": {"quantization": "fp8", "fp8_activations": True}}


class Batch(NamedTuple):
    sequences: int = 1024
    prompt: int = 128
    answer: int = 128
    step_tokens: int = 8192


TINY_BATCH = Batch(2, 4, 4, 4)


def offline_jobs(config: Config, batch: Batch, has_fp8: bool, profiles: Path) -> Iterator[Job]:
    for name, options in VARIANTS.items():
        if has_fp8 or not options:
            yield f"offline {name}", partial(_offline_speed, config, batch, options, profiles / f"offline-{name}")


def _offline_speed(config: Config, batch: Batch, options: dict[str, Any], profiles: Path) -> Iterator[dict[str, Any]]:
    """The time includes reading the prompts and decoding the text."""
    allocate_as_users_do()
    keep_cuda_graphs_in_profiles()
    limits = {"max_num_seqs": batch.sequences, "max_num_batched_tokens": batch.step_tokens}
    with turn(alone=False):
        llm = checked_llm(write_folder(config), "dummy", None, enable_prefix_caching=False, **limits, **options)
        start = time.perf_counter()
        llm.warm_up()
        yield {"warm_up_seconds": round(time.perf_counter() - start)}
    generate = partial(generate_with, llm, batch.sequences, batch.prompt, batch.answer)
    with turn(alone=True):
        start = time.perf_counter()
        generate()
        yield {"generated_tokens_per_s": round(batch.sequences * batch.answer / (time.perf_counter() - start))}
        yield {"microseconds": profile(generate, profiles)}
