"""Times llama.cpp for compare.py. Arguments: THREADS FILE."""

import sys
import time
from collections.abc import Callable

import llama_cpp
import numpy as np
from workloads import DECODE_STEPS, Engine, Prompts, answer_orders, cost_of_loading


class LlamaCpp(Engine):
    def __init__(self, gguf_file: str, threads: int) -> None:
        self.threads = threads
        self.context = self.context_settings = None
        llama_cpp.llama_backend_init()
        with cost_of_loading() as self.loading:
            params = llama_cpp.llama_model_default_params()
            self.model = llama_cpp.llama_model_load_from_file(gguf_file.encode(), params)
        if not self.model:
            raise RuntimeError(f"llama.cpp failed to load {gguf_file}")
        self.vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        self.batch = llama_cpp.llama_batch_init(4096, 0, 1)

    def seconds(self, prompts: Prompts, new_tokens: int) -> float:
        self._start_context(prompts, flash_attention=True)
        start = time.perf_counter()
        self._decode(self._feed(prompts, 0), len(prompts[0]), new_tokens - 1)
        return time.perf_counter() - start

    def decoder(self, prompts: Prompts) -> Callable[[], float]:
        # llama.cpp at its best: its flash attention is the slower choice for one sequence.
        self._start_context(prompts, flash_attention=len(prompts) > 1)
        first_tokens, length = self._feed(prompts, 0), len(prompts[0])

        def seconds() -> float:
            llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), -1, length, -1)
            start = time.perf_counter()
            self._decode(first_tokens, length, DECODE_STEPS)
            return time.perf_counter() - start

        return seconds

    def _start_context(self, prompts: Prompts, flash_attention: bool) -> None:
        settings = len(prompts), len(prompts[0]), flash_attention
        if settings == self.context_settings:  # its buffers stay warm, as those of the other engines do
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
            return
        self.context_settings = settings
        if self.context:
            llama_cpp.llama_free(self.context)
        params, length = llama_cpp.llama_context_default_params(), len(prompts[0])
        params.n_ctx, params.n_seq_max, params.n_batch = len(prompts) * (length + 128), len(prompts), 4096
        params.n_threads = params.n_threads_batch = self.threads
        params.flash_attn_type = int(flash_attention)
        self.context = llama_cpp.llama_init_from_model(self.model, params)
        if not self.context:
            raise RuntimeError("llama.cpp failed to make a context")

    def _decode(self, tokens: Prompts, position: int, steps: int) -> None:
        for step in range(steps):
            tokens = self._feed(tokens, position + step)

    def _feed(self, chunks: Prompts, position: int) -> Prompts:
        context, batch, length = self.context, self.batch, len(chunks[0])
        batch.n_tokens = len(chunks) * length
        for row in range(batch.n_tokens):
            sequence, offset = divmod(row, length)
            batch.token[row], batch.pos[row] = chunks[sequence][offset], position + offset
            batch.n_seq_id[row], batch.seq_id[row][0], batch.logits[row] = 1, sequence, offset == length - 1
        if llama_cpp.llama_decode(context, batch):
            raise RuntimeError("llama.cpp failed to decode")
        logits = (llama_cpp.llama_get_logits_ith(context, row) for row in range(length - 1, batch.n_tokens, length))
        return [[int(np.ctypeslib.as_array(row, (self.vocab_size,)).argmax())] for row in logits]


if __name__ == "__main__":
    threads, file = sys.argv[1:]
    answer_orders(LlamaCpp(file, int(threads)))
