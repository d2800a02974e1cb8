"""A model on its devices, as pipeline stages."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np

from pallasite.model.config import ModelConfig
from pallasite.model.decoder import Decoder
from pallasite.model.formats.matrix import PackedMatrix
from pallasite.model.layers.cache import FixedState
from pallasite.model.ops.reference import Ops
from pallasite.model.partition import TensorCut
from pallasite.model.weights import Loader, Name, Source, WeightFormats, Weights
from pallasite.sharding.mesh import DeviceGroup


@dataclass(frozen=True)
class Stage:
    """A run of layers on one group of devices. Where the group is another host's, its arrays are mere shapes."""

    devices: DeviceGroup
    decoder: Decoder
    tensors: Mapping[Name, Any]  # the decoder's own arrays
    cuts: Mapping[Name, TensorCut]

    @property
    def weight_bytes(self) -> int:
        """On all its devices together."""
        return sum(part.size * part.dtype.itemsize for part in jax.tree.leaves(self.decoder))


@dataclass(frozen=True)
class Model:
    config: ModelConfig
    stages: tuple[Stage, ...]
    ops: Ops
    formats: WeightFormats
    cache_dtype: str

    @property
    def device_config(self) -> ModelConfig:
        """The sizes of what one tensor-parallel device holds, padding included."""
        return self.config.sharded(self.ops.axis.size)

    @property
    def decoder(self) -> Decoder:
        """Of a model that has one stage."""
        [stage] = self.stages
        return stage.decoder

    @property
    def weight_bytes(self) -> int:
        return sum(stage.weight_bytes for stage in self.stages)

    @property
    def names(self) -> list[Name]:
        return list(dict.fromkeys(name for stage in self.stages for name in stage.cuts))

    def new_pool(self, pages: int, stage: int = 0, state_slots: int = 0) -> list[Any]:
        """One device's share of the pool: each of its arrays is pages, or the slots of a recurrent state."""
        layout = self.stages[stage].decoder.pool_layout
        return [
            cache.new_slots(self.ops, state_slots)
            if isinstance(cache, FixedState)
            else cache.new_pages(self.ops, pages, self.cache_dtype)
            for cache in layout.arrays
        ]

    def plain(self, name: Name) -> Any:
        """A tensor made whole again, in the plain layout, on the host."""
        stage = next(stage for stage in self.stages if name in stage.tensors)
        shares = [stage.devices.share(stage.tensors[name], place) for place in range(len(stage.devices))]
        unpacked = [self.ops.unpack(share) if isinstance(share, PackedMatrix) else share for share in shares]
        return stage.cuts[name].join(jax.tree.map(np.asarray, unpacked))

    def with_tensors(self, source: Source, names: set[Name]) -> Self:
        """The same model with these tensors read anew, so that what was compiled for it still serves."""
        stages = []
        for stage in self.stages:
            load = Loader(source, self.ops, self.formats, stage.devices)
            tensors = {
                name: load(name, cut.axes) if name in names else stage.tensors[name] for name, cut in stage.cuts.items()
            }
            decoder = Decoder(Weights.given(tensors, len(stage.devices)), self.config, stage.decoder.span)
            stages.append(replace(stage, decoder=decoder, tensors=tensors))
        return replace(self, stages=tuple(stages))
