"""Time per token, bandwidth utilization and prefill rate, through `LLM.generate`, as jobs."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
from models import Config, blueprint_of, bytes_read, random_prompts, write_folder
from profiles import keep_cuda_graphs_in_profiles, profile
from workers import Job, add_xla_flag, allocate_as_users_do, turn

from pallasite import LLM, SamplingParams
from pallasite.model.ops.gpu.plain import PlainGpuOps
from pallasite.plan.hardware import card_of_kind
from pallasite.runtime.execution.model_runner import ModelRunner, Step
from pallasite.runtime.execution.program_keys import Forward, Sample
from pallasite.runtime.scheduling.pace import Arithmetic

BYTES_A_WEIGHT = {None: 2, "int8": 1, "fp8": 1, "int4": 0.65}
T4_FORMATS = (None, "int8", "int4")
MOST_OF_THE_CARD = 0.85  # the rest is for CUDA's contexts, and for the comparisons with transformers
SPARE_GIGABYTES = 7.5  # for the pool and the working space
SAMPLERS: dict[str, dict[str, Any]] = {
    "logprobs": {"temperature": 0.8, "logprobs": 5},
    "top_p_and_penalty": {"temperature": 0.8, "top_p": 0.9, "top_k": 50, "presence_penalty": 0.5},
}
Generate = Callable[[int, int, int], Any]  # given the batch size, the prompts' length and the tokens to generate


class Workload(NamedTuple):
    batches: tuple[int, ...] = (1, 16, 64)
    prompt: int = 256
    few: int = 16
    many: int = 80
    prefill: int = 2048

    def prompt_for(self, batch: int) -> int:
        """A batch's prompts fit in one step, so that its requests decode together and few buckets need compiling."""
        return min(self.prompt, self.prefill // batch)


TINY_WORKLOAD = Workload((1,), 4, 2, 10, 8)


def speed_waves(config: Config, work: Workload, gigabytes: float, profiles: Path) -> Iterator[list[Job]]:
    """As many engines at once as fit on the card, since they take far longer to compile than to time."""
    model = blueprint_of(config).config
    billions = (
        (len(model.layers) * (3 * model.mlp_width + 2.5 * model.width) + 2 * model.vocab_size) * model.width / 1e9
    )
    for label, time_it, formats in [("", engine_speed, BYTES_A_WEIGHT), (" as on a T4", _t4_speed, T4_FORMATS)]:
        wave: list[Job] = []
        taken = 0.0
        for format in formats:
            share = min((billions * BYTES_A_WEIGHT[format] + SPARE_GIGABYTES) / gigabytes, MOST_OF_THE_CARD)
            if taken + share > MOST_OF_THE_CARD:
                yield wave
                wave, taken = [], 0.0
            options = {"quantization": format, "gpu_memory_utilization": share}
            name = f"speed {format or '16-bit'}{label}"
            wave.append((name, partial(time_it, config, work, options, profiles / name.replace(" ", "-"))))
            taken += share
        yield wave


def start_engine(config: Config, work: Workload, options: dict[str, Any]) -> tuple[LLM, dict[str, Any]]:
    allocate_as_users_do()
    keep_cuda_graphs_in_profiles()
    with turn(alone=False):
        start = time.perf_counter()
        limits = {"max_num_seqs": max(work.batches), "max_num_batched_tokens": work.prefill}
        llm = LLM(write_folder(config), load_format="dummy", enable_prefix_caching=False, **limits, **options)
        loaded = time.perf_counter()
        buckets = {work.prefill, *work.batches, *(batch * work.prompt_for(batch) for batch in work.batches)}
        runner = llm._engine._loop.runner
        samplers = [Sample(batch, runner.programs.sampler_levels[0]) for batch in work.batches]
        runner.worker.compile([*map(Forward, buckets), *samplers])
        return llm, {"load_seconds": round(loaded - start), "compile_seconds": round(time.perf_counter() - loaded)}


def generate_with(llm: LLM, batch: int, prompt: int, tokens: int, temperature: float = 0, **settings: Any) -> None:
    params = SamplingParams(max_tokens=tokens, ignore_eos=True, temperature=temperature, **settings)
    llm.generate(random_prompts([prompt] * batch), params, use_tqdm=False)


def engine_speed(config: Config, work: Workload, options: dict[str, Any], profiles: Path) -> Iterator[dict[str, Any]]:
    llm, start_seconds = start_engine(config, work, options)
    generate = partial(generate_with, llm)
    with turn(alone=True):
        rates = _rates(generate, work) | {"batch_1_host_ms": _host_milliseconds(generate, work)}
        yield start_seconds | rates | _shares_of_the_card(llm, work, rates)
        for name, settings in SAMPLERS.items() if options["quantization"] is None else ():
            sampling = partial(generate, **settings)
            milliseconds = token_milliseconds(sampling, 1, work)
            yield {f"batch_1_{name}_ms": milliseconds, "host_ms": _host_milliseconds(sampling, work)}
        # Last, since the profiler leaves launches slower.
        yield {"batch_1_microseconds": profile(partial(generate, 1, work.prompt_for(1), work.few), profiles / "decode")}
        yield {"prefill_microseconds": profile(partial(generate, 1, work.prefill, 1), profiles / "prefill")}


def _shares_of_the_card(llm: LLM, work: Workload, rates: dict[str, float]) -> dict[str, float]:
    """Of its datasheet's bandwidth and arithmetic."""
    model, card = llm._engine.model, card_of_kind(jax.devices()[0].device_kind)
    gigabytes = bytes_read(model) / rates["batch_1_ms"] / 1e6
    teraflops = Arithmetic.of(model).flops(range(work.prefill)) / work.prefill * rates["prefill_tokens_per_s"] / 1e12
    report = {"weights_gb_per_s": round(gigabytes), "prefill_teraflops": round(teraflops)}
    if card is None:
        return report
    shares = {"bandwidth": gigabytes / card.gigabytes_per_second, "flops": teraflops / card.half_teraflops}
    return report | {f"{name}_utilization": round(share, 3) for name, share in shares.items()}


def _t4_speed(config: Config, work: Workload, options: dict[str, Any], profiles: Path) -> Iterator[dict[str, Any]]:
    """On a newer card: neither our kernels nor XLA's own Triton products."""
    add_xla_flag("--xla_gpu_enable_triton_gemm=false")
    with mock.patch("pallasite.model.checkpoints.loading.choose_ops", return_value=(PlainGpuOps("float16"), [])):
        yield from engine_speed(config, work, options | {"dtype": "float16"}, profiles)


def _host_milliseconds(generate: Generate, work: Workload) -> float:
    """Of a token's time, the part that the host does not spend waiting for results. If that is all, it is not ahead."""
    collect, waits = ModelRunner.collect, []

    def timed_collect(runner: ModelRunner, step: Step) -> Any:
        start = time.perf_counter()
        jax.block_until_ready([result.array for result in step.results])
        waits.append(time.perf_counter() - start)
        return collect(runner, step)

    with mock.patch.object(ModelRunner, "collect", timed_collect):
        start = time.perf_counter()
        generate(1, work.prompt_for(1), work.many)
        return round((time.perf_counter() - start - sum(waits)) / work.many * 1e3, 3)


def token_milliseconds(generate: Generate, batch: int, work: Workload) -> float:
    """The difference between a long and a short answer leaves out the prefill."""
    prompt = work.prompt_for(batch)
    few, many = (_seconds(partial(generate, batch, prompt, tokens)) for tokens in (work.few, work.many))
    return round((many - few) / (work.many - work.few) * 1e3, 3)


def _rates(generate: Generate, work: Workload) -> dict[str, float]:
    rates = {f"batch_{batch}_ms": token_milliseconds(generate, batch, work) for batch in work.batches}
    return rates | {"prefill_tokens_per_s": round(work.prefill / _seconds(partial(generate, 1, work.prefill, 1)))}


def _seconds(function: Callable[[], Any]) -> float:
    times = []
    for _ in range(2):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def transformers_speed(config: Config, work: Workload, device: str) -> dict[str, Any]:
    """Its `generate` as it comes: not compiled, and with a growing cache."""
    with turn(alone=False):
        import torch
        import transformers

        settings = transformers.AutoConfig.from_pretrained(write_folder(config, tokenizer=False))
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).eval()
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for every new length

    def generate(batch: int, prompt: int, tokens: int) -> None:
        ids = torch.randint(3, 2000, (batch, prompt), device=device)
        model.generate(ids, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens, pad_token_id=0).cpu()

    with turn(alone=True):
        return _rates(generate, work) | {"version": transformers.__version__}
