"""Hold a server on loopback under mixed load, and exit with 1 on any fault. Other flags go to `pallasite serve`."""

import argparse
import asyncio
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from traffic import LONGEST_OUTPUT, LONGEST_PROMPT, Client, Tally, ask, connect, draw_case

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
import tiny
from server.launch import Server, serving, wait_until

from pallasite.model.checkpoints.loading import Blueprint

CONTEXT = LONGEST_PROMPT + LONGEST_OUTPUT + 96  # with room for a chat template
POOL_TOKENS = 4096  # a small part of what the clients ask for at once
SECONDS_WITHOUT_A_TOKEN = 60  # is a hang
MOST_GROWTH_BYTES = 32 << 20  # from the second quarter of the run to the last


def pool_bytes(model: str) -> int:
    layers = Blueprint.find(model, None, dummy=True).config.layers
    shapes = [layer.mixer.cache.shape for layer in layers]
    return POOL_TOKENS * sum(2 * shape.kv_heads * shape.head_size * 2 for shape in shapes)


async def load(server: Server, args: argparse.Namespace, tally: Tally) -> list[int]:
    """Returns the server's memory, sampled through the run."""
    draws = random.Random(args.seed)
    has_template = server.http.post("/tokenize", json={"messages": [{"role": "user", "content": "a"}]}).is_success
    cases = [draw_case(draws, has_template) for _ in range(args.seeded_cases)]
    cases = [(path, body | {"seed": seed}) for seed, (path, body) in enumerate(cases)]
    async with connect(server.url) as http:
        known = [(case, await ask(http, case, stream=False)) for case in cases]
    clients = [
        Client(server.url, random.Random(draws.random()), known, has_template, tally) for _ in range(args.clients)
    ]
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(client.run()) for client in clients]
        memory = await watch(server, args.minutes * 60, tally)
        while not all(task.done() for task in tasks):  # the HTTP client can swallow a cancellation
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=1)
    return memory


async def watch(server: Server, seconds: float, tally: Tally) -> list[int]:
    process, memory = psutil.Process(server.process.pid), []
    start = moved = reported = time.monotonic()
    tokens = 0.0
    while (now := time.monotonic()) < start + seconds:
        await asyncio.sleep(min(seconds / 20, 5))
        memory.append(process.memory_info().rss)
        readings = await asyncio.to_thread(server.metrics)
        if readings["generation_tokens_total"] > tokens:
            tokens, moved = readings["generation_tokens_total"], now
        if now - moved > SECONDS_WITHOUT_A_TOKEN:
            tally.faults[f"no token came for {SECONDS_WITHOUT_A_TOKEN} s"] += 1
            break
        if now - reported >= 60:
            reported, counts = (
                now,
                f"{tally.calls.total():,} calls, {tokens:,.0f} tokens, {tally.faults.total()} faults",
            )
            print(f"{(now - start) / 60:.0f} min: {counts}, {memory[-1] >> 20} MiB", flush=True)
    return memory


def checks(server: Server, tally: Tally, memory: list[int], compiled: float) -> Iterator[tuple[bool, str]]:
    """Whether each thing held, and what was seen."""
    yield not tally.faults, f"{tally.faults.total()} calls failed, hung, or differed from their answer alone"
    yield len(tally.calls) == 4, f"calls of every kind: {dict(tally.calls)}"
    try:
        idle = wait_until(server.is_idle)
    except TimeoutError:
        idle = False
    now = server.metrics()
    yield idle, f"{now['kv_cache_usage_perc']:.1%} of the pool is held, with every client gone"
    errors = sum(count for name, count in now.items() if name.startswith("http_errors_total:5"))
    yield not errors, f"{errors:.0f} server errors"
    yield now["num_preemptions_total"] > 0, f"{now['num_preemptions_total']:,.0f} preemptions"
    yield now["sequences_finished_total:abort"] > 0, f"{now['sequences_finished_total:abort']:,.0f} sequences aborted"
    yield now["compilations_total"] == compiled, f"{now['compilations_total'] - compiled:.0f} compilations once warm"
    quarter = max(len(memory) // 4, 1)
    early, late = statistics.median(memory[quarter : 2 * quarter]), statistics.median(memory[-quarter:])
    yield late - early <= MOST_GROWTH_BYTES, f"memory went from {early / 2**20:.0f} to {late / 2**20:.0f} MiB"
    logged = server.log.read_text().partition("Ready: ")[2].partition("\n")[2]
    yield not logged, f"the server logged {logged[-2000:] or 'nothing'}"
    server.process.terminate()
    yield server.process.wait(60) == 0, f"it exited with {server.process.returncode} on SIGTERM"


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__, allow_abbrev=False)
    parser.add_argument("--minutes", type=float, default=20, help="how long the load lasts (default: 20)")
    parser.add_argument("--model", default=tiny.SMOLLM, help="a hub id, a folder, or tiny for the tests' random model")
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--seeded-cases", type=int, default=100, help="each is answered alone before the load begins")
    parser.add_argument("--seed", type=int, default=0)
    args, flags = parser.parse_known_args()
    if min(args.minutes, args.clients, args.seeded_cases) <= 0:
        parser.error("--minutes, --clients and --seeded-cases must be above 0")
    with tempfile.TemporaryDirectory() as folder:
        model = str(tiny.write_llama(Path(folder))) if args.model == "tiny" else args.model
        with serving(model, "--max-model-len", CONTEXT, "--kv-cache-memory-bytes", pool_bytes(model), *flags) as server:
            tally, compiled = Tally(), server.metrics()["compilations_total"]
            memory = asyncio.run(load(server, args, tally))
            outcomes = list(checks(server, tally, memory, compiled))
    for fault, count in tally.faults.most_common(20):
        print(f"{count} times: {fault}")
    for held, seen in outcomes:
        print(f"{'ok   ' if held else 'FAULT'} {seen}")
    sys.exit(not all(held for held, _ in outcomes))


if __name__ == "__main__":
    main()
