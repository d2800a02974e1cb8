"""Measure what HTTP costs beside `LLM.generate`, and how long streams wait while a long prompt is read."""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import sys
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from server.launch import serving, wait_until

from pallasite import LLM, SamplingParams

PROMPT_TOKENS = 16  # short, since time spent on prompts would hide the cost of streaming
RUNNING_STREAMS = 4

draws = random.Random(0)


def new_prompt(length: int) -> list[int]:
    """Never the same twice, so the prefix cache plays no part."""
    return draws.choices(range(32, 256), k=length)


async def stream(url: str, prompt: list[int], tokens: int, arrivals: list[float]) -> None:
    """Note when each token comes. The client shares the server's cores, so it is a bare socket."""
    body: dict[str, Any] = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    data, address = json.dumps(body | {"stream": True}), urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    head = f"POST /v1/completions HTTP/1.1\r\nhost: {address.netloc}\r\nconnection: close\r\n"
    writer.write(f"{head}content-length: {len(data)}\r\n\r\n{data}".encode())
    try:
        async for line in reader:
            if line.startswith(b'data: {"id"'):
                arrivals.append(time.perf_counter())
    finally:
        writer.close()
    if len(arrivals) != tokens:
        raise RuntimeError(f"a stream brought {len(arrivals)} tokens of {tokens}")


def offline_seconds(llm: LLM, prompts: list[list[int]], tokens: int) -> float:
    start, params = time.perf_counter(), SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
    llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    return time.perf_counter() - start


async def served_seconds(url: str, prompts: list[list[int]], tokens: int) -> float:
    start = time.perf_counter()
    await asyncio.gather(*(stream(url, prompt, tokens, []) for prompt in prompts))
    return time.perf_counter() - start


def chunk_seconds(llm: LLM, length: int, chunk: int) -> float:
    """The prompt's last whole chunk, which is the slowest. What goes before it comes from the prefix cache."""
    prompt = new_prompt(length // chunk * chunk)
    offline_seconds(llm, [prompt[:-chunk]], 1)
    return offline_seconds(llm, [prompt], 1)


async def longest_wait(url: str, length: int) -> tuple[float, float]:
    """Of running streams while a long prompt is read; and how long the reading took."""
    arrivals: list[list[float]] = [[] for _ in range(RUNNING_STREAMS)]
    async with asyncio.TaskGroup() as group:
        running = [group.create_task(stream(url, new_prompt(PROMPT_TOKENS), length, own)) for own in arrivals]
        while min(map(len, arrivals)) < 4:
            await asyncio.sleep(0.01)
        reading = await served_seconds(url, [new_prompt(length)], 1)
        if any(task.done() for task in running):
            raise RuntimeError("a stream ended before the prompt was read; raise --long-prompt")
        await asyncio.sleep(0.01)  # for the tokens of the same step
        for task in running:
            task.cancel()
    return max(later - earlier for own in arrivals for earlier, later in itertools.pairwise(own)), reading


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128, help="that each stream generates")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--long-prompt", type=int, default=4000, help="its tokens")
    parser.add_argument("--chunk", type=int, default=512, help="max_num_batched_tokens")
    args = parser.parse_args()
    if args.long_prompt < 2 * args.chunk:
        parser.error("--long-prompt must be at least two chunks")
    llm = LLM(args.model, max_num_batched_tokens=args.chunk)
    with llm, serving(args.model, "--max-num-batched-tokens", args.chunk) as server:
        llm.warm_up()
        rates, total = [], args.streams * args.tokens
        for _ in range(1 + args.rounds):  # the first touches the pools' memory, and is left out
            prompts = [new_prompt(PROMPT_TOKENS) for _ in range(args.streams)]
            offline = offline_seconds(llm, prompts, args.tokens)
            served = asyncio.run(served_seconds(server.url, prompts, args.tokens))
            rates.append((total / offline, total / served, offline / served))
        offline, served, ratio = map(statistics.median, zip(*rates[1:], strict=True))
        each = ", ".join(f"{rate[2]:.2f}" for rate in rates[1:])
        print(f"{args.streams} streams: {served:.1f} tokens/s served, {offline:.1f} offline: {ratio:.1%} ({each})")
        waits = []
        for _ in range(min(args.rounds, 3)):
            chunk = chunk_seconds(llm, args.long_prompt, args.chunk)
            waits.append((chunk, *asyncio.run(longest_wait(server.url, args.long_prompt))))
            wait_until(server.is_idle)
        chunk, wait, reading = map(statistics.median, zip(*waits, strict=True))
        print(f"A prompt of {args.long_prompt:,} tokens took {reading:.2f} s. Running streams waited at most ", end="")
        print(f"{wait:.3f} s; one chunk of {args.chunk} takes {chunk:.3f} s.")


if __name__ == "__main__":
    main()
