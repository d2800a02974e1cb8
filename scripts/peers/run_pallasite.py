"""Times Pallasite for compare.py. Arguments: MODEL [QUANTIZATION]."""

import statistics
import sys
import time
import timeit

import jax
from workloads import DECODE_STEPS, Engine, Figures, Prompts, answer_orders, cost_of_loading

from pallasite import LLM, SamplingParams
from pallasite.llm import engine_of
from pallasite.plan.footprint import Footprint
from pallasite.plan.peaks import cpu_stream


class Pallasite(Engine):
    def __init__(self, model: str, quantization: str | None = None) -> None:
        jax.jit(lambda x: x + 1)(1).block_until_ready()  # JAX's own memory includes its compiler
        with cost_of_loading() as self.loading:
            self.llm = LLM(model, quantization=quantization)
        self.stream, self.streamed_bytes = cpu_stream()

    def seconds(self, prompts: Prompts, new_tokens: int) -> float:
        params, start = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True), time.perf_counter()
        self.llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return time.perf_counter() - start

    def limit(self, count: int, context: int) -> Figures:
        model = engine_of(self.llm).model
        footprint = Footprint(model.config, model.ops, model.formats, model.cache_dtype, step_tokens=1)
        step = footprint.products(count, count) + footprint.attention(context + DECODE_STEPS // 2, 1) * count
        return {"limit": count * self._bandwidth() / step.bytes}

    def _bandwidth(self) -> float:
        seconds = timeit.repeat(lambda: jax.block_until_ready(self.stream()), number=1, repeat=5)
        return self.streamed_bytes / statistics.median(seconds)


if __name__ == "__main__":
    answer_orders(Pallasite(*sys.argv[1:]))
