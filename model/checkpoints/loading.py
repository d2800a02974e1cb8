"""From a model's name to a model on its devices."""

import json
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import jax

from pallasite.cpu_kernels.machine import return_freed_memory
from pallasite.model.checkpoints import saved
from pallasite.model.checkpoints.checkpoint import Checkpoint
from pallasite.model.checkpoints.embedding_config import MODULES
from pallasite.model.checkpoints.hub import weight_names
from pallasite.model.checkpoints.kept_formats import (
    KeptFormats,
    Layouts,
    RandomCodes,
    is_quantized,
    layouts_of,
    usual_layouts,
)
from pallasite.model.checkpoints.opening import ModelFiles, open_files
from pallasite.model.checkpoints.overrides import NO_OVERRIDES, Overrides
from pallasite.model.checkpoints.quantized.methods import Quantization, without_quantization_config
from pallasite.model.checkpoints.random_weights import RandomWeights
from pallasite.model.checkpoints.safetensors_files import list_tensors
from pallasite.model.checkpoints.snapshot import FolderSnapshot
from pallasite.model.checkpoints.stored import Stored, float_type
from pallasite.model.config import ModelConfig
from pallasite.model.decoder import Decoder, matrix_count
from pallasite.model.errors import OptionError
from pallasite.model.families import family_of
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.unknown_settings import refuse_unknown_settings
from pallasite.model.formats.weight_format import FLOAT_FORMATS
from pallasite.model.loaded import Model, Stage
from pallasite.model.ops.choice import Types, choose_cache, choose_ops, choose_types
from pallasite.model.ops.mixer_specs import of_first_device
from pallasite.model.ops.reference import Ops
from pallasite.model.weights import Loader, Source, WeightFormats, Weights
from pallasite.sharding.collectives import TensorAxis
from pallasite.sharding.mesh import DeviceGroup

Progress = Callable[[int, int], None]  # told how many matrices are loaded, and of how many


