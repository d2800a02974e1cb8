"""Time Pallasite and llama.cpp on the same weights, in turns, and print a table of tokens a second.

Run it on an idle machine, after `pip install llama-cpp-python gguf`, which compiles llama.cpp for this processor.
It converts Llama-architecture checkpoints only. With `--gguf FILE ...` both engines read those very files, and the
table also has the time that loading takes, and the peak of memory above that of the imported engine.
"""

import argparse
import ctypes
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

PEER_FORMATS = {"16-bit": "F16", "int8": "Q8_0", "int4": "Q4_0"}
PREFILL_TOKENS, DECODE_STEPS = 512, 48
DECODES = {"decode x1": (1, 128), "decode x16": (16, 128), "decode x1 at 2k": (1, 2048)}  # sequences, context

Prompts = list[list[int]]


@contextmanager
def cost_of_loading() -> Iterator[dict[str, float]]:
    """The result is filled in when the block ends."""
    cost: dict[str, float] = {}
    start, peak_before = time.perf_counter(), peak_megabytes()
    yield cost
    cost |= {"load, s": time.perf_counter() - start, "peak memory of loading, MB": peak_megabytes() - peak_before}


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


class Pallasite:
    def __init__(self, model: str, format: str | None) -> None:
        import jax

        from pallasite import LLM

        jax.jit(lambda x: x + 1)(1).block_until_ready()  # JAX's own memory includes its compiler
        with cost_of_loading() as self.loading:
            self.llm = LLM(model, quantization=None if format == "16-bit" else format)

    def prefill_seconds(self, prompts: Prompts, tokens: int = 1) -> float:
        from pallasite import SamplingParams

        params, start = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True), time.perf_counter()
        self.llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return time.perf_counter() - start

    def decode_seconds(self, prompts: Prompts) -> float:
        for tokens in (4, 1):  # fill the prefix cache and compile, so that the difference is decoding alone
            self.prefill_seconds(prompts, tokens)
        return self.prefill_seconds(prompts, 1 + DECODE_STEPS) - self.prefill_seconds(prompts)


class LlamaCpp:
    def __init__(self, gguf_file: str, threads: int) -> None:
        import llama_cpp

        self.c, self.threads = llama_cpp, threads
        llama_cpp.llama_backend_init()
        with cost_of_loading() as self.loading:
            params = llama_cpp.llama_model_default_params()
            self.model = llama_cpp.llama_model_load_from_file(gguf_file.encode(), params)
        self.vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        self.batch = llama_cpp.llama_batch_init(4096, 0, 1)

    def prefill_seconds(self, prompts: Prompts) -> float:
        return self._run(prompts, steps=0, flash_attention=True)[0]

    def decode_seconds(self, prompts: Prompts) -> float:
        # llama.cpp at its best: its flash attention is the slower choice for one sequence.
        return self._run(prompts, DECODE_STEPS, flash_attention=len(prompts) > 1)[1]

    def _run(self, prompts: Prompts, steps: int, flash_attention: bool) -> tuple[float, float]:
        params, length = self.c.llama_context_default_params(), len(prompts[0])
        params.n_ctx, params.n_seq_max, params.n_batch = len(prompts) * (length + 128), len(prompts), 4096
        params.n_threads = params.n_threads_batch = self.threads
        params.flash_attn_type = int(flash_attention)
        context, start = self.c.llama_init_from_model(self.model, params), time.perf_counter()
        tokens, prefilled = self._feed(context, prompts, 0), time.perf_counter()
        for step in range(steps):
            tokens = self._feed(context, tokens, length + step)
        end = time.perf_counter()
        self.c.llama_free(context)
        return prefilled - start, end - prefilled

    def _feed(self, context: object, chunks: Prompts, position: int) -> Prompts:
        batch, length = self.batch, len(chunks[0])
        batch.n_tokens = len(chunks) * length
        for row in range(batch.n_tokens):
            sequence, offset = divmod(row, length)
            batch.token[row], batch.pos[row] = chunks[sequence][offset], position + offset
            batch.n_seq_id[row], batch.seq_id[row][0], batch.logits[row] = 1, sequence, offset == length - 1
        if self.c.llama_decode(context, batch):
            raise RuntimeError("llama.cpp failed to decode")
        logits = (self.c.llama_get_logits_ith(context, row) for row in range(length - 1, batch.n_tokens, length))
        return [[int(np.ctypeslib.as_array(row, (self.vocab_size,)).argmax())] for row in logits]


