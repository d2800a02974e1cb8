"""`finetune`: checks all that it was given, then loads the model, trains, and writes the adapter."""

import contextlib
import dataclasses
import hashlib
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pallasite.finetuning.checkpoint import CHECKPOINT_FILE, TrainingCheckpoint, held_folder
from pallasite.finetuning.examples import Example, ExampleEncoder
from pallasite.finetuning.packing import Packer, Schedule
from pallasite.finetuning.records import Data, Record, read_records
from pallasite.finetuning.run import Run
from pallasite.finetuning.settings import DEFAULT_MAX_LENGTH, MODEL_OPTIONS, FinetuneSettings
from pallasite.model.adapters.adapter import LoRAAdapter
from pallasite.model.adapters.base import AdapterBase
from pallasite.model.adapters.initial import initial_adapter
from pallasite.model.adapters.writing import write_adapter
from pallasite.model.checkpoints.loading import Blueprint
from pallasite.model.errors import OptionError
from pallasite.model.loaded import Model
from pallasite.model.training.lora_model import LoRAModel
from pallasite.model.training.lora_training import LoRATrainer
from pallasite.progress import progress_bar
from pallasite.runtime.config.options import EngineOptions
from pallasite.runtime.execution import forks
from pallasite.runtime.execution.compilation_cache import persist_compilations
from pallasite.runtime.requests.model_defaults import read_end_tokens
from pallasite.runtime.text.tokenizer import Tokenizer
from pallasite.sharding.mesh import DeviceGroup

HELD_OUT_SHARE, MOST_HELD_OUT = 0.05, 200
RATE_AT_WIDTH_ONE = 0.024


@dataclass(frozen=True)
class FinetuneResult:
    adapter: LoRAAdapter
    losses: list[float] = dataclasses.field(repr=False)  # of each step, for each token that was learned
    held_out_losses: list[float]  # before training, and after each epoch; empty if nothing was held out
    tokens_per_second: float  # over this call's steps, compiling included


def finetune(
    model: str | os.PathLike[str],
    data: Data,
    output: str | os.PathLike[str] | None = None,
    *,
    eval_data: Data | None = None,
    overwrite: bool = False,
    verbose: bool = True,
    **options: Any,
) -> FinetuneResult:
    """Train a LoRA adapter. With `output` it is written there for PEFT, and a run that was killed resumes."""
    forks.refuse_forked_child()
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise OptionError(f"model is {model!r}, but must be a hub id or a folder")
    settings, model_options = _read_options(options)
    records, held_out = _split(read_records(data), eval_data, settings)
    with contextlib.nullcontext() if output is None else held_folder(output, overwrite) as folder:
        blueprint = Blueprint.find(model, model_options.revision)
        blueprint.require_head("finetune")
        checkpoint = None if overwrite or folder is None else TrainingCheckpoint.read(folder)
        run = _prepare(blueprint, model_options, settings, records, held_out, folder, checkpoint, verbose)
        try:
            run.finish()
            adapter = run.trainer.adapter(run.state)
            if folder:
                write_adapter(adapter, run.trainer.model.base, folder)
                (folder / CHECKPOINT_FILE).unlink()
                run.say(f"Saved the adapter in {folder}.")
        except OSError as error:
            raise OptionError(f"{folder} could not be written ({error}); make room, and run the same again") from None
    return FinetuneResult(adapter, run.losses, run.held_out_losses, run.num_tokens / (run.seconds or math.inf))


def _read_options(options: dict[str, Any]) -> tuple[FinetuneSettings, EngineOptions]:
    own = [field.name for field in dataclasses.fields(FinetuneSettings)]
    if unknown := options.keys() - {*own, *MODEL_OPTIONS}:
        raise OptionError(f"finetune has no option {min(unknown)!r}; it takes {', '.join([*own, *MODEL_OPTIONS])}")
    settings = FinetuneSettings(**{name: value for name, value in options.items() if name in own})
    return settings, EngineOptions(**{name: value for name, value in options.items() if name in MODEL_OPTIONS})


