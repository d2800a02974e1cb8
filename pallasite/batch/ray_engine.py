"""The engine class for Ray Data's `map_batches`."""

import dataclasses
import hashlib
import json
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from pallasite.batch.entries import Entry
from pallasite.batch.instructions import Instructions
from pallasite.batch.json_lines import PROMPT_FIELDS
from pallasite.batch.tables import SETTING_KINDS
from pallasite.batch.window import answer
from pallasite.cpu_kernels.machine import usable_cores
from pallasite.llm import open_engine
from pallasite.lora.preloading import preload
from pallasite.model.errors import RequestError
from pallasite.runtime.config.options import DEFAULT_MODEL
from pallasite.runtime.config.sampling_params import SamplingParams
from pallasite.runtime.config.vllm_keywords import read_options
from pallasite.runtime.engine import Engine
from pallasite.runtime.requests.adapters import AdapterChoice

READ_COLUMNS = {*PROMPT_FIELDS, *SETTING_KINDS, "id"}
# No nulls, so that a column has the same type in every block.
ON_ERROR = {"generated_text": "", "finish_reason": "error", "num_input_tokens": 0, "num_generated_tokens": 0}


class RayEngine:
    """Each of Ray's actors loads the model once, and adds the answers to its batches as columns."""

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        sampling_params: SamplingParams | None = None,
        *,
        chat: bool = False,
        system: str | None = None,
        lora_request: AdapterChoice = None,
        **options: Any,
    ) -> None:
        params = SamplingParams() if sampling_params is None else sampling_params
        adapter = None
        if lora_request is not None:
            [adapter], with_slots = preload(os.fspath(model), read_options(options), [lora_request])
            options = dataclasses.asdict(with_slots)
        self._instructions = Instructions("simple", params, options.get("seed"), chat, system, adapter=adapter)
        self._engine = load_in_actor(model, options)
        self._instructions.check_model(self._engine)
        self._on_error: dict[str, Any] = dict(ON_ERROR)
        if params.n > 1 or params.logprobs is not None:
            self._on_error["outputs"] = []
        if params.prompt_logprobs is not None:
            self._on_error["prompt_token_logprobs"] = []

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(batch, Mapping) or not batch.keys() & PROMPT_FIELDS:
            raise RequestError("RayEngine takes batches in the numpy format, with a column named prompt or messages")
        names = sorted(batch.keys() & READ_COLUMNS)
        rows = zip(*(batch[name] for name in names), strict=True)
        entries = (_entry(line, dict(zip(names, row, strict=True))) for line, row in enumerate(rows, 1))
        steps = answer(self._engine, self._instructions, entries)
        records = [json.loads(record.data) for record in sorted(each for step in steps for each in step.records)]
        added = {name: [blank if r["error"] else r[name] for r in records] for name, blank in self._on_error.items()}
        added["error"] = [record["error"]["message"] if record["error"] else "" for record in records]
        return {f"input_{name}" if name in added else name: column for name, column in batch.items()} | added


def load_in_actor(model: str | os.PathLike[str], options: Mapping[str, Any]) -> Engine:
    """The CPU kernels would take every core of a node that several actors share."""
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id():
        cpus = int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1))
        os.environ.setdefault("PALLASITE_NUM_THREADS", str(max(1, min(cpus, usable_cores()))))
    return open_engine(model, options)


def _entry(line: int, row: dict[str, Any]) -> Entry:
    fields = {name: plain for name, value in row.items() if (plain := _plain(value)) is not None}
    try:
        text = json.dumps(fields, allow_nan=False)
    except (TypeError, ValueError) as error:
        return Entry(0, line, 0, {}, f"the row's prompt or settings are not plain values ({error})")
    # A row's place in a batch differs from run to run, so its content stands in for it when a seed is derived.
    return Entry(int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]), line, len(text), fields)


def _plain(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    match value:
        case dict():  # Arrow gives every message the keys of all the others
            return {key: _plain(each) for key, each in value.items() if each is not None}
        case list():
            return list(map(_plain, value))
        case float() if np.isnan(value):
            return None
        case str() | int() | float() | None:
            return value
    return str(value)  # an id may be a UUID or a date
