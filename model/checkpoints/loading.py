"""From a model's name to a model on its devices."""

import json
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import jax

from pallasite.model.checkpoints import saved
from pallasite.model.checkpoints.checkpoint import Checkpoint
from pallasite.model.checkpoints.hub import find_folder
from pallasite.model.checkpoints.overrides import NO_OVERRIDES, Overrides
from pallasite.model.checkpoints.random_weights import RandomWeights
from pallasite.model.checkpoints.safetensors_files import list_tensors
from pallasite.model.checkpoints.snapshot import FolderSnapshot
from pallasite.model.checkpoints.stored import float_type
from pallasite.model.config import ModelConfig
from pallasite.model.decoder import Decoder, matrix_count
from pallasite.model.errors import CheckpointError, OptionError
from pallasite.model.families import family_of
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.unknown_settings import refuse_unknown_settings
from pallasite.model.formats.weight_format import FLOAT_FORMATS
from pallasite.model.loaded import Model, Stage
from pallasite.model.ops.choice import choose_ops, choose_types
from pallasite.model.ops.reference import Ops
from pallasite.model.weights import Loader, Source, WeightFormats, Weights
from pallasite.sharding.collectives import TensorAxis
from pallasite.sharding.mesh import DeviceGroup

Progress = Callable[[int, int], None]  # told how many matrices are loaded, and of how many


@dataclass(frozen=True)
class Blueprint:
    """A model that has been found and understood, but not yet loaded."""

    folder: Path
    tokenizer_folder: Path
    snapshot: FolderSnapshot
    config: ModelConfig
    source: Source
    stored_dtype: str
    origin: saved.Origin
    quantization: str | None = None  # that a saved model already has

    @classmethod
    def find(
        cls,
        model: str | os.PathLike[str],
        revision: str | None = None,
        dummy: bool = False,
        overrides: Overrides = NO_OVERRIDES,
    ) -> "Blueprint":
        folder = find_folder(model, revision, weights=not dummy, cache_dir=overrides.download_dir)
        tokenizer_folder = overrides.tokenizer_folder(os.fspath(model), folder)
        snapshot = overrides.snapshot(folder, tokenizer_folder, weights=not dummy)
        settings = CheckpointConfig(overrides.read_config(folder))
        if quantized := settings.get("quantization_config", dict[str, Any]()):
            raise CheckpointError(
                f"{model} is already quantized ({quantized.get('quant_method', 'bitsandbytes')}), in a format that "
                "Pallasite does not read; name the original model, and set quantization to int8, int4 or fp8"
            )
        family = family_of(settings)
        config = family.read_config(settings)
        if saved.is_saved(folder):
            own = saved.SavedModel(folder)
            dtype, config = own.formats.dtype, saved.with_layers(config, own.origin.layers)
            source: Source = RandomWeights(dtype) if dummy else own
            return cls(folder, tokenizer_folder, snapshot, config, source, dtype, own.origin, own.formats.quantization)
        refuse_unknown_settings(settings, family.unused_settings)
        local = Path(model).expanduser().is_dir()  # else the folder is a snapshot, named after its commit
        origin = saved.Origin(str(folder.resolve())) if local else saved.Origin(str(model), folder.name)
        if dummy:
            dtype = settings.get("dtype", settings.get("torch_dtype", "bfloat16"))
            dtype = dtype if dtype in FLOAT_FORMATS else "bfloat16"
            return cls(folder, tokenizer_folder, snapshot, config, RandomWeights(dtype), dtype, origin)
        tensors = [tensor.as_stored() for tensor in list_tensors(folder)]
        checkpoint = Checkpoint(folder, tensors, family, config)
        config = replace(config, head=replace(config.head, tied=checkpoint.tied))
        return cls(folder, tokenizer_folder, snapshot, config, checkpoint, float_type(tensors) or "bfloat16", origin)

    @property
    def files_to_save(self) -> dict[str, bytes]:
        """The config, tokenizer and templates as they were loaded."""
        files = {name: content for name, content in self.snapshot.small_files.items() if name != saved.MANIFEST}
        settings = CheckpointConfig(json.loads(files["config.json"]))
        if family_of(settings).read_config(settings).head.tied != self.config.head.tied:
            files["config.json"] = json.dumps(settings.values | {"tie_word_embeddings": False}, indent=2).encode()
        return files

    def load(
        self,
        groups: Sequence[DeviceGroup],
        dtype: str = "auto",
        quantization: str | None = None,
        kv_cache_dtype: str = "auto",
        kernels: str = "auto",
        progress: Progress | None = None,
    ) -> Model:
        if self.quantization and quantization not in (None, self.quantization):
            raise OptionError(
                f"quantization is {quantization!r}, but {self.folder} was saved in {self.quantization}; "
                f"leave quantization out, or load the original, {self.origin.model}"
            )
        config, quantization = self.config, quantization or self.quantization
        # A follower may hold no part of a draft model.
        device = next((device for group in groups for device in group.local.values()), jax.local_devices()[0])
        types = choose_types(device, self.stored_dtype, dtype, quantization, kv_cache_dtype, config.overflows_float16)
        formats = WeightFormats(types.weights, quantization)
        routers = [formats.dtype] if config.has_experts else []
        specs = config.sharded(len(groups[0])).attention_specs
        specs = tuple(
            replace(spec, alibi_slopes=spec.alibi_slopes and spec.alibi_slopes[: spec.heads]) for spec in specs
        )
        ops, problems = choose_ops(device, kernels, types, specs, sorted({*formats.used, *routers}))
        for problem in problems:
            warnings.warn(f"{problem} `pallasite doctor` has the details.", stacklevel=1)
        return self.build(groups, ops, formats, types.cache, progress)

    def build(
        self,
        groups: Sequence[DeviceGroup],
        ops: Ops,
        formats: WeightFormats,
        cache_dtype: str,
        progress: Progress | None = None,
    ) -> Model:
        """A stage on each group. Where this process has none of a group's devices, nothing is read."""
        config, loaded, stages = self.config, count(1), []
        ops, total = replace(ops, axis=TensorAxis(len(groups[0]))), matrix_count(config)

        def on_matrix() -> None:
            if progress:
                progress(min(next(loaded), total), total)

        for devices, span in zip(groups, config.stage_spans(len(groups)), strict=True):
            source = self.source if devices.local else RandomWeights(formats.dtype)
            packer = ops if devices.local or devices.absent else Ops()  # another host's layout is its own affair
            load = Loader(source, packer, formats, devices, on_matrix)
            make = partial(Decoder, Weights(load, len(devices)), config, span)
            decoder = make() if devices.local else jax.eval_shape(make)
            stages.append(Stage(devices, decoder, load.tensors if devices.local else {}, load.cuts))
        model = Model(config, tuple(stages), ops, formats, cache_dtype)
        if not isinstance(self.source, RandomWeights):
            self.snapshot.finish_reading()
        if isinstance(self.source, Checkpoint):
            self.source.check_all_read(model.names, len(config.layers))
        return model

    def save(self, model: Model, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write a model that was loaded from here, with its weights as they are now."""
        if isinstance(self.source, RandomWeights):
            raise OptionError("this model's weights are random; load it without load_format='dummy' to save it")
        saved.save(
            folder, model.names, model.plain, model.formats, self.origin, self.files_to_save, overwrite=overwrite
        )
