"""Check, time and tune Pallasite on a GPU, on random weights. Results go to a JSON-lines file as they come.

first: Llama-3.1-8B's speed through the engine, and logprobs against transformers, within five minutes
engine: against plain XLA, sampling, preemption and so on      fixtures: each family, adapters and quantized files
offline: a large batch's speed      start: seconds to the first token
memory: the default pool, and a second LLM      speed: a T4's path and transformers, timed
kernels: each against the reference      sweep: tiles
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from engine_checks import engine_jobs, memory_jobs, transformers_jobs
from first_token import first_token_seconds
from fixture_checks import fixture_jobs
from kernel_checks import kernel_jobs
from models import SMALL
from offline import TINY_BATCH, Batch, offline_jobs
from speed import TINY_WORKLOAD, Workload, speed_waves, transformers_speed
from sweep import sweep_jobs
from workers import Job, run_jobs

from pallasite.model.known_sizes import CONFIGS
from pallasite.model.ops import gpu
from pallasite.model.ops.gpu import GpuOps

PARTS = ("first", "engine", "fixtures", "offline", "start", "memory", "speed", "kernels", "sweep")
PARTS_THAT_CLAIM_MEMORY = ("first", "offline", "start", "memory", "speed")  # JAX takes its share once in a process
FIRST_PART_SECONDS = 300
GIGABYTES_A_PROCESS = 5


def waves(part: str, options: argparse.Namespace, capability: tuple[int, int], gigabytes: float) -> Iterator[list[Job]]:
    """Lists of jobs that may share the GPU."""
    on_cpu = options.smoke or options.rehearse
    config, work = (SMALL, TINY_WORKLOAD) if on_cpu else (CONFIGS[options.model], Workload())
    ops = gpu.interpreted("float32") if on_cpu else gpu.for_capability(capability, options.dtype, options.backend)
    has_peer = all(map(importlib.util.find_spec, ("transformers", "torch")))
    profiles = options.out.with_suffix(".profiles")
    main_timings, *other_timings = speed_waves(config, work, gigabytes, profiles)
    if part == "first":
        if not has_peer:
            print("This Python lacks transformers or torch, so nothing is compared with them.", flush=True)
        yield [main_timings[0], *(transformers_jobs() if has_peer else ()), *main_timings[1:]]
    elif part == "offline" and not options.smoke:
        has_fp8 = not on_cpu and isinstance(ops, GpuOps) and ops.generation.target.native_fp8
        yield from ([job] for job in offline_jobs(config, TINY_BATCH if on_cpu else Batch(), has_fp8, profiles))
    elif part == "start" and not options.smoke:
        yield [("first token", partial(first_token_seconds, config))]
    elif part == "engine":
        yield list(engine_jobs())
    elif part == "fixtures":
        yield list(fixture_jobs())
    elif part == "memory":
        yield list(memory_jobs(config))
    elif part == "speed" and not options.smoke:
        yield from other_timings
        if has_peer:
            yield [("speed transformers", partial(transformers_speed, config, work, "cpu" if on_cpu else "cuda"))]
    elif part == "kernels" and isinstance(ops, GpuOps):
        yield list(kernel_jobs(ops))[: 1 if on_cpu else None]  # the tests interpret the others
    elif part == "sweep" and isinstance(ops, GpuOps):
        yield list(sweep_jobs(ops, config, _processes(gigabytes), on_cpu))[: 1 if on_cpu else None]


def main() -> int:
    parser = argparse.ArgumentParser("check-gpu", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all of them")
    parser.add_argument("--model", default="llama-3.1-8b", choices=CONFIGS, help="for the timings, memory and sweep")
    parser.add_argument("--backend", default="auto", choices=gpu.BACKENDS, help="for kernels and sweep")
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float16", "float32"), help="the same")
    parser.add_argument("--seconds", type=float, help="jobs that have not ended by then fail; default 530 on a GPU")
    parser.add_argument("--out", type=Path, default=Path("check-gpu.jsonl"), help="results are appended here")
    parser.add_argument("--smoke", action="store_true", help="the first job of each part, tiny, on the CPU")
    parser.add_argument("--rehearse", action="store_true", help="every job that runs the engine, tiny, on the CPU")
    options = parser.parse_args()
    on_cpu = options.smoke or options.rehearse
    in_all = options.seconds or (3600 if options.rehearse else 530)
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    if on_cpu:
        os.environ["JAX_PLATFORMS"] = "cpu"
    name, capability, gigabytes = ("CPU", (9, 0), 80.0) if on_cpu else _card()
    with options.out.open("a") as file:
        print(json.dumps({"job": "card", "result": name}), file=file)
    print(name, flush=True)
    deadline, failed = time.monotonic() + in_all, []
    for part in options.parts or PARTS:
        # No part may take all the time from those after it, unless it was asked for by name.
        share = in_all if options.parts else max(in_all / 3, FIRST_PART_SECONDS if part == "first" else 0)
        part_deadline = min(deadline, time.monotonic() + share)
        for jobs in waves(part, options, capability, gigabytes):
            seconds = part_deadline - time.monotonic()
            claims_memory = part in PARTS_THAT_CLAIM_MEMORY
            jobs = jobs[:1] if options.smoke else jobs
            failed += run_jobs(jobs, options.out, _processes(gigabytes), seconds, reuse_processes=not claims_memory)
    print(f"Failed or out of time: {'; '.join(failed)}" if failed else "Every job passed.")
    return 1 if failed else 0


def _processes(gigabytes: float) -> int:
    return max(1, min(os.cpu_count() or 1, int(gigabytes / GIGABYTES_A_PROCESS)) - 1)


def _card() -> tuple[str, tuple[int, int], float]:
    """Asked of the driver, since JAX in this process would hold memory that the jobs need."""
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,memory.total", "--format=csv,noheader,nounits"]
    try:
        name, capability, mebibytes = subprocess.check_output(query, text=True).splitlines()[0].split(", ")
    except (OSError, subprocess.CalledProcessError):
        sys.exit("check-gpu: nvidia-smi finds no GPU; --smoke runs on a CPU")
    major, minor = map(int, capability.split("."))
    return name, (major, minor), int(mebibytes) * 2**20 / 1e9


if __name__ == "__main__":
    sys.exit(main())
