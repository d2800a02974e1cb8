"""The tests' tiny checkpoints, most against the logprobs that transformers and PEFT gave for them, as jobs."""

import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from engine_checks import checked_llm
from workers import Job

from pallasite import LLM, LoRARequest, SamplingParams, StructuredOutputsParams

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

import tiny
from fixtures import adapters, cases, quantized_cases
from fixtures.parity import TOLERANCE, logprobs_and_new_tokens

# Two chunks of the prompt, large enough for the prefill kernel.
OPTIONS: dict[str, Any] = {"dtype": "float32", "max_num_batched_tokens": 35, "max_num_seqs": 1, "max_model_len": 192}
PATTERN = r"[a-f]{3}-[0-9]{4}\.(iron|nickel)"
ADAPTERS = ("all_linear", "tied_head", "stacked_experts")


def fixture_jobs() -> Iterator[Job]:
    yield from ((f"family {name}", partial(_family, name)) for name in cases.FAMILIES)
    yield "grammars", _grammars
    yield from ((f"adapter {name}", partial(_adapter, name)) for name in ADAPTERS)
    yield from ((f"file {name}", partial(_quantized_file, name)) for name in quantized_cases.NAMES)


def _family(name: str) -> float:
    """A chunked prefill, and then decoding far past any window."""
    logprobs, new_tokens = logprobs_and_new_tokens(_llm(cases.write(_new_folder(), name)))
    assert new_tokens == cases.expected(name)["new_tokens"]
    return _error(logprobs, cases.expected(name)["logprobs"])


def _adapter(name: str) -> float:
    llm = _llm(adapters.write_base(_new_folder(), name), enable_lora=True)
    request = LoRARequest(name, 1, str(adapters.write_peft(_new_folder(), name)))
    return _error(llm.score(cases.PROMPT, lora_request=request)[0], adapters.expected(name)["logprobs"])


def _quantized_file(name: str) -> float:
    llm = _llm(quantized_cases.write(_new_folder(), name))
    return _error(llm.score(quantized_cases.PROMPT)[0], quantized_cases.expected(name)["logprobs"])


def _grammars() -> list[str]:
    """Beside a request that has none, whose tokens must not change."""
    llm = checked_llm(tiny.write_llama(_new_folder()), "auto", dtype="float32")
    bound = SamplingParams(seed=0, max_tokens=40, structured_outputs=StructuredOutputsParams(regex=PATTERN))
    free = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
    results = llm.generate([cases.PROMPT] * 3, [bound, replace(bound, top_p=0.9, seed=1), free], use_tqdm=False)
    *texts, free_text = (result.outputs[0].text for result in results)
    assert all(re.fullmatch(PATTERN, text) for text in texts), texts
    assert free_text == llm.generate(cases.PROMPT, free, use_tqdm=False)[0].outputs[0].text
    return texts


def _llm(folder: Path, **options: Any) -> LLM:
    return checked_llm(folder, "auto", **OPTIONS, **options)


def _new_folder() -> Path:
    return Path(tempfile.mkdtemp())


def _error(logprobs: Sequence[float], expected: Sequence[float]) -> float:
    error = float(np.abs(np.subtract(logprobs, expected)).max())
    assert error <= TOLERANCE, f"a logprob is off by {error:.2g}"
    return round(error, 6)
