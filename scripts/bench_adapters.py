"""Times sixteen sequences over four LoRA adapters against the same model with no slots for adapters, in turns.

The adapters are random, and change every linear module of the layers. Run it on a quiet machine.
"""

import argparse
import statistics
import tempfile
import time

import jax
import numpy as np

from pallasite import LLM, LoRARequest, SamplingParams


def random_adapters(llm, count, rank):
    random, blank = np.random.default_rng(0), llm.lora_model().new_adapter(rank)
    return [jax.tree.map(lambda a: random.normal(0, 0.01, a.shape).astype(np.float32), blank) for _ in range(count)]


def tokens_a_second(llm, choices, prompt_tokens, new_tokens, turn):
    """Over the whole call, and while every sequence decodes."""
    token_ids = np.random.default_rng(turn).integers(100, 1000, (len(choices), prompt_tokens))
    prompts = [{"prompt_token_ids": ids} for ids in token_ids.tolist()]
    params = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)
    start = time.perf_counter()
    results = llm.generate(prompts, params, lora_request=choices, use_tqdm=False)
    seconds = time.perf_counter() - start
    step_seconds = min(result.metrics.time_per_output_token for result in results)
    return {"whole call": len(prompts) * new_tokens / seconds, "decoding": len(prompts) / step_seconds}


def saved(llm, adapters, folder):
    for number, adapter in enumerate(adapters):
        llm.lora_model().save_adapter(adapter, f"{folder}/{number}")
    return [LoRARequest(str(number), 1 + number, f"{folder}/{number}") for number in range(len(adapters))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization")
    parser.add_argument("--sequences", type=int, default=16)
    parser.add_argument("--adapters", type=int, default=4)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--prompt-tokens", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    options = {"quantization": args.quantization, "max_model_len": args.prompt_tokens + args.new_tokens}
    base = LLM(args.model, **options)
    adapted = LLM(args.model, enable_lora=True, max_loras=args.adapters, max_lora_rank=args.rank, **options)

    with tempfile.TemporaryDirectory() as folder:
        requests = saved(base, random_adapters(base, args.adapters, args.rank), folder)
        runs = {
            "base": (base, [None] * args.sequences),
            "adapters": (adapted, [requests[number % args.adapters] for number in range(args.sequences)]),
        }
        for run in runs.values():
            tokens_a_second(*run, args.prompt_tokens, new_tokens=3, turn=0)  # compiles, and loads the adapters
        turns = [
            {name: tokens_a_second(*run, args.prompt_tokens, args.new_tokens, 1 + turn) for name, run in runs.items()}
            for turn in range(args.turns)
        ]

    for phase in ("decoding", "whole call"):
        speeds = [f"{name} {statistics.median(turn[name][phase] for turn in turns):6.1f}" for name in runs]
        shares = sorted(turn["adapters"][phase] / turn["base"][phase] for turn in turns)
        kept = f"{statistics.median(shares):.0%} kept ({shares[0]:.0%} to {shares[-1]:.0%})"
        print(f"{phase:10}  {'  '.join(speeds)} tokens a second: {kept}")


if __name__ == "__main__":
    main()
