"""From an adapter in memory to a folder that PEFT opens."""

import json
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from pallasite.model.adapters.adapter import LoRAAdapter, LoRATerm, fuse
from pallasite.model.adapters.base import AdapterBase, Target
from pallasite.model.adapters.peft_config import CONFIG_FILE, KEY_PREFIX, WEIGHTS_FILE
from pallasite.model.adapters.reading import WRAPPED


def write_adapter(adapter: LoRAAdapter, base: AdapterBase, folder: str | os.PathLike[str]) -> None:
    """Each of the two files is replaced whole or not at all. Others in the folder are left alone."""
    base.check(adapter)
    terms = _terms_by_target(adapter, base)
    tensors = {}
    for target, term in terms.items():
        a, b = np.asarray(term.a, np.float32), np.asarray(term.b, np.float32)
        if target.is_stack:  # the expert varies slowest along A's rows, and fastest along B's columns
            a, b = a.reshape(-1, target.inputs), b.transpose(1, 2, 0).reshape(target.outputs, -1)
        path = KEY_PREFIX + _wrapper_path(target, terms, base)
        tensors[f"{path}.lora_A.weight"] = np.ascontiguousarray(a)
        tensors[f"{path}.lora_B.weight"] = np.ascontiguousarray(b)
    folder = Path(folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    replace_file(folder / WEIGHTS_FILE, save(tensors, metadata={"format": "pt"}))
    replace_file(folder / CONFIG_FILE, json.dumps(_config(terms, base), indent=2).encode())


def replace_file(path: Path, content: bytes) -> None:
    """A kill or a full disk leaves the old file whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _terms_by_target(adapter: LoRAAdapter, base: AdapterBase) -> dict[Target, LoRATerm]:
    """Each with its outputs in the module's order. Where several terms change one module, they are fused."""
    by_target = {}
    for target in base.targets.values():
        if target.expert is not None:
            continue
        terms = [term for term in adapter.terms.get(target.name, ()) if _changes(term, target)]
        if not terms:
            continue
        is_own = [term.rows for term in terms] == [target.span]
        term = terms[0] if is_own else fuse(terms, outputs=base.matrices[target.name].shape(None)[0])
        by_target[target] = LoRATerm(term.a, np.asarray(term.b)[..., target.rows - term.start, :], term.scale)
    return by_target


def _changes(term: LoRATerm, target: Target) -> bool:
    shared = target.rows[(term.rows.start <= target.rows) & (target.rows < term.rows.stop)]
    return term.rows == target.span or bool(np.asarray(term.b)[..., shared - term.start, :].any())


def _wrapper_path(target: Target, targets: Collection[Target], base: AdapterBase) -> str:
    """PEFT wraps a module once for each of its adapted stacks, and the last one is outermost."""
    if not target.is_stack:
        return base.path(target)
    stacks = [other for other in targets if other.is_stack and other.name.layer == target.name.layer]
    return base.path(target).rpartition(".")[0] + WRAPPED * stacks[::-1].index(target)


def _config(terms: Mapping[Target, LoRATerm], base: AdapterBase) -> dict[str, Any]:
    modules = [target for target in terms if not _parameter(target, base)]
    paths = {target: _parameter(target, base) or base.path(target) for target in terms}
    alphas = {target: _alpha(term) for target, term in terms.items()}
    [(rank, _)] = Counter(term.rank for term in terms.values()).most_common(1)
    [(alpha, _)] = Counter(alphas.values()).most_common(1)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.model,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {re.escape(paths[target]): term.rank for target, term in terms.items() if term.rank != rank},
        "alpha_pattern": {re.escape(paths[target]): own for target, own in alphas.items() if own != alpha},
        "target_modules": _shortest_names(modules, base),
        "target_parameters": [paths[target] for target in terms if _parameter(target, base)] or None,
        "fan_in_fan_out": base.family.transposed_layers,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }


def _alpha(term: LoRATerm) -> float:
    alpha = term.scale * term.rank
    return round(alpha) if round(alpha) / term.rank == term.scale else alpha


def _parameter(target: Target, base: AdapterBase) -> str | None:
    """In transformers 5 the experts and their router are bare parameters, not linear modules."""
    if target.is_stack:
        return base.path(target)
    return f"{base.path(target)}.weight" if target.name.block == "router" and not target.span.start else None


def _shortest_names(modules: Collection[Target], base: AdapterBase) -> list[str]:
    """Names such as "q_proj", where they pick these modules and no others; else whole paths."""
    leaves = {target.module.rpartition(".")[2] for target in modules}
    picked = {target for target in base.targets.values() if target.module.rpartition(".")[2] in leaves}
    # A part that is never loaded may have modules of the same names, and PEFT reads some names as those of experts.
    is_exact = picked == set(modules) and not base.family.skipped_parts and not base.config.has_experts
    return sorted(leaves) if is_exact else [base.path(target) for target in modules]
