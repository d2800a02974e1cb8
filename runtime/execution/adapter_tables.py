"""The slots for LoRA adapters on one stage's devices. What they hold is data, so loading compiles nothing."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.stages import Compiled
from jaxtyping import Array, Float, Int

from pallasite.model.adapters.fitted import Factors
from pallasite.model.adapters.slot_layout import SlotLayout
from pallasite.model.ops.low_rank_types import NO_ADAPTER, FactorStack
from pallasite.model.ops.reference import Ops
from pallasite.model.weights import Name
from pallasite.sharding.mesh import DeviceGroup


class AdapterTables(NamedTuple):
    """Each device has a share of its own of every array, also of those that are the same on all."""

    stacks: list[FactorStack]
    adapter_slots: Int[Any, "slots"]  # of the sequence in each of the engine's slots

    @classmethod
    def shapes(cls, layout: SlotLayout, num_sequences: int) -> "AdapterTables":
        """Of one device's share."""
        return cls(layout.stack_shapes, jax.ShapeDtypeStruct((num_sequences,), np.int32))

    @classmethod
    def of_leaves(cls, leaves: list[Any]) -> "AdapterTables":
        *stacked, adapter_slots = leaves
        size = len(FactorStack._fields)
        return cls(
            [FactorStack(*stacked[start : start + size]) for start in range(0, len(stacked), size)], adapter_slots
        )


class FactorPair(NamedTuple):
    a: Float[Any, "*places experts parts rank inputs"]
    b: Float[Any, "*places experts rank outputs"]


def write_factors(stack: FactorPair, new: FactorPair, index_and_slot: Int[Array, "2"]) -> FactorPair:
    def written(factors: Array, own: Array) -> Array:
        return lax.dynamic_update_slice(factors, own[None, None], (*index_and_slot, *[0] * own.ndim))

    return jax.tree.map(written, stack, new)


class DeviceAdapters:
    """The arrays that a queued step was given never change under it: a write is queued behind it."""

    def __init__(
        self, layout: SlotLayout, devices: DeviceGroup, ops: Ops, num_sequences: int, writers: list[Compiled]
    ) -> None:
        """`writers` are `write_factors`, compiled for each stack."""
        self._writers = writers
        self._layout = layout
        self._devices = devices
        self._ranks = [np.zeros(stack.ranks.shape, np.int32) for stack in layout.stack_shapes]

        def new_stack(stack: FactorStack, ranks: np.ndarray) -> FactorStack:
            a, b = devices.distribute(lambda _: [ops.allocate(each.shape, each.dtype) for each in (stack.a, stack.b)])
            return FactorStack(a, b, self._on_each_device(ranks))

        stacks = [new_stack(*each) for each in zip(layout.stack_shapes, self._ranks, strict=True)]
        self._tables = AdapterTables(stacks, self._on_each_device(np.full(num_sequences, NO_ADAPTER, np.int32)))

    def filled_into(self, weights: list[Any]) -> list[Array]:
        """`weights` end in the tables' shapes."""
        arrays = jax.tree.leaves(self._tables)
        return weights[: -len(arrays)] + arrays

    def load(self, slot: int, adapter: Mapping[Name, Factors]) -> None:
        """Only the matrices that change are written."""
        pairs = [FactorPair(stack.a, stack.b) for stack in self._tables.stacks]
        for ranks in self._ranks:
            ranks[:, slot] = 0
        for name, factors in adapter.items():
            if name not in self._layout.places:  # it is another stage's
                continue
            for (stack, index), new in zip(self._layout.places[name], self._shares(name, factors), strict=True):
                pairs[stack] = self._writers[stack](pairs[stack], new, np.array([index, slot], np.int32))
                self._ranks[stack][index, slot] = factors.ranks
        stacks = [
            FactorStack(*pair, self._on_each_device(ranks)) for pair, ranks in zip(pairs, self._ranks, strict=True)
        ]
        self._tables = self._tables._replace(stacks=stacks)

    def assign(self, adapter_slots: Int[np.ndarray, "slots"]) -> None:
        self._tables = self._tables._replace(adapter_slots=self._on_each_device(adapter_slots))

    def _shares(self, name: Name, factors: Factors) -> list[FactorPair]:
        def share_of(device_place: int) -> list[FactorPair]:
            return [FactorPair(each.a, each.b) for each in self._layout.shares(name, factors, device_place)]

        return self._devices.distribute(share_of)

    def _on_each_device(self, array: np.ndarray) -> Array:
        return self._devices.distribute(lambda _: array.copy())  # a CPU's device would share the host's memory
