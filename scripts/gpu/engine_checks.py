"""The whole engine, used as a caller uses it, as jobs."""

import contextlib
import io
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from models import SMALL, Config, random_prompts, shrunk, write_folder
from workers import Job, allocate_as_users_do, turn

from pallasite import LLM, BeamSearchParams, SamplingParams
from pallasite.cli import app

GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
PROMPTS = random_prompts([5, 63, 150])
# The largest error of a logprob. Logits are of unit size, and pass through two layers of rounded activations.
TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}
Judge = Callable[[list[int]], np.ndarray]  # for each token after the first: its logprob, and the likeliest one's


def transformers_jobs() -> Iterator[Job]:
    for dtype in reversed(TOLERANCES):
        yield f"engine {dtype} against transformers", partial(_beside_timings, _against_transformers, dtype)


def _beside_timings(job: Callable[..., Any], *arguments: Any) -> Any:
    with turn(alone=False):
        return job(*arguments)


def engine_jobs() -> Iterator[Job]:
    yield "engine sampling", _sampling
    variants = [{"quantization": format} for format in ("int8", "fp8", "int4")]
    for options in [*variants, {"kv_cache_dtype": "int8"}, {"kv_cache_dtype": "fp8"}]:
        yield f"engine {options} against plain XLA", partial(_against_xla, SMALL, options)
    for name in ("mixtral-8x7b", "gemma-3-1b", "qwen3-30b-a3b"):
        yield f"engine small {name} against plain XLA", partial(_against_xla, shrunk(name), {"dtype": "float32"})
    yield "engine preemption", _preemption
    yield "engine speculation", _speculation
    yield "engine beam search", _beams
    yield "engine doctor", _doctor


def memory_jobs(config: Config) -> Iterator[Job]:
    yield "memory", partial(_two_engines, config | {"num_hidden_layers": 2})


def checked_llm(
    folder: Path, load_format: str = "dummy", kv_cache_memory_bytes: int | None = 2**26, **options: Any
) -> LLM:
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "With .* kernel")  # a fallback would hide the kernel from the check
        return LLM(folder, load_format=load_format, kv_cache_memory_bytes=kv_cache_memory_bytes, **options)


def _tokens(llm: LLM, params: Any, prompts: Any = PROMPTS) -> list[list[int]]:
    return [result.outputs[0].token_ids for result in llm.generate(prompts, params, use_tqdm=False)]


def _compare(llm: LLM, judge: Judge, tolerance: float) -> dict[str, Any]:
    """The judge reads the engine's own greedy text, so one near tie does not change all that follows."""
    errors, regrets = [], []
    for result in llm.generate(PROMPTS, replace(GREEDY, logprobs=0), use_tqdm=False):
        output = result.outputs[0]
        expected, best = judge(result.prompt_token_ids + output.token_ids)[-len(output.token_ids) :].T
        own = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs or (), strict=True)]
        errors.extend(np.abs(own - expected))
        regrets.extend(best - expected)
    assert np.max(errors) <= tolerance and np.max(regrets) <= 2 * tolerance, (np.max(errors), np.max(regrets))
    return {"logprob_error": float(np.max(errors)), "same_tokens": f"{regrets.count(0)} of {len(regrets)}"}


def _against_transformers(dtype: str) -> dict[str, Any]:
    import torch
    import transformers

    folder = write_folder(SMALL)
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder, initializer_range=SMALL["hidden_size"] ** -0.5)
    peer = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).float()
    peer.save_pretrained(folder)

    def judge(ids: list[int]) -> np.ndarray:
        logprobs = peer(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1).detach().numpy()
        return np.stack([logprobs[np.arange(len(logprobs)), ids[1:]], logprobs.max(-1)], -1)

    return _compare(checked_llm(folder, "auto", dtype=dtype), judge, TOLERANCES[dtype])


def _against_xla(config: Config, options: dict[str, Any]) -> dict[str, Any]:
    folder = write_folder(config)
    peer = checked_llm(folder, kernels="xla", **options)

    def judge(ids: list[int]) -> np.ndarray:
        params = SamplingParams(max_tokens=0, prompt_logprobs=1)
        [result] = peer.generate({"prompt_token_ids": ids + [0] * (256 - len(ids))}, params, use_tqdm=False)
        steps = zip(ids, result.prompt_logprobs or (), strict=False)
        return np.array([(step[id].logprob, max(p.logprob for p in step.values())) for id, step in steps if step])

    return _compare(
        checked_llm(folder, **options), judge, 2 * TOLERANCES[options.get("dtype", "bfloat16")]
    )  # both sides round


