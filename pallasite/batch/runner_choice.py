"""Choosing a job's runner from the arguments of `run_batch`."""

import dataclasses
import importlib.util
import os
from typing import Any

from pallasite.batch.runners import BorrowedRunner, JobRunner
from pallasite.llm import LLM, engine_of
from pallasite.lora.preloading import preload
from pallasite.model.adapters.fitted import FittedAdapter
from pallasite.model.errors import OptionError
from pallasite.runtime.config.declared import is_whole
from pallasite.runtime.config.vllm_keywords import read_options
from pallasite.runtime.requests.adapters import AdapterChoice


def choose_runner(model: Any, options: dict[str, Any], ray: str | None, replicas: int | None) -> JobRunner:
    if ray is None and replicas is not None:
        raise OptionError("replicas run on Ray; add --ray local, or --ray with a cluster's address")
    if isinstance(model, LLM):
        if given := [*options, *["ray"] * (ray is not None)]:
            raise OptionError(
                f"{given[0]} cannot apply to an LLM that is already loaded; give the model's name instead"
            )
        engine = engine_of(model)
        return BorrowedRunner(engine.name, engine.options, engine)
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise OptionError(f"model is {model!r}, but must be a hub id, a folder or an LLM")
    checked = read_options(options, other_advice="sampling settings go in sampling_params")
    if ray is None:
        return JobRunner(os.fspath(model), checked)
    if replicas is not None and not (is_whole(replicas) and replicas >= 1):
        raise OptionError(f"replicas is {replicas!r}, but must be a whole number of at least 1")
    if not importlib.util.find_spec("ray"):
        raise OptionError('--ray needs Ray; install Pallasite with its extra, as in pip install ".[ray]"')
    from pallasite.batch.ray_runner import RayRunner

    return RayRunner(os.fspath(model), checked, ray, replicas or 1)


def with_adapter(runner: JobRunner, choice: AdapterChoice) -> tuple[JobRunner, FittedAdapter | None]:
    """The adapter is read once, so a folder that changes while the job runs changes no answer."""
    if choice is None:
        return runner, None
    if isinstance(runner, BorrowedRunner):
        return runner, runner.engine.adapters.fit(choice)
    [adapter], options = preload(runner.name, runner.options, [choice])
    return dataclasses.replace(runner, options=options), adapter
