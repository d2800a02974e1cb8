"""Times one sequence's decoding in a top-2-of-8 model and in a dense model of the same active size, in turns.

Both have random weights, and are several times larger than a CPU's caches. Run it on a quiet machine.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

from pallasite import LLM, SamplingParams

EXPERTS, ACTIVE, VOCABULARY, TOKENS = 8, 2, 2048, 48


def write_model(folder, width, layers, sparse):
    inner = width * 7 // 2  # Mixtral's proportions
    config = {
        "model_type": "mixtral" if sparse else "llama",
        "vocab_size": VOCABULARY,  # small, so that the head, which both have, hides little of the difference
        "hidden_size": width,
        "intermediate_size": inner if sparse else ACTIVE * inner,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 128,
        "num_key_value_heads": width // 512,
    }
    if sparse:
        config |= {"num_local_experts": EXPERTS, "num_experts_per_tok": ACTIVE}
    words = {"type": "BPE", "vocab": {chr(256 + id): id for id in range(VOCABULARY)}, "merges": []}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "added_tokens": [], "model": words}))
    return folder


def milliseconds_a_token(llm, seed):
    params = SamplingParams(max_tokens=TOKENS, temperature=0, frequency_penalty=2, ignore_eos=True)  # varied routes
    start = time.perf_counter()
    llm.generate({"prompt_token_ids": [seed]}, params, use_tqdm=False)
    return (time.perf_counter() - start) / TOKENS * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024, choices=(512, 1024, 2048, 4096))
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--quantization", choices=("int8", "int4", "fp8"))
    parser.add_argument("--turns", type=int, default=7)
    args = parser.parse_args()
    options = {"load_format": "dummy", "quantization": args.quantization, "kv_cache_memory_bytes": 1 << 27}
    llms = {}
    for name in ("dense", "experts"):
        with tempfile.TemporaryDirectory() as folder:
            model = write_model(Path(folder), args.width, args.layers, sparse=name == "experts")
            llms[name] = LLM(model, max_model_len=256, **options)
        milliseconds_a_token(llms[name], 0)  # compiles
    turns = [[milliseconds_a_token(llm, turn + 1) for llm in llms.values()] for turn in range(args.turns)]
    for name, times in zip(llms, zip(*turns, strict=True), strict=True):
        print(f"{name:8} {statistics.median(times):6.2f} ms a token ({min(times):.2f} to {max(times):.2f})")
    print(f"ratio    {statistics.median(experts / dense for dense, experts in turns):6.2f} (median of the turns)")


if __name__ == "__main__":
    main()
