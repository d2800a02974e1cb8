"""The engine's options: the keywords of `LLM`, and the flags of every command."""

import contextlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pallasite.cpu_kernels.builds import INSTRUCTION_SETS
from pallasite.model.errors import OptionError
from pallasite.runtime.config.declared import (
    PATH,
    SEED,
    SWITCH,
    TEXT,
    Rule,
    check_settings,
    one_of,
    real,
    setting,
    whole,
)
from pallasite.runtime.config.sampling_params import NEUTRAL
from pallasite.runtime.config.speculative_config import SpeculativeConfig
from pallasite.runtime.text.replies.formats import REASONING_FORMATS, TOOL_FORMATS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MOST_SEQUENCES = 4096


def _is_address(value: object) -> bool:
    found = isinstance(value, str) and re.fullmatch(r"(?:[\w.-]+|\[[\w:.%]+\]):([0-9]{1,5})", value)
    return bool(found and 0 < int(found[1]) < 2**16)


def _is_json_object(value: object) -> bool:
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return isinstance(value, dict) and json.loads(json.dumps(value)).keys() == value.keys()
    return False


ADDRESS = Rule(str, "HOST:PORT, such as 10.0.0.1:7700", _is_address)
CONFIG_SETTINGS = Rule(
    str,
    "a dict of plain JSON values, without eos_token_id (use stop_token_ids)",
    lambda value: _is_json_object(value) and "eos_token_id" not in value,
)
SAMPLING_DEFAULTS = Rule(
    str,
    f"a dict with any of {', '.join(NEUTRAL)}",
    lambda value: _is_json_object(value) and value.keys() <= NEUTRAL.keys(),
)
# What vLLM and torch call the same values.
OTHER_SPELLINGS: dict[str, dict[str, Any]] = {
    "dtype": {
        **dict.fromkeys(("half", "torch.float16"), "float16"),
        **dict.fromkeys(("float", "torch.float32"), "float32"),
        "torch.bfloat16": "bfloat16",
    },
    "kv_cache_dtype": {"fp8_e4m3": "fp8"},
    "load_format": {"safetensors": "auto", "hf": "auto"},
    "runner": {"generate": "auto"},
    "max_model_len": {"-1": None, "auto": None},
}


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    dtype: str = setting(
        "auto",
        one_of("auto", "float32", "bfloat16", "float16"),
        "Type of the weights. auto keeps them as stored; float32 also makes arithmetic and cache float32.",
    )
    quantization: str | None = setting(
        None, one_of("int8", "int4", "fp8", "nvfp4", "mxfp4"), "Quantize the weights while loading."
    )
    fp8_activations: bool = setting(
        False, SWITCH, "Round the inputs of fp8 weights to fp8 too, on a GPU that has FP8 tensor cores."
    )
    kv_cache_dtype: str = setting(
        "auto", one_of("auto", "int8", "fp8"), "Type of the KV cache. 8 bits about doubles the tokens that it holds."
    )
    max_model_len: int | None = setting(None, whole(1), "Longest prompt plus output. Default: the model's context.")
    max_num_seqs: int = setting(256, whole(1, MOST_SEQUENCES), "Most sequences that run at once.")
    max_num_batched_tokens: int | None = setting(
        None, whole(1, 65536), "Most tokens in one step. Default: 512 on a CPU, 2048 on an accelerator."
    )
    kv_cache_memory_bytes: int | None = setting(
        None,
        whole(1),
        "Size of the KV cache on each device. Default on a CPU: 2 GiB, or a quarter of free memory if less.",
    )
    gpu_memory_utilization: float = setting(
        0.9, real(0, 1, above=True), "Share of a GPU's memory for weights, KV cache and working space."
    )
    enable_prefix_caching: bool = setting(True, SWITCH, "Reuse the KV cache of earlier prompts that begin alike.")
    enable_lora: bool = setting(False, SWITCH, "Keep slots for LoRA adapters, so that each request may choose one.")
    max_loras: int = setting(4, whole(1, 256), "With enable_lora: most adapters in one step. Others wait their turn.")
    max_lora_rank: int = setting(16, whole(1, 1024), "With enable_lora: the largest rank that an adapter may have.")
    allow_control_tokens: bool = setting(
        False, SWITCH, "Read a control token that a user's or a tool's message spells as that token, not as text."
    )
    tool_call_parser: str = setting(
        "auto", one_of("auto", *TOOL_FORMATS), "How the model writes tool calls. auto finds out from its chat template."
    )
    reasoning_parser: str | None = setting(
        None,
        one_of("auto", *REASONING_FORMATS),
        "Separate the reasoning of every chat, in this format. Default: only if a request has tools or asks about it.",
    )
    runner: str = setting(
        "auto", one_of("auto", "pooling"), "pooling also embeds with a model that has no sentence-transformers files."
    )
    load_format: str = setting("auto", one_of("auto", "dummy"), "dummy draws random weights, for measuring speed.")
    revision: str | None = setting(None, TEXT, "Branch, tag or commit of a model on the hub.")
    download_dir: str | None = setting(None, PATH, "The cache for models from the hub. Default: Hugging Face's.")
    tokenizer: str | None = setting(None, PATH, "A hub id or a folder to take the tokenizer and chat template from.")
    tokenizer_revision: str | None = setting(None, TEXT, "Branch, tag or commit of the tokenizer on the hub.")
    hf_overrides: Mapping[str, Any] | None = setting(None, CONFIG_SETTINGS, "Changes to config.json, as JSON.")
    generation_config: str = setting(
        "auto", one_of("auto", "vllm"), "auto takes default sampling settings from the model; vllm does not."
    )
    override_generation_config: Mapping[str, Any] | None = setting(
        None, SAMPLING_DEFAULTS, "Other default sampling settings, as JSON."
    )
    seed: int | None = setting(None, SEED, "Makes a run repeatable, also for requests that have no seed of their own.")
    kernels: str = setting(
        "auto",
        one_of("auto", "xla", *INSTRUCTION_SETS, "triton", "mosaic"),
        "auto takes the fastest kernels that work here; xla is the plain reference.",
    )
    speculative_config: Mapping[str, Any] | str | None = setting(
        None,
        Rule(str, "a dict, or the same as JSON", lambda value: isinstance(value, Mapping | str)),
        'Speculative decoding: {"method": "ngram"} or {"model": ID, "quantization": "int4"}; '
        "both take num_speculative_tokens.",
    )
    tensor_parallel_size: int = setting(1, whole(1, 1024), "Devices that share each layer.")
    pipeline_parallel_size: int = setting(1, whole(1, 1024), "Stages, each a run of layers on devices of its own.")
    coordinator_address: str | None = setting(None, ADDRESS, "With several hosts: where process 0 listens, HOST:PORT.")
    num_processes: int = setting(1, whole(1, 1024), "With several hosts: how many processes run this command.")
    process_id: int = setting(0, whole(0), "With several hosts: this process's rank. 0 leads, and the others follow.")

    def __post_init__(self) -> None:
        self._respell()
        check_settings(self, OptionError)
        devices, count = self.tensor_parallel_size * self.pipeline_parallel_size, self.num_processes
        if (count > 1) != (self.coordinator_address is not None):
            raise OptionError("several hosts need both coordinator_address and a num_processes above 1; give both")
        if self.process_id >= count:
            raise OptionError(f"process_id is {self.process_id}, but num_processes is {count}; ranks begin at 0")
        if devices % count:
            raise OptionError(
                f"tensor_parallel_size times pipeline_parallel_size is {devices}, which {count} processes cannot share "
                "evenly; make it a multiple of num_processes"
            )

    def step_tokens(self, platform: str) -> int:
        return self.max_num_batched_tokens or (512 if platform == "cpu" else 2048)

    @property
    def speculation(self) -> SpeculativeConfig | None:
        return None if self.speculative_config is None else SpeculativeConfig.read(self.speculative_config)

    def _respell(self) -> None:
        """One spelling for each value, so that hosts and the runs of a batch job can compare their options."""
        usual = {
            name: each.get(str(getattr(self, name)), getattr(self, name)) for name, each in OTHER_SPELLINGS.items()
        }
        for name in ("download_dir", "tokenizer"):
            if isinstance(path := getattr(self, name), os.PathLike):
                usual[name] = os.fspath(path)
        for name in ("hf_overrides", "override_generation_config"):
            value = getattr(self, name)
            with contextlib.suppress(TypeError, ValueError):  # it is no JSON text, which its rule will say
                value = json.loads(value)
            usual[name] = None if value == {} else value
        if isinstance(config := usual["hf_overrides"], dict) and "max_model_len" in config:  # vLLM reads it there too
            usual["max_model_len"] = usual["max_model_len"] or config["max_model_len"]
            usual["hf_overrides"] = {name: value for name, value in config.items() if name != "max_model_len"}
        for name, value in usual.items():
            object.__setattr__(self, name, value)
