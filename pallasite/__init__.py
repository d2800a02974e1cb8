"""Pallasite: a fast LLM inference engine on JAX. These names are its public Python interface."""

import importlib.util
import pkgutil
from typing import TYPE_CHECKING, Any

# From a clone's root, Python finds this folder first. It lacks the other folders, which the installed package holds.
if importlib.util.find_spec("pallasite.model") is None:
    __path__ = pkgutil.extend_path(__path__, __name__)[::-1]

from pallasite.batch.errors import BatchError
from pallasite.batch.summary import BatchSummary
from pallasite.engine_args import EngineArgs
from pallasite.importing import collector_paused as _collector_paused
from pallasite.inputs import TextPrompt, TokensPrompt
from pallasite.interrupts import keep_dropped_interrupts as _keep_dropped_interrupts
from pallasite.model.errors import CheckpointError, OptionError, PallasiteError, RequestError
from pallasite.model.patch import Patch
from pallasite.runtime.config.lora_request import LoRARequest
from pallasite.runtime.config.pooling_params import PoolingParams
from pallasite.runtime.config.sampling_params import BeamSearchParams, SamplingParams
from pallasite.runtime.config.structured_params import StructuredOutputsParams
from pallasite.runtime.execution.forks import watch_for_forks as _watch_for_forks
from pallasite.runtime.requests.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    RequestMetrics,
    RequestOutput,
)
from pallasite.runtime.text.replies.tools import ToolCall

if TYPE_CHECKING:
    from pallasite.async_llm import AsyncLLM
    from pallasite.batch.job import run_batch
    from pallasite.batch.ray_engine import RayEngine
    from pallasite.finetuning.job import finetune
    from pallasite.llm import LLM

__all__ = [
    "LLM",
    "AsyncLLM",
    "BatchError",
    "BatchSummary",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "CheckpointError",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "LoRARequest",
    "Logprob",
    "OptionError",
    "PallasiteError",
    "Patch",
    "PoolingParams",
    "RayEngine",
    "RequestError",
    "RequestMetrics",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "ToolCall",
    "finetune",
    "run_batch",
]

# Both must be in place before JAX is imported, which may be long before a model loads.
_keep_dropped_interrupts()
_watch_for_forks()

# These are imported on first use, so that `pallasite --help` never imports JAX.
_LAZY_MODULES = {
    "LLM": "pallasite.llm",
    "AsyncLLM": "pallasite.async_llm",
    "run_batch": "pallasite.batch.job",
    "finetune": "pallasite.finetuning.job",
    "RayEngine": "pallasite.batch.ray_engine",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        with _collector_paused():
            return getattr(importlib.import_module(_LAZY_MODULES[name]), name)
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("pallasite")
    raise AttributeError(f"module 'pallasite' has no attribute {name!r}")
