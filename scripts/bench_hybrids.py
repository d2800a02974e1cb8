"""Compares models that have a recurrent state with Llama: one sequence's decoding, its prefill, and its memory.

Models have random weights at their real sizes, and each takes turns with Llama. Run it on a quiet machine; on a busy
one, --cpu-time with PALLASITE_NUM_THREADS=1 still finds a slow path.
"""

import argparse
import gc
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from pallasite import LLM, SamplingParams
from pallasite.cpu_kernels.machine import return_freed_memory
from pallasite.llm import engine_of
from pallasite.model.known_sizes import CONFIGS
from pallasite.plan.footprint import Footprint
from pallasite.runtime.execution.memory import page_bytes, state_bytes

HYBRIDS = ["qwen3.5-0.8b", "lfm2-1.2b"]
LLAMA = CONFIGS["smollm2-1.7b"] | {"num_hidden_layers": 10}  # which makes it about as large as they are
NUM_WORDS = 4096


def load(config, quantization):
    words = {"type": "BPE", "vocab": {chr(256 + id): id for id in range(NUM_WORDS)}, "merges": []}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        Path(folder, "tokenizer.json").write_text(json.dumps({"version": "1.0", "added_tokens": [], "model": words}))
        return LLM(folder, load_format="dummy", dtype="bfloat16", quantization=quantization, max_model_len=8192)


def products(llm, tokens):
    """Only the matrices count as work, so the time that a recurrence takes counts against its model."""
    model = engine_of(llm).model
    return Footprint(model.config, model.ops, model.formats, model.cache_dtype, tokens).products(tokens, rows=1)


def seconds_for(llm, clock, prompt_tokens, new_tokens):
    prompt = {"prompt_token_ids": random.choices(range(NUM_WORDS), k=prompt_tokens)}  # never a cached one
    start = clock()
    llm.generate(prompt, SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True), use_tqdm=False)
    return clock() - start


def compare(name, unit, measure, llm, llama, num_turns):
    _, *turns = [[measure(each) / 1e9 for each in (llm, llama)] for _ in range(num_turns + 1)]  # the first compiles
    own, llamas = map(statistics.median, zip(*turns, strict=True))
    ratio = statistics.median(ours / theirs for ours, theirs in turns)
    print(f"  {name:8}{own:7.1f} {unit:8} Llama {llamas:7.1f}   ratio {ratio:.2f}", flush=True)


def memory_in_use():
    """Resident bytes, less what is free already: its release would count against whatever runs next."""
    gc.collect()
    return_freed_memory()
    return psutil.Process().memory_info().rss


def report_memory(llm, context):
    """What the pool holds for a sequence, and what the process gains while it reads one prompt."""
    model = engine_of(llm).model
    a_token, a_state = page_bytes(model) // model.ops.page_size, state_bytes(model)
    print(f"  memory  {a_token:,} bytes a token in attention's layers, and {a_state / 1e6:.1f} MB for a state")
    if context:
        # After a whole chunk, a longer prompt has nothing left to compile.
        seconds_for(llm, time.perf_counter, engine_of(llm).max_step_tokens, 1)
        before = memory_in_use()
        seconds_for(llm, time.perf_counter, context, 1)
        gained, pages = memory_in_use() - before, context * a_token
        print(f"          {context:,} tokens took {gained / 1e6:,.0f} MB with snapshots; pages are {pages / 1e6:,.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=HYBRIDS, choices=CONFIGS)
    parser.add_argument("--quantization", choices=("int8", "int4", "fp8"))
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--context", type=int, default=4096, help="of the prompt whose memory is measured; 0 for none")
    parser.add_argument("--cpu-time", action="store_true", help="count the process's CPU time, not the clock's")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter

    def bytes_a_second(llm):
        return products(llm, 1).bytes * args.new_tokens / seconds_for(llm, clock, 1, args.new_tokens)

    def flops_a_second(llm):
        return products(llm, args.prompt_tokens).flops / seconds_for(llm, clock, args.prompt_tokens, 1)

    llama = load(LLAMA, args.quantization)
    for name in args.models:
        print(f"{name} (medians of the turns)")
        with load(CONFIGS[name], args.quantization) as llm:
            report_memory(llm, args.context)  # first, while the pool's state slots are still untouched
            compare("decode", "GB/s", bytes_a_second, llm, llama, args.turns)
            compare("prefill", "GFLOP/s", flops_a_second, llm, llama, args.turns)


if __name__ == "__main__":
    main()
