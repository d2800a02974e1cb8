"""PEFT's adapter_config.json: each module's rank and scale, and the settings that plain LoRA cannot honour."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from pallasite.model.checkpoints.json_file import read_json
from pallasite.model.errors import CheckpointError

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
KEY_PREFIX = "base_model.model."
MERGE_ADVICE = "merge it into its base with PEFT's merge_and_unload(), and load the result as a model"
UNSUPPORTED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole trained modules",
    "trainable_token_indices": "trained tokens",
    "lora_bias": "biases on the low-rank terms",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
}
# PEFT's variants of LoRA are switched on by a key named use_* or *_config. These ones leave inference plain.
HARMLESS = ("use_rslora", "eva_config", "loftq_config", "runtime_config", "megatron_config", "velora_config")
# These move a part of the base's weights into the adapter, which then fits only the base that is left.
BASE_CHANGING_INITS = ("pissa", "corda", "olora", "loftq", "astra", "lora_ga")


@dataclass(frozen=True)
class PeftConfig:
    path: Path
    values: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "PeftConfig":
        path = folder / CONFIG_FILE
        if not path.is_file():
            raise CheckpointError(f"{folder} has no {CONFIG_FILE}; name a folder that PEFT or `finetune` wrote")
        config = cls(path, {name: value for name, value in read_json(path).items() if value is not None})
        config._refuse_variants()
        return config

    @property
    def base_model(self) -> str:
        return str(self.values.get("base_model_name_or_path", ""))

    def rank(self, path: str) -> float:
        return self._number("r", "rank_pattern", path)

    def scale(self, path: str) -> float:
        rank = self.rank(path)
        divisor = math.sqrt(rank) if self.values.get("use_rslora") else rank
        return self._number("lora_alpha", "alpha_pattern", path) / divisor

    def targets_parameter(self, path: str) -> bool:
        """PEFT wraps a bare parameter, such as a stack of experts, where `target_parameters` has its name's end."""
        ends = self.values.get("target_parameters", [])
        if not isinstance(ends, list):
            self._refuse("target_parameters", "it must be a list of names")
        return any(f".{path}".endswith(f".{end}") for end in ends)

    def _number(self, name: str, patterns_name: str, path: str) -> float:
        """That of the first pattern to match the end of the path, or else the general one."""
        patterns = self.values.get(patterns_name, {})
        if not isinstance(patterns, dict):
            self._refuse(patterns_name, "it must map patterns to numbers")
        try:
            pattern = next((each for each in patterns if re.match(rf"(.*\.)?({each})$", path)), None)
        except re.error as error:
            self._refuse(patterns_name, f"its keys must be regular expressions ({error})")
        value = self.values.get(name, 8) if pattern is None else patterns[pattern]
        if type(value) not in (int, float) or not math.isfinite(value) or (name == "r" and value < 1):
            self._refuse(name if pattern is None else patterns_name, "that is no usable rank or alpha")
        return value

    def _refuse_variants(self) -> None:
        if str(self.values.get("peft_type", "LORA")).upper() != "LORA":
            self._refuse("peft_type", f"Pallasite runs only LORA, so {MERGE_ADVICE}")
        if self.values.get("task_type", "CAUSAL_LM") not in ("CAUSAL_LM", "FEATURE_EXTRACTION"):
            self._refuse("task_type", "Pallasite runs only adapters of models that predict the next token")
        if self.values.get("use_rslora", False) not in (True, False):  # the text "false" would switch it on
            self._refuse("use_rslora", "write true or false, with no quotes")
        if self.values.get("bias", "none") != "none":
            self._refuse("bias", f"Pallasite lacks adapters with trained biases, so {MERGE_ADVICE}")
        if str(self.values.get("init_lora_weights")).lower().startswith(BASE_CHANGING_INITS):
            self._refuse("init_lora_weights", f"that changed the base's weights, so {MERGE_ADVICE}")
        for name, value in self.values.items():
            is_variant = (name.startswith("use_") or name.endswith("_config")) and name not in HARMLESS
            if value and (name in UNSUPPORTED or is_variant):
                self._refuse(name, f"Pallasite lacks {UNSUPPORTED.get(name, 'that variant')}, so {MERGE_ADVICE}")

    def _refuse(self, name: str, reason: str) -> NoReturn:
        raise CheckpointError(f"{self.path} has {name}={self.values.get(name)!r}; {reason}")