@dataclass(frozen=True)
class Blueprint:
    """A model that has been found and understood, but not yet loaded."""

    files: ModelFiles
    config: ModelConfig
    source: Source
    stored_dtype: str
    origin: saved.Origin
    quantization: str | None = None  # that a saved model already has
    layouts: Layouts = field(default_factory=dict)  # of the matrices that another tool stored
    has_head: bool = True  # an embedding model may have none; its embedding table then stands in, as if tied

    @classmethod
    def find(
        cls,
        model: str | os.PathLike[str],
        revision: str | None = None,
        dummy: bool = False,
        overrides: Overrides = NO_OVERRIDES,
    ) -> "Blueprint":
        files = open_files(model, revision, not dummy, overrides)
        settings = CheckpointConfig(overrides.read_config(files.folder))
        family = family_of(settings)
        config = family.read_config(settings)
        if saved.is_saved(files.folder):
            own = saved.SavedModel(files.folder)
            dtype, config = own.formats.dtype, saved.with_layers(config, own.origin.layers)
            has_head = config.head.tied or (files.folder / saved.WEIGHTS / "head").is_dir()
            config = config if has_head else _with_tied_head(config, True)
            layouts = own.layouts(config)
            source: Source = RandomCodes(dtype, layouts) if dummy else own
            return cls(files, config, source, dtype, own.origin, own.formats.quantization, layouts, has_head)
        quantization = Quantization.of(settings)
        refuse_unknown_settings(settings, family.unused_settings)
        dtype = settings.get("dtype", settings.get("torch_dtype", "bfloat16"))
        dtype = dtype if dtype in FLOAT_FORMATS else "bfloat16"
        if dummy and not files.gguf and not (quantization and _has_weights(files.folder)):
            layouts = usual_layouts(config, quantization.method.usual_format, quantization.name) if quantization else {}
            return cls(files, config, RandomCodes(dtype, layouts), dtype, files.origin, layouts=layouts)
        tensors = _stored_tensors(files, quantization)
        checkpoint = Checkpoint(files.location, tensors, family, config)
        embeds = overrides.for_pooling or MODULES in files.snapshot.small_files
        has_head = checkpoint.has_head or not embeds  # any other model is refused when its head is read
        config = _with_tied_head(config, checkpoint.tied or not has_head)
        dtype = float_type(tensors) or dtype
        layouts = layouts_of(config, checkpoint.sources) if files.gguf or quantization else {}
        source = RandomCodes(dtype, layouts) if dummy else checkpoint
        return cls(files, config, source, dtype, files.origin, layouts=layouts, has_head=has_head)

    @property
    def folder(self) -> Path:
        """That holds config.json. For a GGUF file it is a temporary one."""
        return self.files.folder

    @property
    def tokenizer_folder(self) -> Path:
        return self.files.tokenizer_folder

    @property
    def snapshot(self) -> FolderSnapshot:
        return self.files.snapshot

    @property
    def quantized_as(self) -> str | None:
        """The names of the formats that the files are already quantized in."""
        formats = {run.format for layout in self.layouts.values() for run in layout if run.format.is_quantized}
        return self.quantization or " and ".join(sorted(map(str, formats))) or None

    def require_head(self, command: str) -> None:
        if not self.has_head:
            raise OptionError(f"{command} works on next-token predictions, but this model has no head; it only embeds")

    def choose_formats(
        self, device: Any, dtype: str, quantization: str | None, kv_cache_dtype: str
    ) -> tuple[Types, WeightFormats]:
        """What these options come to, for this model on this device."""
        if self.quantized_as and quantization not in (None, self.quantization):
            original = f"the original, {self.origin.model}" if self.quantization else "a model that is not quantized"
            raise OptionError(
                f"quantization is {quantization!r}, but {self.files.location} was saved in {self.quantized_as}; "
                f"leave quantization out, or load {original}"
            )
        quantization, overflows = quantization or self.quantization, self.config.overflows_float16
        types = choose_types(
            device,
            self.stored_dtype,
            dtype,
            quantization or self.quantized_as,
            kv_cache_dtype,
            overflows,
            self.config.has_large_keys,
        )
        if quantization or not self.layouts:
            return types, WeightFormats(types.weights, quantization)
        keeps_floats = dtype == "auto" and device.platform == "cpu"  # a GPU multiplies in one type
        kept = tuple((name, layout) for name, layout in self.layouts.items() if keeps_floats or is_quantized(layout))
        return types, KeptFormats(types.weights, layouts=kept) if kept else WeightFormats(types.weights)

    @property
    def files_to_save(self) -> dict[str, bytes]:
        """The config, tokenizer and templates as they were loaded."""
        files = {name: content for name, content in self.snapshot.small_files.items() if name != saved.MANIFEST}
        settings = CheckpointConfig(json.loads(files["config.json"]))
        if (unquantized := without_quantization_config(settings.values)) != settings.values:
            settings = CheckpointConfig(unquantized)  # a saved model's manifest says how its weights are stored
            files["config.json"] = json.dumps(unquantized, indent=2).encode()
        if family_of(settings).read_config(settings).head.tied and not self.config.head.tied:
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
        config = self.config
        # A follower may hold no part of a draft model.
        device = next((device for group in groups for device in group.local.values()), jax.local_devices()[0])
        types, formats = self.choose_formats(device, dtype, quantization, kv_cache_dtype)
        routers = [formats.dtype] if config.has_experts else []
        specs = tuple(map(of_first_device, config.sharded(len(groups[0])).mixer_specs))
        ops, problems = choose_ops(device, kernels, types, specs, sorted({*formats.used, *routers}))
        for problem in problems:
            warnings.warn(f"{problem} `pallasite doctor` has the details.", stacklevel=1)
        return self.build(groups, ops, formats, choose_cache(ops, types, specs), progress)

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
            source = self.source if devices.local else RandomCodes(formats.dtype, self.layouts)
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
            if self.files.gguf:
                self.files.gguf.report()
        return_freed_memory()
        return model

    def save(self, model: Model, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write a model that was loaded from here, with its weights as they are now."""
        if isinstance(self.source, RandomWeights):
            raise OptionError("this model's weights are random; load it without load_format='dummy' to save it")
        formats = WeightFormats(model.formats.dtype, model.formats.quantization)
        saved.save(folder, model.names, model.plain, formats, self.origin, self.files_to_save, overwrite=overwrite)


def _with_tied_head(config: ModelConfig, tied: bool) -> ModelConfig:
    return replace(config, head=replace(config.head, tied=tied))


def _has_weights(folder: Path) -> bool:
    return all((folder / name).is_file() for name in weight_names(folder))


def _stored_tensors(files: ModelFiles, quantization: Quantization | None) -> list[Stored]:
    if files.gguf:
        return files.gguf.tensors()
    listed = list_tensors(files.folder)
    return quantization.tensors(files.folder, listed) if quantization else [tensor.as_stored() for tensor in listed]