def _sampling() -> str:
    """Each of a GPU's samplers. Asking for logprobs must change no token."""
    llm = checked_llm(write_folder(SMALL), dtype="float32")
    greedy, base = _tokens(llm, GREEDY), replace(GREEDY, temperature=0.8, seed=1)
    for change in ({}, {"top_k": 5}, {"top_p": 0.3}, {"top_k": 20, "top_p": 0.5, "min_p": 0.1}):
        params = replace(base, **change)
        outputs = [result.outputs[0] for result in llm.generate(PROMPTS, replace(params, logprobs=2), use_tqdm=False)]
        assert greedy != _tokens(llm, params) == [output.token_ids for output in outputs], change
        ranks = [step[id].rank for out in outputs for id, step in zip(out.token_ids, out.logprobs or (), strict=True)]
        assert max(ranks) <= change.get("top_k", np.inf), change
    assert _tokens(llm, replace(base, top_k=1)) == _tokens(llm, replace(base, top_p=0)) == greedy
    assert _tokens(llm, replace(base, logit_bias={7: 100})) == [[7] * 24] * 3
    assert _tokens(llm, replace(base, allowed_token_ids=[9])) == [[9] * 24] * 3
    for prompt, tokens in zip(PROMPTS, _tokens(llm, replace(GREEDY, repetition_penalty=1e3)), strict=True):
        assert len(set(tokens) - set(prompt["prompt_token_ids"])) == len(tokens)
    return repr(llm)


def _preemption() -> int:
    folder, prompts, params = write_folder(SMALL), random_prompts([60] * 4), replace(GREEDY, max_tokens=100)
    cramped = checked_llm(folder, dtype="float32", kv_cache_memory_bytes=6 * 64 * 4096)  # six pages
    results = cramped.generate(prompts, params, use_tqdm=False)
    assert [result.outputs[0].token_ids for result in results] == _tokens(
        checked_llm(folder, dtype="float32"), params, prompts
    )
    preemptions = sum(result.metrics.num_preemptions for result in results)
    assert preemptions
    return preemptions


def _speculation() -> list[float]:
    folder, rates = write_folder(SMALL), []
    params = replace(GREEDY, max_tokens=60, logit_bias={7: 30, 8: 30})  # a text that repeats itself
    expected = _tokens(checked_llm(folder, dtype="float32"), params)
    # The model drafts for itself, since one with other random weights may never agree with it.
    for config in ({"method": "ngram"}, {"model": folder, "quantization": "int4"}):
        llm = checked_llm(folder, dtype="float32", speculative_config=config)
        # Alone too, since in a batch the engine may find drafting not worth its cost.
        together, [alone] = (llm.generate(batch, params, use_tqdm=False) for batch in (PROMPTS, PROMPTS[:1]))
        assert [result.outputs[0].token_ids for result in together] == expected, config
        assert alone.outputs[0].token_ids == expected[0], config
        rates.append(alone.metrics.acceptance_rate or 0)
    assert all(rates), rates
    return rates


def _beams() -> str:
    llm = checked_llm(write_folder(SMALL), dtype="float32")
    for sequence in llm.beam_search(PROMPTS[1], BeamSearchParams(3, 8, ignore_eos=True))[0].sequences:
        [scores] = llm.score({"prompt_token_ids": sequence.tokens})
        assert abs(scores[-8:].sum() - sequence.cum_logprob) < 8 * TOLERANCES["float32"]
    return repr(llm)


def _doctor() -> str:
    with contextlib.redirect_stdout(io.StringIO()) as text:
        app(["doctor"], standalone_mode=False)
    assert jax.devices()[0].device_kind in text.getvalue()
    return text.getvalue()


def _two_engines(config: Config) -> dict[str, Any]:
    """With default options the first fills the GPU, under the heaviest step there is. The second must still load."""
    allocate_as_users_do()
    folder, report = write_folder(config), {}
    heavy = SamplingParams(max_tokens=2, prompt_logprobs=20, top_p=0.5, presence_penalty=1, seed=0, ignore_eos=True)
    engines, outputs = [], []
    for name in ("first", "second"):
        start = time.perf_counter()
        engines.append(checked_llm(folder, kv_cache_memory_bytes=None))
        report[f"{name}_start_seconds"] = round(time.perf_counter() - start, 1)
        report[f"{name}_gigabytes"] = _gigabytes("bytes_in_use")
        outputs.append(_tokens(engines[-1], heavy, random_prompts([2048])))
    assert outputs[0] == outputs[1] == _tokens(engines[0], heavy, random_prompts([2048]))
    return report | {"peak_gigabytes": _gigabytes("peak_bytes_in_use"), "limit_gigabytes": _gigabytes("bytes_limit")}


def _gigabytes(statistic: str) -> float:
    return round((jax.devices()[0].memory_stats() or {}).get(statistic, 0) / 1e9, 1)
