"""Measure what the engine adds to its kernels, and how it behaves when crowded. Run it on an idle machine."""

import argparse
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from bench_decoding import first_turns

from pallasite import LLM, SamplingParams
from pallasite.llm import engine_of
from pallasite.plan.footprint import Footprint
from pallasite.plan.peaks import cpu_stream
from pallasite.runtime.driver import Driver
from pallasite.runtime.execution import decode

ROUNDS = 7
STEP_TURNS = 41
STEPS_IN_A_TURN = 32
RANDOM = np.random.default_rng()


def prompts_of(count: int, length: int) -> list[dict[str, list[int]]]:
    return [{"prompt_token_ids": ids} for ids in RANDOM.integers(100, 30_000, (count, length)).tolist()]


def decoding(
    llm: LLM,
    count: int,
    context: int = 32,
    steps: int = 32,
    waiting: int = 0,
    streamed: bool = False,
    **settings: float,
) -> np.ndarray:
    """Seconds a step, by the clock and of this thread's processor time, once `count` sequences are all decoding."""
    engine, params = engine_of(llm), SamplingParams(**{"temperature": 0, "ignore_eos": True} | settings)
    params.max_tokens = steps + count + 16
    requests = [engine.make_request(prompt, params) for prompt in prompts_of(count, context) + prompts_of(waiting, 8)]
    with Driver(engine) as driver:
        driver.add(requests, streamed)
        while requests[count - 1].num_generated_tokens < 3:
            driver.step()
        # A lone sequence's results are collected a few at a time, so its clock is that of the tokens themselves.
        last = requests[count - 1].completions[0]
        start = last.last_token_time, time.thread_time()
        for _ in range(steps):
            driver.step()
        seconds = np.subtract((last.last_token_time, time.thread_time()), start) / steps
    driver.step()  # gives the pages back
    return seconds


def ratio(first: Callable[[], float], second: Callable[[], float]) -> float:
    return statistics.median(first() / second() for _ in range(ROUNDS))


def overheads(llm: LLM) -> None:
    for count in (1, 16):
        share = ratio(
            lambda: decoding(llm, count, steps=16)[0],  # noqa: B023
            lambda: decoding(llm, count, steps=16, temperature=0.8, top_p=0.9)[0],  # noqa: B023
        )
        clock, own = np.median([decoding(llm, count) for _ in range(3)], axis=0)
        print(f"{count} sequences: temperature and top-p run at {share:.3f} of greedy's speed")
        print(f"{count} sequences: the Python thread works {own * 1e3:.2f} ms of a {clock * 1e3:.1f} ms step")

    def crowded() -> float:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            try:
                return decoding(llm, 1, steps=64)[0]
            finally:
                neighbour.kill()

    print(f"beside a busy process, decoding keeps {ratio(lambda: decoding(llm, 1)[0], crowded):.0%} of its speed")
    time.sleep(0.5)
    start = time.process_time()
    time.sleep(3)
    print(f"idle, the process uses {(time.process_time() - start) / 3:.2%} of a core")


def step(llm: LLM) -> None:
    """One sequence, in turns of about equal length with the loop by which `pallasite plan` measures the bandwidth."""
    model, turns = engine_of(llm).model, []
    bytes_read = Footprint(model.config, model.ops, model.formats, model.cache_dtype, 1).products(1, 1).bytes
    stream, bytes_streamed = cpu_stream()
    passes = max(round(STEPS_IN_A_TURN * bytes_read / bytes_streamed), 1)
    for _ in range(STEP_TURNS):
        clock, _ = decoding(llm, 1, context=8, steps=STEPS_IN_A_TURN)
        jax.block_until_ready(stream())  # by its end, the steps that were queued ahead are over
        start = time.perf_counter()
        for _ in range(passes):
            jax.block_until_ready(stream())
        rate, bandwidth = bytes_read / clock, passes * bytes_streamed / (time.perf_counter() - start)
        turns.append((clock, rate, bandwidth, rate / bandwidth))
    clock, rate, bandwidth, share = np.median(turns, axis=0)
    low, high = np.percentile([turn[-1] for turn in turns], [25, 75])
    print(f"a step takes {clock * 1e3:.2f} ms, and reads its weights at {rate / 1e9:.1f} GB/s")
    print(f"that is {share:.0%} of {bandwidth / 1e9:.1f} GB/s, and {low:.0%} to {high:.0%} in half of the turns")

    steps = round(2.5 * decode.MAX_SECONDS / clock)  # so that the calls of the program count too
    for streamed in (False, True):
        clock, own = np.median([decoding(llm, 1, 8, steps, streamed=streamed) for _ in range(ROUNDS)], axis=0)
        print(f"{'streamed' if streamed else 'unstreamed'}, Python works {own * 1e3:.2f} ms a step ({own / clock:.1%})")