def write_gguf(model: str, format: str, path: Path) -> None:
    """The prompts are token ids and only the time is kept, so the file has no tokenizer and its own rotary order."""
    import gguf
    import llama_cpp
    from safetensors.numpy import load_file

    from pallasite.model.checkpoints.hub import weight_files
    from pallasite.model.checkpoints.loading import Blueprint

    blueprint, half = Blueprint.find(model), path.with_suffix(".f16")
    config = blueprint.config
    [spec] = config.attention_specs
    writer = gguf.GGUFWriter(half, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.context_length)
    writer.add_embedding_length(config.width)
    writer.add_block_count(len(config.layers))
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_head_count(spec.heads)
    writer.add_head_count_kv(spec.kv_heads)
    writer.add_layer_norm_rms_eps(config.head.norm.eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(config.layers))
    for file in weight_files(blueprint.folder):
        for name, tensor in load_file(file).items():
            writer.add_tensor(names.get_name(name, (".weight",)), tensor.astype("f4" if tensor.ndim == 1 else "f2"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{PEER_FORMATS[format]}")
    if llama_cpp.llama_model_quantize(bytes(half), bytes(path), ctypes.byref(params)):
        raise RuntimeError("llama.cpp failed to quantize")


def rates_of(engine: Pallasite | LlamaCpp) -> dict[str, float]:
    def prompts(count: int, length: int) -> Prompts:
        return np.random.default_rng().integers(100, 30_000, (count, length)).tolist()

    engine.prefill_seconds(prompts(1, PREFILL_TOKENS))
    rates = {f"prefill {PREFILL_TOKENS}": PREFILL_TOKENS / engine.prefill_seconds(prompts(1, PREFILL_TOKENS))}
    return rates | {name: n * DECODE_STEPS / engine.decode_seconds(prompts(n, at)) for name, (n, at) in DECODES.items()}


def in_own_process(*job: object, python: str = sys.executable) -> dict[str, float]:
    """So that no idle thread pool disturbs the other engine."""
    done = subprocess.run([python, __file__, "--job", *map(str, job)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{job[0]} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--formats", nargs="+", default=list(PEER_FORMATS), choices=list(PEER_FORMATS))
    parser.add_argument("--gguf", nargs="+", type=Path, metavar="FILE", help="in place of the model and its formats")
    parser.add_argument("--peer-python", default=sys.executable, help="the Python that has llama-cpp-python")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--job", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    match args.job:
        case ["convert", model, format, path]:
            return print(json.dumps(write_gguf(model, format, Path(path))))
        case ["pallasite", model, format]:
            return print(json.dumps(rates_of(Pallasite(model, format))))
        case ["pallasite on file", path]:
            ours = Pallasite(path, None)
            return print(json.dumps(rates_of(ours) | ours.loading))
        case ["llama.cpp on file", path, threads]:
            peer = LlamaCpp(path, int(threads))
            return print(json.dumps(rates_of(peer) | peer.loading))
        case ["llama.cpp", path, threads]:
            return print(json.dumps(rates_of(LlamaCpp(path, int(threads)))))

    from pallasite.cpu_kernels.machine import usable_cores

    def compare(label: str, own_job: tuple[object, ...], peer_job: tuple[object, ...]) -> None:
        rounds = [
            (in_own_process(*own_job), in_own_process(*peer_job, usable_cores(), python=args.peer_python))
            for _ in range(args.rounds)
        ]
        for work in rounds[0][0]:
            ours, theirs = (statistics.median(pair[side][work] for pair in rounds) for side in (0, 1))
            ratio = statistics.median(a[work] / b[work] for a, b in rounds)
            print(f"| {label} | {work} | {ours:.1f} | {theirs:.1f} | {ratio:.2f} |", flush=True)

    print("| Weights | Work | Pallasite | llama.cpp | Ratio |\n|---|---|---|---|---|")
    for path in args.gguf or ():
        label = f"{path.name}, {path.stat().st_size / 1e6:,.0f} MB"
        compare(label, ("pallasite on file", path), ("llama.cpp on file", path))
    for format in () if args.gguf else args.formats:
        with tempfile.TemporaryDirectory() as folder:
            in_own_process("convert", args.model, format, path := Path(folder, "model.gguf"))
            compare(format, ("pallasite", args.model, format), ("llama.cpp", path))
    return None


if __name__ == "__main__":
    main()
