"""Measuring just what a plan predicts: a lone prompt's first token, and a step of a whole batch that decodes."""

import secrets
import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np

from pallasite.bench.in_process import EngineTarget
from pallasite.bench.workloads import drawn_job
from pallasite.runtime.engine import Engine

DECODED_TOKENS = 32
LONE_PROMPTS = 3
LEAST_CONTEXT = 3  # a prompt, and two tokens to time


def least_seconds(plan: Mapping[str, Any]) -> float:
    prompts = LONE_PROMPTS + plan["batch_size"]
    return prompts * plan["time_to_first_token"] + DECODED_TOKENS * plan["time_per_output_token"]


def probe(engine: Engine, batch_size: int, context: int) -> dict[str, float]:
    """The engine needs prefix caching."""
    target, salt = EngineTarget(engine), secrets.token_bytes(16)
    engine.warm_up()
    alone = [target.run([drawn_job(context - 1, 1)])[0] for _ in range(LONE_PROMPTS)]
    # The first pass leaves the prompts in the cache, so that in the second all of them decode together.
    decoded = min(DECODED_TOKENS, context - 1)
    target.run([drawn_job(context - decoded, 1)] * batch_size, salt)
    batch = target.run([drawn_job(context - decoded, decoded)] * batch_size, salt)
    seconds = statistics.median(gap for trace in batch for gap in np.diff(trace.token_times))
    tokens_a_step = min(batch_size, engine.max_step_tokens)  # a larger batch takes turns
    return {
        "time_to_first_token": statistics.median(trace.token_times[0] - trace.due for trace in alone),
        "time_per_output_token": float(seconds),
        "output_tokens_per_second": tokens_a_step / float(seconds),
    }
