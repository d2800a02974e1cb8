"""Measure how far each build of the CPU kernels moves logprobs from those of dtype="float32".

The portable build rounds only its cache, to float16.
"""

import argparse
from pathlib import Path

import numpy as np

from pallasite import LLM
from pallasite.cpu_kernels.library import runnable_instruction_sets

NUM_TOKENS = 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help=f"a file whose first {NUM_TOKENS:,} tokens are scored")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization")
    args = parser.parse_args()
    with LLM(args.model, dtype="float32", quantization=args.quantization) as llm:
        prompt = {"prompt_token_ids": llm.get_tokenizer().encode(args.text.read_text("utf-8-sig"))[:NUM_TOKENS]}
        [exact] = llm.score(prompt)
    for build in runnable_instruction_sets():
        with LLM(args.model, kernels=build, quantization=args.quantization) as llm:
            [logprobs] = llm.score(prompt)
        difference = exact - logprobs
        mean, perplexity_ratio = np.nanmean(np.abs(difference)), np.exp(np.nanmean(difference))
        print(f"{build}: a logprob moves by {mean:.4f} on average, and the perplexity by {perplexity_ratio - 1:+.3%}")


if __name__ == "__main__":
    main()