def _split(
    records: list[Record], eval_data: Data | None, settings: FinetuneSettings
) -> tuple[list[Record], list[Record]]:
    """Those to train on, and those held out. Copies of one record stay on the same side."""
    if eval_data is not None:
        if settings.held_out is not None:
            raise OptionError("held_out takes examples from data, but eval_data has its own; give one of the two")
        return records, read_records(eval_data, "eval_data")
    contents = [repr(dataclasses.replace(record, place="")) for record in records]
    distinct = list(dict.fromkeys(contents))
    if settings.held_out is None:
        count = min(MOST_HELD_OUT, math.ceil(HELD_OUT_SHARE * len(distinct)))
    else:
        count = math.ceil(settings.held_out * len(distinct))
    chosen = np.random.default_rng(settings.seed).permutation(len(distinct))[: min(count, len(distinct) // 2)]
    held = {distinct[index] for index in chosen}
    trained = [record for record, content in zip(records, contents, strict=True) if content not in held]
    return trained, [record for record, content in zip(records, contents, strict=True) if content in held]


def _prepare(
    blueprint: Blueprint,
    model_options: EngineOptions,
    settings: FinetuneSettings,
    records: Sequence[Record],
    held_out_records: Sequence[Record],
    folder: Path | None,
    checkpoint: TrainingCheckpoint | None,
    verbose: bool,
) -> Run:
    """Loading the model is slow, so all that can be refused without it comes first."""

    def say(message: str) -> None:
        if verbose:
            print(message, file=sys.stderr, flush=True)

    encoder = _encoder(blueprint, settings)
    examples, held_out = encoder.encode(records), encoder.encode(held_out_records)
    identity = _identity(settings, model_options, examples, held_out)
    if checkpoint and folder:
        checkpoint.check_is_of(identity, folder)
    base = AdapterBase.of(blueprint)
    adapter = initial_adapter(base, settings.rank, settings.alpha, settings.target_modules, settings.seed)

    loaded = _load(blueprint, model_options, verbose)
    identity["weights"] = _weights_digest(loaded)
    model = LoRAModel(loaded, base)
    packer = Packer.fitted([*examples, *held_out], settings.batch_size, base.config.context_length, model.can_pack)
    schedule = Schedule(packer, examples, settings.batch_size, settings.seed)
    identity["steps"] = sum(len(schedule.steps(epoch)) for epoch in range(settings.epochs))
    rate = settings.learning_rate or RATE_AT_WIDTH_ONE / math.sqrt(base.config.width)
    trainer = LoRATrainer(model, adapter, rate, identity["steps"])
    state = trainer.first_state(adapter)
    say(
        f"Training {state.parameters.size:,} parameters for {trainer.num_steps:,} steps on {len(examples):,} examples "
        f"({sum(map(len, examples)):,} tokens, {sum(int(each.is_learned.sum()) for each in examples):,} of them "
        f"learned); {len(held_out):,} more are held out."
    )
    run = Run(trainer, state, schedule, packer.rows(held_out), settings, identity, folder, verbose, say)
    if checkpoint and folder:
        checkpoint.check_is_of(identity, folder)
        run.resume(checkpoint)
    return run


def _encoder(blueprint: Blueprint, settings: FinetuneSettings) -> ExampleEncoder:
    context = blueprint.config.context_length
    if (settings.max_length or 0) > context:
        raise OptionError(f"max_length is {settings.max_length:,}, past the model's context of {context:,}; lower it")
    tokenizer = Tokenizer(blueprint.tokenizer_folder)
    end_tokens = read_end_tokens(blueprint.folder, tokenizer, blueprint.config.vocab_size)
    return ExampleEncoder(tokenizer, end_tokens, settings.max_length or min(DEFAULT_MAX_LENGTH, context))


def _load(blueprint: Blueprint, options: EngineOptions, verbose: bool) -> Model:
    persist_compilations()
    # On an accelerator training multiplies in plain XLA, so the weights are not packed for other kernels.
    kernels = "xla" if options.kernels == "auto" and jax.default_backend() != "cpu" else options.kernels
    with progress_bar("Loading", verbose) as progress:
        groups = [DeviceGroup.first()]
        return blueprint.load(groups, options.dtype, options.quantization, kernels=kernels, progress=progress)


def _identity(
    settings: FinetuneSettings, options: EngineOptions, examples: Sequence[Example], held_out: Sequence[Example]
) -> dict[str, Any]:
    """No path and no kernel is part of it, so a run resumes on another machine."""
    digest = hashlib.sha256(str(len(held_out)).encode())
    for example in (*examples, *held_out):
        digest.update(example.token_ids.astype("<i4").tobytes() + example.is_learned.tobytes())
    identity = dataclasses.asdict(settings) | {"quantization": options.quantization, "data": digest.hexdigest()}
    del identity["checkpoint_seconds"]
    return identity


def _weights_digest(model: Model) -> str:
    """Of the first layer, which any training of the base would have changed."""
    digest = hashlib.sha256(str(len(model.config.layers)).encode())
    for name in sorted(name for name in model.names if name.layer == 0):
        for array in jax.tree.leaves(model.plain(name)):
            digest.update(np.asarray(array).tobytes())
    return digest.hexdigest()
