"""The programs of an engine that serves LoRA adapters: the usual ones with more arguments, and those that load."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.stages import Lowered

from pallasite.model.adapters.slot_layout import SlotLayout
from pallasite.model.loaded import Model
from pallasite.runtime.execution.adapter_tables import AdapterTables, DeviceAdapters, FactorPair, write_factors
from pallasite.runtime.execution.forward import ForwardPass
from pallasite.runtime.execution.program_keys import Forward, Sample
from pallasite.runtime.execution.programs import Capacity, Programs
from pallasite.runtime.execution.sample import SamplePass
from pallasite.sharding.mesh import SPLIT


class AdapterPrograms(Programs):
    """Each list of weights ends in the shapes of the adapters' tables, for which a worker puts in its own arrays."""

    def __init__(self, model: Model, capacity: Capacity, num_known_ids: int, max_adapters: int, max_rank: int) -> None:
        super().__init__(model, capacity, num_known_ids)
        self.max_adapters = max_adapters
        self._layouts = [SlotLayout(model, stage, max_adapters, max_rank) for stage in range(len(model.stages))]

    def weights(self, stage: int) -> list[Any]:
        return super().weights(stage) + self._table_shapes(stage)

    def head_weights(self) -> list[Any]:
        return super().head_weights() + self._table_shapes(self.last_stage)

    def new_adapters(self, stage: int) -> DeviceAdapters:
        """What loads an adapter is compiled here, once for all adapters."""
        writers = [lowered.compile() for lowered in self.lower_writers(stage)]
        devices = self.model.stages[stage].devices
        return DeviceAdapters(self._layouts[stage], devices, self.model.ops, self.capacity.num_slots, writers)

    def lower_writers(self, stage: int) -> list[Lowered]:
        """For each stack, the program that writes one matrix's factors into one slot."""
        writers = []
        for a, b, _ in self._layouts[stage].stack_shapes:
            stack = FactorPair(a, b)
            new = jax.tree.map(lambda factors: jax.ShapeDtypeStruct(factors.shape[2:], factors.dtype), stack)
            split, whole = self._end_to_end([stack, new]), [np.zeros(2, np.int32)]
            writers.append(self._lower(write_factors, stage, split=split, whole=whole, results=SPLIT, donated=[0]))
        return writers

    def _forward_pass(self, key: Forward) -> ForwardPass:
        return dataclasses.replace(super()._forward_pass(key), slot_layout=self._layouts[key.stage])

    def _sample_pass(self, key: Sample) -> SamplePass:
        return dataclasses.replace(super()._sample_pass(key), slot_layout=self._layouts[-1])

    def _table_shapes(self, stage: int) -> list[Any]:
        return jax.tree.leaves(self._end_to_end(AdapterTables.shapes(self._layouts[stage], self.capacity.num_slots)))

    def _end_to_end(self, share: Any) -> Any:
        """A split array is its shares, end to end."""
        num_shares = self.model.ops.axis.size
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct((num_shares * len(a), *a.shape[1:]), a.dtype), share)
