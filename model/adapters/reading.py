"""From PEFT's LoRA folder, or its hub id, to an adapter in memory."""

import os
import re
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np
from safetensors import SafetensorError, safe_open

from pallasite.model.adapters.adapter import LoRAAdapter, LoRATerm
from pallasite.model.adapters.base import AdapterBase, Target
from pallasite.model.adapters.peft_config import CONFIG_FILE, KEY_PREFIX, MERGE_ADVICE, WEIGHTS_FILE, PeftConfig
from pallasite.model.errors import CheckpointError
from pallasite.model.weights import Name

FACTOR_KEY = re.compile(r"(?P<path>.+)\.lora_(?P<factor>[AB])(\.default)?\.weight")
WRAPPED = ".base_layer"  # in a path, once for each of PEFT's wrappers around the one that is meant
HUB_ID = re.compile(r"\w[\w.-]*/(?P<name>[\w.-]+)")
FORMAT_SUFFIX = re.compile(r"[-_.](unsloth|bnb|gguf|awq|gptq|fp8|bf16|w\d+a\d+|int\d|\dbit)\b.*")


def read_adapter(adapter: str | os.PathLike[str], base: AdapterBase) -> LoRAAdapter:
    folder = find_adapter(adapter)
    reader = _Reader(str(adapter), PeftConfig.read(folder), base)
    factors: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for key, tensor in _read_tensors(folder).items():
        if match := FACTOR_KEY.fullmatch(key):
            factors[match["path"].removeprefix(KEY_PREFIX)][match["factor"]] = tensor.astype(np.float32)
        else:
            reader.check_is_copy_of_head(key, tensor)
    if not factors:
        raise CheckpointError(f"{folder / WEIGHTS_FILE} holds no LoRA weights; save the adapter again")
    by_part: dict[tuple[Name, int], dict[int | None, LoRATerm]] = defaultdict(dict)
    for path, pair in factors.items():
        target, term = reader.term(path, pair)
        by_part[target.name, term.start][target.expert] = term
    terms: dict[Name, tuple[LoRATerm, ...]] = {}
    for (name, _), by_expert in sorted(by_part.items()):
        terms[name] = (*terms.get(name, ()), by_expert.get(None) or _stacked(by_expert, name))
    reader.warn_of_other_name()
    return LoRAAdapter(terms)


def find_adapter(adapter: str | os.PathLike[str]) -> Path:
    """A hub id that the local cache holds is used as it is there, with no look at the network."""
    folder = Path(adapter).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise CheckpointError(f"{adapter} is a file; name the folder that holds it and its {CONFIG_FILE}")
    if not isinstance(adapter, str) or not HUB_ID.fullmatch(adapter):
        raise CheckpointError(f"the adapter {adapter} is neither a folder nor a hub id such as 'owner/name'")
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(adapter, WEIGHTS_FILE)
        if isinstance(cached, str) and Path(cached).with_name(CONFIG_FILE).exists():
            return Path(cached).parent
        return Path(snapshot_download(adapter, allow_patterns=[CONFIG_FILE, WEIGHTS_FILE]))
    except Exception as error:  # the hub client's network errors have no common base
        raise CheckpointError(
            f"the adapter {adapter} is not a folder or in the local cache, and its download failed; check the name "
            f"and network, or run `hf auth login` if it is private ({type(error).__name__}: {error})"
        ) from None


def _read_tensors(folder: Path) -> dict[str, np.ndarray]:
    path = folder / WEIGHTS_FILE
    if not path.exists():
        raise CheckpointError(
            f"{folder} has no {WEIGHTS_FILE}. Pickled weights (.bin) can run code, so they are never loaded; "
            "save the adapter again with PEFT's save_pretrained"
        )
    try:
        with safe_open(path, "numpy", backend="pread") as file:
            return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118  (it is no dict)
    except (OSError, SafetensorError, TypeError) as error:
        raise CheckpointError(f"{path} is cut short or damaged ({error}); download or save it again") from None


