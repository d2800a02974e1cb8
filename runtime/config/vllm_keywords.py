"""The keywords that vLLM scripts pass to `LLM`, as this engine's options. docs/vllm.md lists them."""

import dataclasses
import reprlib
from collections.abc import Mapping
from typing import Any

from pallasite.model.errors import OptionError
from pallasite.runtime.config.declared import nearest_name
from pallasite.runtime.config.options import EngineOptions

# They choose among ways of working that this engine does not have, so any value gives the same answers.
NEEDLESS = frozenset(
    {
        *("trust_remote_code", "code_revision", "tokenizer_mode", "skip_tokenizer_init", "config_format", "model_impl"),
        *("enforce_eager", "compilation_config", "max_seq_len_to_capture", "max_context_len_to_capture"),
        *("swap_space", "block_size", "use_v2_block_manager", "enable_chunked_prefill", "disable_cascade_attn"),
        *("num_scheduler_steps", "async_scheduling", "disable_async_output_proc", "max_logprobs"),
        *("distributed_executor_backend", "disable_custom_all_reduce", "worker_use_ray"),
        *("disable_log_stats", "disable_log_requests", "enable_log_requests", "use_tqdm_on_load"),
        *("guided_decoding_backend", "limit_mm_per_prompt", "mm_processor_kwargs"),
    }
)
EMBEDDING_TASKS = "embed", "embedding"  # as a `task` or a `convert`, they mean runner="pooling"
# With one of these values, each asks for what the engine does. With what to do about any other.
ONLY_USUAL = {
    "task": (("auto", "generate", *EMBEDDING_TASKS), "it only generates and embeds"),
    "convert": (("auto", "none", *EMBEDDING_TASKS), "it only generates and embeds"),
    "device": (("auto", "cuda"), "the engine takes a GPU if there is one; set JAX_PLATFORMS=cpu to keep it off"),
    "cpu_offload_gb": ((0,), "set quantization to make the weights fit"),
    "data_parallel_size": ((1,), "use run_batch with replicas, or several servers"),
    "logprobs_mode": (("raw_logprobs",), "logprobs are always the model's own"),
    "hf_token": ((True,), "set HF_TOKEN, or run `hf auth login`"),
}
IN_CONFIG = ("rope_scaling", "rope_theta")  # older scripts give these apart from hf_overrides


def read_options(keywords: Mapping[str, Any], other_advice: str = "docs/reference.md lists them") -> EngineOptions:
    """As in vLLM, None stands for an option's default."""
    known = {field.name for field in dataclasses.fields(EngineOptions)}
    options = {name: value for name, value in keywords.items() if name in known and value is not None}
    for name in sorted(keywords.keys() - known - NEEDLESS - set(IN_CONFIG)):
        if name not in ONLY_USUAL:
            nearest = nearest_name(name, [*known, *NEEDLESS, *ONLY_USUAL])
            raise OptionError(f"there is no option {name!r}; {nearest or other_advice}", param=name)
        usual, advice = ONLY_USUAL[name]
        if keywords[name] is not None and keywords[name] not in usual:
            shown = "as a string" if name == "hf_token" else f"as {reprlib.repr(keywords[name])}"
            raise OptionError(f"Pallasite does not support {name} {shown}; {advice}", param=name)
    if keywords.get("task") in EMBEDDING_TASKS or keywords.get("convert") in EMBEDDING_TASKS:
        options["runner"] = "pooling"
    read = EngineOptions(**options)
    if in_config := {name: keywords[name] for name in IN_CONFIG if keywords.get(name) is not None}:
        return dataclasses.replace(read, hf_overrides={**in_config, **(read.hf_overrides or {})})
    return read
