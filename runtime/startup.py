"""Putting an engine together: loading its models, then building a loop and its features around a new KV cache."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import NamedTuple

from pallasite.model.checkpoints.loading import Blueprint, Progress
from pallasite.model.checkpoints.overrides import Overrides
from pallasite.model.config import ModelConfig
from pallasite.model.errors import OptionError
from pallasite.model.formats.matrix import formats_in
from pallasite.model.loaded import Model
from pallasite.runtime.config.options import EngineOptions
from pallasite.runtime.execution import memory
from pallasite.runtime.execution.adapter_programs import AdapterPrograms
from pallasite.runtime.execution.model_runner import ModelRunner, follow
from pallasite.runtime.execution.programs import Capacity, Programs, geometry_of
from pallasite.runtime.features.feature import Feature
from pallasite.runtime.features.grammars.masks import GrammarMasks
from pallasite.runtime.features.logits_processors import LogitsProcessors
from pallasite.runtime.features.pooling import Pooling, last_layer_probe
from pallasite.runtime.features.probes import Probes
from pallasite.runtime.features.speculation.model_drafter import ModelDrafter
from pallasite.runtime.features.speculation.ngram_drafter import NgramDrafter
from pallasite.runtime.features.speculation.speculator import Drafter, Speculator
from pallasite.runtime.features.token_bans import TokenBanMasks
from pallasite.runtime.loop import Loop
from pallasite.runtime.text.tokenizer import Tokenizer
from pallasite.sharding.hosts import Hosts
from pallasite.sharding.mesh import DeviceGroup

DRAFT_OVERHEAD = 2  # a small model reads its weights at about half the rate of a large one
# Rows at which a step's arithmetic takes as long as reading its weights.
CPU_BALANCE_ROWS, ACCELERATOR_BALANCE_ROWS = 6, 96


class Models(NamedTuple):
    target: Model
    draft: Model | None


class Limits(NamedTuple):
    context_length: int
    max_step_tokens: int
    num_known_ids: int  # that both the model and the tokenizer have


def overrides_of(options: EngineOptions) -> Overrides:
    return Overrides(
        options.tokenizer,
        options.tokenizer_revision,
        options.hf_overrides,
        options.download_dir,
        for_pooling=options.runner == "pooling",
    )


def find_model(name: str, options: EngineOptions) -> Blueprint:
    return Blueprint.find(name, options.revision, options.load_format == "dummy", overrides_of(options))


def context_length_of(config: ModelConfig, options: EngineOptions) -> int:
    length = options.max_model_len or config.context_length
    if length > config.context_length:
        raise OptionError(f"max_model_len is {length:,}, past the model's {config.context_length:,}; lower it")
    return length


def find_draft(options: EngineOptions, tokenizer: Tokenizer) -> Blueprint | None:
    speculation = options.speculation
    if speculation is None or speculation.model is None:
        return None
    overrides = Overrides(download_dir=options.download_dir)
    draft = Blueprint.find(speculation.model, speculation.revision, options.load_format == "dummy", overrides)
    draft_tokenizer = Tokenizer(draft.folder)
    every_id = range(len(tokenizer))
    if len(draft_tokenizer) != len(tokenizer) or draft_tokenizer.decode(every_id) != tokenizer.decode(every_id):
        raise OptionError(
            f"the draft model {speculation.model} has another vocabulary; choose one from the same family"
        )
    return draft


def with_fp8_activations(model: Model) -> Model:
    """Refused unless the model has fp8 weights, on a GPU that can multiply them so."""
    from pallasite.model.ops.gpu import fp8_activations  # Pallas is slow to import

    formats = formats_in([stage.decoder for stage in model.stages])
    return dataclasses.replace(model, ops=fp8_activations.with_fp8_activations(model.ops, formats))


def load_models(
    target: Blueprint,
    draft: Blueprint | None,
    stages: Sequence[DeviceGroup],
    options: EngineOptions,
    progress: Progress | None,
) -> Models:
    """The draft model lies beside the last pipeline stage, where tokens are sampled."""
    model = target.load(stages, options.dtype, options.quantization, options.kv_cache_dtype, options.kernels, progress)
    if options.fp8_activations:
        model = with_fp8_activations(model)
    if draft is None or options.speculation is None:
        return Models(model, None)
    quantization = options.speculation.quantization
    return Models(
        model, draft.load(stages[-1:], "auto", quantization, options.kv_cache_dtype, options.kernels, progress)
    )


def build_loop(models: Models, limits: Limits, options: EngineOptions, hosts: Hosts, embeds: bool) -> Loop:
    """Only the leading host gets a loop: the others follow its steps from here, and exit when it closes."""
    fitting = memory.pool_size(models.target, models.draft, options, limits.max_step_tokens, limits.context_length)
    num_pages, num_state_slots = memory.PoolSize.smallest([memory.PoolSize(*each) for each in hosts.gather(fitting)])

    def new_runner(model: Model, name: str, has_adapters: bool = False) -> ModelRunner:
        geometry = geometry_of(model, limits.max_step_tokens)
        max_length = geometry.longest_sequence(num_pages, min(limits.context_length, model.config.context_length))
        capacity = Capacity(num_pages, options.max_num_seqs, limits.max_step_tokens, max_length, num_state_slots)
        if has_adapters:
            slots = options.max_loras, options.max_lora_rank
            return ModelRunner(AdapterPrograms(model, capacity, limits.num_known_ids, *slots), hosts, name)
        return ModelRunner(Programs(model, capacity, limits.num_known_ids), hosts, name)

    runner = new_runner(models.target, "model", has_adapters=options.enable_lora)
    draft_runner = new_runner(models.draft, "draft") if models.draft else None
    hosts.gather(None)  # the leader returns only once every host has its pool
    if not hosts.leads:
        follow(hosts, [runner, draft_runner] if draft_runner else [runner])
        sys.exit(0)
    return Loop(runner, _features(runner, draft_runner, options, embeds))


def _features(
    runner: ModelRunner, draft_runner: ModelRunner | None, options: EngineOptions, embeds: bool
) -> list[Feature]:
    programs = runner.programs
    probes = [Probes(runner, last_layer_probe(programs.model.config)), Pooling()] if embeds else [Probes(runner)]
    features: list[Feature] = [*probes, GrammarMasks(programs), TokenBanMasks(programs), LogitsProcessors()]
    if speculation := options.speculation:
        drafter: Drafter = NgramDrafter()
        if draft_runner:
            size_ratio = draft_runner.programs.model.weight_bytes / programs.model.weight_bytes
            drafter = ModelDrafter(draft_runner, cost=DRAFT_OVERHEAD * size_ratio)
        balance_rows = CPU_BALANCE_ROWS if programs.on_cpu else ACCELERATOR_BALANCE_ROWS
        features.append(Speculator(drafter, speculation.most_tokens, programs.capacity.max_step_tokens, balance_rows))
    return features
