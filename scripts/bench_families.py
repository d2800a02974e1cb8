"""Times one sequence's decoding in each family, and gives the bytes a second that it reads as a ratio to Llama's.

Models have random weights at their real widths, with few layers and a small vocabulary. Each takes turns with Llama.
Run it on a quiet machine; on a busy one, --cpu-time with PALLASITE_NUM_THREADS=1 still finds a slow path.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

from pallasite import LLM, SamplingParams
from pallasite.llm import engine_of
from pallasite.model.known_sizes import CONFIGS
from pallasite.plan.footprint import Footprint

VOCABULARY, TOKENS = 4096, 32
GEMMA4_TURN = ["sliding_attention"] * 4 + ["full_attention"]


def cut(name, layers, **changes):
    return CONFIGS[name] | {"num_hidden_layers": layers, "vocab_size": VOCABULARY} | changes


# Each reads about a gigabyte for a token in 16 bits, or as much as fits beside its idle experts.
LLAMA = cut("smollm2-1.7b", 8)
FAMILIES = {
    "gemma4": cut(
        "gemma-4-e2b", 10, layer_types=GEMMA4_TURN * 2, num_kv_shared_layers=5, vocab_size_per_layer_input=VOCABULARY
    ),
    "gemma4_experts": cut("gemma-4-26b-a4b", 6, num_experts=32),
    "gpt_oss": cut("gpt-oss-20b", 4, num_local_experts=16),
    "phi3": cut("phi-4-mini", 5),
    "smollm3": cut("smollm3-3b", 8),
    "olmo2": cut("olmo-2-1b", 8),
    "olmo3": cut("olmo-3-7b", 4),
    "granite": cut("granite-3.3-8b", 3),
    "ministral3": cut("ministral-3-8b", 3),
    "gpt_neox": cut("pythia-1.4b", 10),
}


def load(config, quantization):
    words = {"type": "BPE", "vocab": {chr(256 + id): id for id in range(VOCABULARY)}, "merges": []}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        Path(folder, "tokenizer.json").write_text(json.dumps({"version": "1.0", "added_tokens": [], "model": words}))
        options = {"dtype": "bfloat16", "quantization": quantization, "kv_cache_memory_bytes": 1 << 27}
        return LLM(folder, load_format="dummy", max_model_len=256, **options)


def bytes_a_token(llm):
    """The weights that one token reads: neither the tables that it looks up nor the experts that it passes over."""
    model = engine_of(llm).model
    return Footprint(model.config, model.ops, model.formats, model.cache_dtype, 1).products(tokens=1, rows=1).bytes


def gigabytes_a_second(llm, clock, seed):
    params = SamplingParams(max_tokens=TOKENS, temperature=0, frequency_penalty=2, ignore_eos=True)  # varied routes
    start = clock()
    llm.generate({"prompt_token_ids": [seed]}, params, use_tqdm=False)
    seconds = clock() - start
    return bytes_a_token(llm) * TOKENS / seconds / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", default=list(FAMILIES), choices=FAMILIES)
    parser.add_argument("--quantization", choices=("int8", "int4", "fp8"))
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="count the process's CPU time, not the clock's")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    llama = load(LLAMA, args.quantization)
    print(f"{'family':16}{'MB a token':>11}{'GB/s':>7}{'Llama':>7}{'ratio':>7}   (medians of the turns)")
    for name in args.families:
        with load(FAMILIES[name], args.quantization) as llm:
            # The first turn compiles.
            _, *turns = [
                [gigabytes_a_second(each, clock, turn) for each in (llm, llama)] for turn in range(args.turns + 1)
            ]
            own, llamas = map(statistics.median, zip(*turns, strict=True))
            ratio = statistics.median(ours / theirs for ours, theirs in turns)
            print(f"{name:16}{bytes_a_token(llm) / 1e6:11,.0f}{own:7.1f}{llamas:7.1f}{ratio:7.2f}", flush=True)


if __name__ == "__main__":
    main()
