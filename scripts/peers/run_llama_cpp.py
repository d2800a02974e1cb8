"""Times llama.cpp for compare.py. Arguments: THREADS FILE, and TYPE SOURCE if the file may still have to be made."""

import ctypes
import sys
import time
from pathlib import Path

import llama_cpp
import numpy as np
from workloads import DECODE_STEPS, Engine, Prompts, cost_of_loading, print_figures


class LlamaCpp(Engine):
    def __init__(self, gguf_file: str, threads: int) -> None:
        self.threads = threads
        llama_cpp.llama_backend_init()
        with cost_of_loading() as self.loading:
            params = llama_cpp.llama_model_default_params()
            self.model = llama_cpp.llama_model_load_from_file(gguf_file.encode(), params)
        self.vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        self.batch = llama_cpp.llama_batch_init(4096, 0, 1)

    def seconds(self, prompts: Prompts, new_tokens: int) -> float:
        return sum(self._run(prompts, new_tokens - 1, flash_attention=True))

    def decode_seconds(self, prompts: Prompts) -> float:
        # llama.cpp at its best: its flash attention is the slower choice for one sequence.
        return self._run(prompts, DECODE_STEPS, flash_attention=len(prompts) > 1)[1]

    def _run(self, prompts: Prompts, steps: int, flash_attention: bool) -> tuple[float, float]:
        params, length = llama_cpp.llama_context_default_params(), len(prompts[0])
        params.n_ctx, params.n_seq_max, params.n_batch = len(prompts) * (length + 128), len(prompts), 4096
        params.n_threads = params.n_threads_batch = self.threads
        params.flash_attn_type = int(flash_attention)
        context, start = llama_cpp.llama_init_from_model(self.model, params), time.perf_counter()
        tokens, prefilled = self._feed(context, prompts, 0), time.perf_counter()
        for step in range(steps):
            tokens = self._feed(context, tokens, length + step)
        end = time.perf_counter()
        llama_cpp.llama_free(context)
        return prefilled - start, end - prefilled

    def _feed(self, context: object, chunks: Prompts, position: int) -> Prompts:
        batch, length = self.batch, len(chunks[0])
        batch.n_tokens = len(chunks) * length
        for row in range(batch.n_tokens):
            sequence, offset = divmod(row, length)
            batch.token[row], batch.pos[row] = chunks[sequence][offset], position + offset
            batch.n_seq_id[row], batch.seq_id[row][0], batch.logits[row] = 1, sequence, offset == length - 1
        if llama_cpp.llama_decode(context, batch):
            raise RuntimeError("llama.cpp failed to decode")
        logits = (llama_cpp.llama_get_logits_ith(context, row) for row in range(length - 1, batch.n_tokens, length))
        return [[int(np.ctypeslib.as_array(row, (self.vocab_size,)).argmax())] for row in logits]


def quantize(source: str, type_name: str, file: str) -> None:
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{type_name}")
    if llama_cpp.llama_model_quantize(source.encode(), file.encode(), ctypes.byref(params)):
        raise RuntimeError("llama.cpp failed to quantize")


if __name__ == "__main__":
    threads, file, *recipe = sys.argv[1:]
    if not Path(file).exists():
        type_name, source = recipe
        quantize(source, type_name, file)
    print_figures(LlamaCpp(file, int(threads)))
