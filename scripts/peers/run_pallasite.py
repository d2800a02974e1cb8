"""Times Pallasite for compare.py. Arguments: MODEL [QUANTIZATION]."""

import sys
import time

import jax
from workloads import DECODE_STEPS, DECODES, Engine, Prompts, cost_of_loading, print_figures

from pallasite import LLM, SamplingParams
from pallasite.llm import engine_of
from pallasite.plan.footprint import Footprint
from pallasite.plan.peaks import cpu_bandwidth


class Pallasite(Engine):
    def __init__(self, model: str, quantization: str | None = None) -> None:
        jax.jit(lambda x: x + 1)(1).block_until_ready()  # JAX's own memory includes its compiler
        with cost_of_loading() as self.loading:
            self.llm = LLM(model, quantization=quantization)

    def seconds(self, prompts: Prompts, new_tokens: int) -> float:
        params, start = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True), time.perf_counter()
        self.llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return time.perf_counter() - start

    def limits(self) -> dict[str, float]:
        model = engine_of(self.llm).model
        footprint = Footprint(model.config, model.ops, model.formats, model.cache_dtype, step_tokens=1)

        def step_bytes(count: int, context: int) -> float:
            return (
                footprint.products(count, count) + footprint.attention(context + DECODE_STEPS // 2, 1) * count
            ).bytes

        return {
            work: count * cpu_bandwidth() / step_bytes(count, context) for work, (count, context) in DECODES.items()
        }


if __name__ == "__main__":
    print_figures(Pallasite(*sys.argv[1:]))
