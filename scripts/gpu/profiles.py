"""Where a GPU's time goes, from JAX's profiler."""

import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
from absent import kernel_name
from workers import add_xla_flag

KERNELS_LISTED = 12


class Launch(NamedTuple):
    start: float  # in microseconds
    end: float
    name: str


def keep_cuda_graphs_in_profiles() -> None:
    """Otherwise XLA launches kernels one by one while it is profiled. It must come before JAX starts."""
    add_xla_flag("--xla_enable_command_buffers_during_profiling=true")


def profile(work: Callable[[], Any], folder: Path) -> dict[str, Any]:
    """Microseconds by kernel. One that starts early counts only from the end of the one before it."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(folder, profiler_options=options):
        work()
    launches = launches_in(max(folder.rglob("*.xplane.pb"), key=os.path.getmtime))
    spent: dict[str, float] = Counter()
    now = launches[0].start if launches else 0
    for start, end, name in launches:
        spent["idle"] += max(start - now, 0)
        spent[name] += max(end - max(start, now), 0)
        now = max(now, end)
    longest = sorted(spent, key=spent.__getitem__, reverse=True)[:KERNELS_LISTED]
    return {"all": round(sum(spent.values()))} | {name: round(spent[name]) for name in longest}


def launches_in(file: Path) -> list[Launch]:
    planes = jax.profiler.ProfileData.from_file(str(file)).planes
    streams = [line for plane in planes if "GPU" in plane.name for line in plane.lines if "Stream" in line.name]
    return sorted(
        Launch(event.start_ns / 1e3, event.end_ns / 1e3, kernel_name(event.name)[:40])
        for stream in streams
        for event in stream.events
    )