def scaling(llm: LLM) -> None:
    for context in (800, 8000):
        [result] = llm.generate(prompts_of(1, context), SamplingParams(max_tokens=33, ignore_eos=True), use_tqdm=False)
        first, later = result.metrics.time_to_first_token, result.metrics.time_per_output_token
        print(f"context {context:,}: first token after {first:.1f} s, then {later * 1e3:.1f} ms a token")
    for count, waiting in ((25, 0), (256, 0), (256, 10_000)):
        clock, own = decoding(llm, count, context=8, steps=8, waiting=waiting)
        print(f"{count} running, {waiting:,} waiting: {clock * 1e3:.0f} ms a step, {own * 1e3:.1f} ms of it in Python")


def scoring(llm: LLM, context: int = 400, choice: int = 8) -> None:
    """A multiple-choice question. A salt of its own keeps a choice from the others' pages and scores."""
    engine, params = engine_of(llm), SamplingParams(max_tokens=0, prompt_logprobs=0)

    def scored(prompts: list[dict[str, list[int]]], shared: bool) -> tuple[float, list[object]]:
        start = time.perf_counter()
        requests = [engine.make_request(prompt, params) for prompt in prompts]
        for request in requests:
            request.completions[0].sequence.cache_salt = b"" if shared else request.id.encode()
        driver = Driver(engine)
        driver.add(requests)
        list(driver.steps())
        return time.perf_counter() - start, [request.prompt_logprobs for request in requests]

    rounds = []
    for question in prompts_of(3, context):
        endings = (each["prompt_token_ids"] for each in prompts_of(4, choice))
        prompts = [{"prompt_token_ids": question["prompt_token_ids"] + ending} for ending in endings]
        (apart, expected), (together, logprobs) = scored(prompts, shared=False), scored(prompts, shared=True)
        rounds.append((apart, together, apart / together, logprobs == expected))
    apart, together, speedup, _ = np.median(rounds, axis=0)
    print(f"four choices of {choice} tokens after {context}: {together:.2f} s, or {apart:.2f} s with no prefix cache")
    print(f"{speedup:.2f} times as fast, with {'the same' if np.min(rounds, axis=0)[-1] else 'different'} logprobs")


def waits(llm: LLM, length: int = 4000) -> None:
    """Four sequences decode while a long prompt is read. Only streams make the engine size its chunks by time."""
    engine, params = engine_of(llm), SamplingParams(max_tokens=length, temperature=0, ignore_eos=True)
    for streamed in (False, True):
        running = [engine.make_request(prompt, params) for prompt in prompts_of(4, 16)]
        long = engine.make_request(prompts_of(1, length)[0], params)
        driver = Driver(engine)
        driver.add(running, streamed)
        while running[-1].num_generated_tokens < 3:
            driver.step()
        driver.add([long])
        times = [time.perf_counter()]
        while not long.num_generated_tokens:
            driver.step()
            times.append(time.perf_counter())
        driver.abort_all()
        driver.step()
        longest = max(later - earlier for earlier, later in itertools.pairwise(times))
        print(f"beside four {'streams' if streamed else 'unstreamed sequences'}: ", end="")
        print(f"{length:,} tokens read in {times[-1] - times[0]:.2f} s, and the longest wait is {longest:.2f} s")


def job(llm: LLM, questions: Path) -> None:
    """time_transformers.py does the same work in transformers."""
    turns = first_turns(questions)
    start, params = time.perf_counter(), SamplingParams(max_tokens=128, temperature=0)
    results = llm.chat([[{"role": "user", "content": turn}] for turn in turns], params, use_tqdm=False)
    tokens = sum(len(result.outputs[0].token_ids) for result in results)
    print(f"{len(turns)} questions: {tokens:,} new tokens in {time.perf_counter() - start:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts: dict[str, Callable[[LLM], None]] = {
        "overheads": overheads,
        "step": step,
        "scaling": scaling,
        "scoring": scoring,
        "waits": waits,
        "job": lambda llm: job(llm, args.questions),
    }
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization")
    parser.add_argument("--questions", type=Path, help="MT-Bench's question.jsonl, for the job")
    args = parser.parse_args()
    if args.part == "job" and not args.questions:
        parser.error("the job needs --questions")
    with LLM(args.model, quantization=args.quantization) as llm:
        llm.warm_up()
        parts[args.part](llm)


if __name__ == "__main__":
    main()
