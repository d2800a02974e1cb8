"""Time per token, bandwidth utilization and prefill rate, through `LLM.generate`, as jobs."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
from models import Config, blueprint_of, bytes_read, random_prompts, write_folder
from workers import Job, allocate_as_users_do, turn

from pallasite import LLM, SamplingParams
from pallasite.plan.hardware import card_of_kind
from pallasite.runtime.execution.program_keys import Forward, Sample

BYTES_A_WEIGHT = {None: 2, "int8": 1, "fp8": 1, "int4": 0.65}
SPARE_GIGABYTES = 7.5  # for the pool and the working space
SAMPLERS: dict[str, dict[str, Any]] = {
    "temperature": {"temperature": 0.8},
    "top_p": {"temperature": 0.8, "top_p": 0.9, "top_k": 50},
    "logprobs": {"temperature": 0.8, "logprobs": 5, "presence_penalty": 0.5},
}
Generate = Callable[[int, int, int], Any]  # given the batch size, the prompts' length and the tokens to generate


class Workload(NamedTuple):
    batches: tuple[int, ...] = (1, 16, 64)
    prompt: int = 256
    few: int = 16
    many: int = 80
    prefill: int = 2048
    samplers: tuple[tuple[str, dict[str, Any]], ...] = tuple(SAMPLERS.items())

    def prompt_for(self, batch: int) -> int:
        """A batch's prompts fit in one step, so that its requests decode together and few buckets need compiling."""
        return min(self.prompt, self.prefill // batch)


def speed_waves(config: Config, gigabytes: float, with_transformers: bool, smoke: bool) -> Iterator[list[Job]]:
    """As many engines at once as fit on the card, since they take far longer to compile than to time."""
    work = Workload((1,), 4, 2, 10, 8) if smoke else Workload()
    model = blueprint_of(config).config
    billions = (
        (len(model.layers) * (3 * model.mlp_width + 2.5 * model.width) + 2 * model.vocab_size) * model.width / 1e9
    )
    wave: list[Job] = []
    taken = 0.0
    for format, kernels in [*((format, "auto") for format in BYTES_A_WEIGHT), (None, "xla")][: 1 if smoke else None]:
        share = min((billions * BYTES_A_WEIGHT[format] + SPARE_GIGABYTES) / gigabytes, 0.9)
        if taken + share > 0.9:
            yield wave
            wave, taken = [], 0.0
        options = {"quantization": format, "kernels": kernels, "gpu_memory_utilization": share}
        wave.append((f"speed {format or '16-bit'} {kernels}", partial(engine_speed, config, work, options)))
        taken += share
    peers = [("speed transformers", partial(_transformers_speed, config, work))] if with_transformers else []
    yield from [wave + peers] if taken < 0.45 else filter(None, [wave, peers])


def start_engine(config: Config, work: Workload, options: dict[str, Any]) -> tuple[LLM, dict[str, Any]]:
    allocate_as_users_do()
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


def engine_speed(config: Config, work: Workload, options: dict[str, Any]) -> dict[str, Any]:
    llm, report = start_engine(config, work, options)
    with turn(alone=True):
        report |= _rates(partial(generate_with, llm), work)
        for name, settings in work.samplers if options["quantization"] is None and options["kernels"] == "auto" else ():
            report[f"batch_1_{name}_ms"] = token_milliseconds(partial(generate_with, llm, **settings), 1, work)
    report["weights_gb_per_s"] = rate = round(bytes_read(llm._engine.model) / report["batch_1_ms"] / 1e6)
    if card := card_of_kind(jax.devices()[0].device_kind):
        report["bandwidth_utilization"] = round(rate / card.gigabytes_per_second, 3)
    return report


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


def _transformers_speed(config: Config, work: Workload) -> dict[str, Any]:
    """Its `generate` as it comes: not compiled, and with a growing cache."""
    with turn(alone=False):
        import torch
        import transformers

        settings = transformers.AutoConfig.from_pretrained(write_folder(config, tokenizer=False))
        with torch.device("cuda"):
            model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).eval()
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for every new length

    def generate(batch: int, prompt: int, tokens: int) -> None:
        ids = torch.randint(3, 2000, (batch, prompt), device="cuda")
        model.generate(ids, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens, pad_token_id=0).cpu()

    with turn(alone=True):
        return _rates(generate, work) | {"version": transformers.__version__}