@dataclass(frozen=True)
class _Reader:
    adapter: str  # as the caller named it
    config: PeftConfig
    base: AdapterBase

    def term(self, path: str, pair: dict[str, np.ndarray]) -> tuple[Target, LoRATerm]:
        path = self._stack_path(path) or path
        target = self.base.targets.get(self.base.unprefixed(path))
        if target is None:
            self._refuse_other_base(f"it changes {path}, which is no linear module that Pallasite runs there")
        if len(pair) < 2:
            raise CheckpointError(f"the adapter {self.adapter} has only lora_{min(pair)} of {path}; save it again")
        if self.config.targets_parameter(f"{path}.weight"):
            path += ".weight"
        a, b = pair["A"], pair["B"]
        if a.shape[1:] != (target.inputs,) or b.shape[:-1] != (target.outputs,):
            self._refuse_other_base(
                f"its factors for {path} are {b.shape} and {a.shape}, but that matrix is "
                f"{target.outputs} by {target.inputs}"
            )
        copies = target.name.experts if target.is_stack and target.name.experts else 1
        rank = self.config.rank(path)
        if not len(a) == b.shape[1] == copies * rank:
            raise CheckpointError(
                f"{self.config.path} gives {path} the rank {rank}, but its factors are {b.shape} and {a.shape}"
                + (f" for {copies} experts" if copies > 1 else "")
                + "; correct r or rank_pattern"
            )
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise CheckpointError(f"the adapter {self.adapter} holds NaN or infinity for {path}; train it again")
        if target.is_stack:  # the expert varies slowest along A's rows, and fastest along B's columns
            a = a.reshape(copies, -1, target.inputs)
            b = b.reshape(target.outputs, -1, copies).transpose(2, 0, 1)
        span = target.span
        in_our_order = np.zeros((*b.shape[:-2], span.stop - span.start, b.shape[-1]), np.float32)
        in_our_order[..., target.rows - span.start, :] = b
        return target, LoRATerm(a, in_our_order, self.config.scale(path), span.start)

    def check_is_copy_of_head(self, key: str, tensor: np.ndarray) -> None:
        """Beside the terms of an adapted head, PEFT stores the head's frozen weights. Nothing else may be there."""
        target = self.base.targets.get(self.base.unprefixed(key.removeprefix(KEY_PREFIX).partition(WRAPPED)[0]))
        if not key.endswith(f"{WRAPPED}.weight") or target is None or target.name.layer is not None:
            raise CheckpointError(
                f"the adapter {self.adapter} holds {key}, which is no LoRA term of a linear module; {MERGE_ADVICE}"
            )
        if tensor.shape != (target.outputs, target.inputs):
            self._refuse_other_base(f"its head is {tensor.shape}, not {(target.outputs, target.inputs)}")

    def warn_of_other_name(self) -> None:
        """A copy of a model may have any name, so a name that differs is no proof."""
        theirs, ours = (HUB_ID.fullmatch(model) for model in (self.config.base_model, self.base.model))
        if theirs and ours and len({FORMAT_SUFFIX.sub("", each["name"].lower()) for each in (theirs, ours)}) > 1:
            warnings.warn(
                f"the adapter {self.adapter} was trained on {theirs[0]}, not {ours[0]}; its shapes fit, but its "
                "answers may be poor",
                stacklevel=1,
            )

    def _stack_path(self, path: str) -> str | None:
        """The factors of a stack of experts carry only its module's name. PEFT wraps the module's last stack last."""
        module = path.replace(WRAPPED, "")
        family = self.base.family
        leaves = [family.name_in_memory(stack).rpartition(".")[2] for stack in family.stacked_experts.values()]
        stacks = [f"{module}.{leaf}" for leaf in leaves]
        wrapped = [
            stack
            for stack in reversed(stacks)
            if self.config.targets_parameter(stack) and self.base.unprefixed(stack) in self.base.targets
        ]
        depth = path.count(WRAPPED)
        return wrapped[depth] if depth < len(wrapped) else None

    def _refuse_other_base(self, reason: str) -> NoReturn:
        trained_on = f"; it was trained on {self.config.base_model}" if self.config.base_model else ""
        raise CheckpointError(
            f"the adapter {self.adapter} is for another base than {self.base.model}: {reason}{trained_on}"
        )


def _stacked(by_expert: dict[int | None, LoRATerm], name: Name) -> LoRATerm:
    """Experts' own terms as one. Zeros stand for those that have none, and pad those of a lower rank."""
    assert name.experts
    widest = max(by_expert.values(), key=lambda term: term.rank)
    a = np.zeros((name.experts, *widest.a.shape), np.float32)
    b = np.zeros((name.experts, *widest.b.shape), np.float32)
    for expert, term in by_expert.items():
        a[expert, : term.rank] = term.a
        b[expert, :, : term.rank] = term.b * np.float32(term.scale)
    return LoRATerm(a, b, 1.0, widest.start)
