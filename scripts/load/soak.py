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
from answers import ask, connect
from calls import KINDS, LONGEST_OUTPUT, LONGEST_PROMPT, Menu
from traffic import Client, Tally

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
import tiny
from fixtures import cases, random_adapters
from server.launch import Server, serving, wait_until

from pallasite.model.checkpoints.loading import Blueprint
from pallasite.plan.deployment import Deployment
from pallasite.runtime.config.options import EngineOptions

TINY_MODELS = {"tiny": "llama3", "hybrid": "qwen3_5_text"}  # the tests' random checkpoints
DEFAULT_MODELS = [tiny.SMOLLM, "hybrid"]
CONTEXT = LONGEST_PROMPT + LONGEST_OUTPUT + 96  # with room for a chat template
POOL_SEQUENCES, POOL_SEQUENCE_TOKENS = 16, 256  # a small part of what the clients ask for at once
ADAPTER_RANKS = 4, 8, 16  # one adapter more than there are slots
SECONDS_WITHOUT_A_TOKEN = 60  # is a hang
MOST_GROWTH_BYTES = 32 << 20  # from the second quarter of the run to the last


def model_and_flags(name: str, scratch: Path) -> list[object]:
    model = name
    if name in TINY_MODELS:
        model = str(cases.write(scratch / name, TINY_MODELS[name]))
        tiny.edit_json(scratch / name / "tokenizer_config.json", chat_template=tiny.TEMPLATE_WITH_TOOLS)
    blueprint = Blueprint.find(model)
    pool_bytes = Deployment(blueprint, None, EngineOptions()).cache_bytes(POOL_SEQUENCES, POOL_SEQUENCE_TOKENS)
    flags = ["--max-model-len", CONTEXT, "--kv-cache-memory-bytes", pool_bytes, "--runner", "pooling"]
    flags += ["--max-loras", len(ADAPTER_RANKS) - 1]
    for rank in ADAPTER_RANKS:
        folder = random_adapters.write(scratch / f"rank{rank}", blueprint, rank, seed=rank)
        flags += ["--lora-modules", f"{folder.name}={folder}"]
    if name in (tiny.SMOLLM, *TINY_MODELS):  # their templates show no format of calls
        flags += ["--tool-call-parser", "hermes"]
    return [model, *flags]


def menu_of(server: Server) -> Menu:
    chat = {"messages": [{"role": "user", "content": "a"}]}
    kinds = list(KINDS)
    if server.http.post("/tokenize", json=chat | {"tools": [{"type": "function", "function": {"name": "f"}}]}).is_error:
        kinds = [kind for kind in kinds if "tools" not in kind]
    if server.http.post("/tokenize", json=chat).is_error:
        kinds = ["completion", "embeddings"]
    return Menu(kinds, [model["id"] for model in server.http.get("/v1/models").json()["data"]])


async def load(server: Server, menu: Menu, args: argparse.Namespace, tally: Tally) -> list[int]:
    """Returns the server's memory, sampled through the run."""
    draws = random.Random(args.seed)
    seeded = [menu.draw(draws, seed) for seed in range(args.seeded_cases)]
    async with connect(server.url) as http:
        known = [(call, await ask(http, call, stream=False)) for call in seeded]
    clients = [Client(server.url, random.Random(draws.random()), known, menu, tally) for _ in range(args.clients)]
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(client.run()) for client in clients]
        memory = await watch(server, args.minutes * 60 / len(args.model), tally)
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
            reported = now
            counts = f"{tally.acts.total():,} calls, {tokens:,.0f} tokens, {tally.faults.total()} faults"
            print(f"{(now - start) / 60:.0f} min: {counts}, {memory[-1] >> 20} MiB", flush=True)
    return memory


def checks(server: Server, menu: Menu, tally: Tally, memory: list[int], compiled: float) -> Iterator[tuple[bool, str]]:
    """Whether each thing held, and what was seen."""
    yield not tally.faults, f"{tally.faults.total()} calls failed, hung, or differed from their answer alone"
    yield len(tally.acts) == 4, f"clients did everything: {dict(tally.acts)}"
    yield len(tally.answers) == len(menu.kinds), f"answers of every kind: {dict(tally.answers)}"
    yield len(menu.models) > 1, f"{len(menu.models) - 1} adapters were served beside the base"
    if "chat with tools" in menu.kinds:
        yield tally.num_tool_calls > 0, f"{tally.num_tool_calls:,} tool calls"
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


def soak(name: str, args: argparse.Namespace, server_flags: list[str]) -> bool:
    print(f"Soaking {name}", flush=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        serving(*model_and_flags(name, Path(scratch)), *server_flags) as server,
    ):
        menu, tally = menu_of(server), Tally()
        compiled = server.metrics()["compilations_total"]
        memory = asyncio.run(load(server, menu, args, tally))
        outcomes = list(checks(server, menu, tally, memory, compiled))
    for fault, count in tally.faults.most_common(20):
        print(f"{count} times: {fault}")
    for held, seen in outcomes:
        print(f"{'ok   ' if held else 'FAULT'} {seen}", flush=True)
    return all(held for held, _ in outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__, allow_abbrev=False)
    parser.add_argument("--minutes", type=float, default=20, help="of load, shared among the models (default: 20)")
    parser.add_argument(
        "--model",
        action="append",
        help=f"a hub id, a folder, tiny or hybrid; repeat it for several (default: {' and '.join(DEFAULT_MODELS)})",
    )
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--seeded-cases", type=int, default=100, help="each is answered alone before the load begins")
    parser.add_argument("--seed", type=int, default=0)
    args, server_flags = parser.parse_known_args()
    args.model = args.model or DEFAULT_MODELS
    if min(args.minutes, args.clients, args.seeded_cases) <= 0:
        parser.error("--minutes, --clients and --seeded-cases must be above 0")
    passed = [soak(name, args, server_flags) for name in args.model]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
