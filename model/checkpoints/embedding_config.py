"""How a checkpoint makes embeddings, from the files that sentence-transformers saves beside it."""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatch
from typing import Any

from pallasite.model.errors import CheckpointError

MODULES, MODEL_CONFIG, TEXT_CONFIG = "modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"
EMBEDDING_FILES = (MODULES, MODEL_CONFIG, TEXT_CONFIG, "*_Pooling/config.json", "*_Normalize/config.json")
SUPPORTED_CHAINS = (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
# Older files have a switch for each mode. Those that are on are joined in this order.
MODE_SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


def is_embedding_file(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in EMBEDDING_FILES)


@dataclass(frozen=True, kw_only=True)
class EmbeddingConfig:
    """The defaults are vLLM's, for a model that has none of the files."""

    modes: tuple[str, ...] = ("lasttoken",)  # each gives a vector, and they are joined
    normalize: bool = True
    prompts: Mapping[str, str] = field(default_factory=dict)  # by name
    default_prompt_name: str | None = None
    pools_prompt: bool = True  # the tokens of such a prompt count, like those of the text
    max_length: int | None = None
    lower_case: bool = False
    as_chat: bool = False  # the text goes through the chat template, as a user's message
    add_generation_prompt: bool = False

    @classmethod
    def read(cls, files: Mapping[str, bytes]) -> "EmbeddingConfig":
        """`files` are the checkpoint's small ones, by name."""
        if MODULES not in files:
            return cls()
        folders = _module_folders(files)
        pooling = _Settings(files, f"{folders['Pooling']}/config.json")
        if pooling.name not in files:
            raise CheckpointError(f"{MODULES} calls for {pooling.name}, which is missing; download the model again")
        if "Normalize" in folders:
            normalizing = _Settings(files, f"{folders['Normalize']}/config.json")
            normalizing.require("module_input_name", "sentence_embedding")
            normalizing.require("module_output_name", "sentence_embedding")

        model, text = _Settings(files, MODEL_CONFIG), _Settings(files, TEXT_CONFIG)
        model.require("model_type", "SentenceTransformer")
        text.require("transformer_task", "feature-extraction")
        for name in ("query_length", "document_length", "query_expansion"):
            text.require(name, None)
        opens_reply = text.get("processing_kwargs", {}) == {"chat_template": {"add_generation_prompt": True}}
        if not opens_reply:
            text.require("processing_kwargs", {})
        prompts = {name: str(prompt or "") for name, prompt in model.get("prompts", {}).items()}
        tokenizer_limit = _Settings(files, "tokenizer_config.json").values.get("model_max_length")
        return cls(
            modes=_modes(pooling),
            normalize="Normalize" in folders,
            prompts=prompts,
            default_prompt_name=model.get("default_prompt_name", "") or None,
            pools_prompt=pooling.get("include_prompt", True),
            max_length=text.get("max_seq_length", 0) or (tokenizer_limit if isinstance(tokenizer_limit, int) else None),
            lower_case=text.get("do_lower_case", False),
            as_chat="message" in text.get("modality_config", {}),
            add_generation_prompt=opens_reply,
        )


class _Settings:
    """The object in one file, which may be absent."""

    def __init__(self, files: Mapping[str, bytes], name: str) -> None:
        self.name = name
        self.values: dict[str, Any] = _parsed(files, name, dict) if name in files else {}

    def get(self, key: str, default: Any) -> Any:
        value = self.values.get(key)
        if value is not None and not isinstance(value, type(default)):
            raise self.refusal(key, f"it must be of the type {type(default).__name__}")
        return default if value is None else value

    def require(self, key: str, usual: Any) -> None:
        if self.values.get(key) not in (None, usual):
            raise self.refusal(key, f"Pallasite supports only {json.dumps(usual)}")

    def refusal(self, key: str, reason: str) -> CheckpointError:
        return CheckpointError(f"{key} in {self.name} is {reprlib.repr(self.values[key])}, but {reason}")


def _parsed(files: Mapping[str, bytes], name: str, kind: type) -> Any:
    try:
        content = json.loads(files[name])
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{name} cannot be read as JSON ({error}); mend it or download it again") from None
    if not isinstance(content, kind):
        raise CheckpointError(f"{name} should hold a JSON {kind.__name__}; mend it or download it again")
    return content


def _module_folders(files: Mapping[str, bytes]) -> dict[str, str]:
    """By the name of each module's class."""
    chain, folders = [], {}
    for module in _parsed(files, MODULES, list):
        match module:
            case {"type": str(kind), "path": str(folder)}:
                # A class from anywhere else is the checkpoint's own code, whatever it is called.
                chain.append(kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind)
                folders[chain[-1]] = folder
            case _:
                raise CheckpointError(f"{MODULES} has {reprlib.repr(module)}, with no type or no path; mend it")
    if chain not in SUPPORTED_CHAINS:
        raise CheckpointError(
            f"{MODULES} has the modules {', '.join(chain) or 'none'}, but Pallasite runs only "
            f"{', '.join(SUPPORTED_CHAINS[-1])}, in that order; choose another embedding model"
        )
    return folders


def _modes(pooling: _Settings) -> tuple[str, ...]:
    named = pooling.values.get("pooling_mode")
    if named is None:
        return tuple(mode for mode, switch in MODE_SWITCHES.items() if pooling.get(switch, False)) or ("mean",)
    modes = tuple(map(str, named)) if isinstance(named, list) else (str(named),)
    if not modes or not set(modes) <= MODE_SWITCHES.keys():
        raise pooling.refusal("pooling_mode", f"Pallasite knows {', '.join(MODE_SWITCHES)}")
    return modes
