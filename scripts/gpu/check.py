"""Check, time and tune Pallasite on a GPU, on random weights. Results go to a JSON-lines file as they come.

kernels: each against the reference      engine: against transformers and plain XLA, and sampling
memory: the default pool, and a second LLM      speed: Llama-3.1-8B through the engine      sweep: tiles
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from engine_checks import engine_jobs, memory_jobs
from kernel_checks import kernel_jobs
from models import SMALL
from speed import speed_waves
from sweep import sweep_jobs
from workers import Job, run_jobs

from pallasite.model.known_sizes import CONFIGS
from pallasite.model.ops import gpu
from pallasite.model.ops.gpu import GpuOps

PARTS = ("kernels", "engine", "memory", "speed", "sweep")
GIGABYTES_A_PROCESS = 5


def waves(part: str, options: argparse.Namespace, capability: tuple[int, int], gigabytes: float) -> Iterator[list[Job]]:
    """Lists of jobs that may share the GPU."""
    smoke, config = options.smoke, SMALL if options.smoke else CONFIGS[options.model]
    ops = gpu.interpreted("float32") if smoke else gpu.for_capability(capability, options.dtype, options.backend)
    peers = importlib.util.find_spec("transformers") is not None
    if part == "engine":
        yield list(engine_jobs(peers))
    elif part == "memory":
        yield list(memory_jobs(config))
    elif part == "speed":
        yield from speed_waves(config, gigabytes, peers, smoke)
    elif isinstance(ops, GpuOps):
        yield list(kernel_jobs(ops) if part == "kernels" else sweep_jobs(ops, config, _processes(gigabytes), smoke))


def main() -> int:
    parser = argparse.ArgumentParser("check-gpu", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all of them")
    parser.add_argument("--model", default="llama-3.1-8b", choices=CONFIGS, help="for memory, speed and sweep")
    parser.add_argument("--backend", default="auto", choices=gpu.BACKENDS, help="for kernels and sweep")
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float16", "float32"), help="the same")
    parser.add_argument("--seconds", type=float, default=530, help="jobs that have not ended by then count as failed")
    parser.add_argument("--out", type=Path, default=Path("check-gpu.jsonl"), help="results are appended here")
    parser.add_argument("--smoke", action="store_true", help="the first job of each part, tiny, on the CPU")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    if options.smoke:
        os.environ["JAX_PLATFORMS"] = "cpu"
    name, capability, gigabytes = ("CPU", (9, 0), 8.0) if options.smoke else _card()
    with options.out.open("a") as file:
        print(json.dumps({"job": "card", "result": name}), file=file)
    print(name, flush=True)
    deadline, failed = time.monotonic() + options.seconds, []
    for part in options.parts or PARTS:
        for jobs in waves(part, options, capability, gigabytes):
            seconds = min(deadline - time.monotonic(), options.seconds / (1 if options.parts else 3))
            failed += run_jobs(jobs[:1] if options.smoke else jobs, options.out, _processes(gigabytes), seconds)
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
