"""What mixers cache, and how the layers share one pool for it."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import jax

from pallasite.model.errors import OptionError
from pallasite.model.layers.page_views import PageView, common_shape, elements
from pallasite.model.ops.attention_types import KVPages, KVShape
from pallasite.model.ops.latent_types import LatentShape
from pallasite.model.ops.reference import Ops
from pallasite.model.ops.state_types import StateSlots

# The commonest kind of layer stays one group while it outnumbers the rarest by no more than this.
MOST_PADDING = 1.25


@dataclass(frozen=True)
class PagedKV:
    """A key and a value for each token, in pages."""

    shape: KVShape
    window: int | None = None  # pages that lie wholly behind this many positions are freed

    def new_pages(self, ops: Ops, count: int, cache_dtype: str) -> KVPages:
        return ops.new_pages(count, self.shape, cache_dtype)


@dataclass(frozen=True)
class BorrowedKV(PagedKV):
    """The pages of the last earlier layer that has the same shape and window. It writes nothing."""


@dataclass(frozen=True)
class PagedLatents:
    """A latent and a rotary key for each token, in pages."""

    shape: LatentShape

    @property
    def window(self) -> None:
        return None

    @jax.jit(static_argnums=(0, 1, 2, 3))  # so that the arrays which are dropped are never made
    def new_pages(self, ops: Ops, count: int, cache_dtype: str) -> KVPages:
        """Both lie as the values of one KV head do."""
        rotary = ops.new_pages(count, KVShape(1, self.shape.rotary_size), cache_dtype)
        latents = ops.new_pages(count, KVShape(1, self.shape.rank), cache_dtype)
        return KVPages(rotary.values, latents.values, rotary.value_scales, latents.value_scales)


@dataclass(frozen=True)
class FixedState:
    """A state of one size for each sequence, however long it is, in slots."""

    convolution: tuple[int, int]  # the inputs that it remembers, and its channels
    recurrence: tuple[int, ...] | None = None  # the shape of the recurrence's own state

    def new_slots(self, ops: Ops, count: int) -> StateSlots:
        recurrence = ops.allocate((count, *self.recurrence), "float32") if self.recurrence else None
        return StateSlots(ops.allocate((count, *self.convolution), "float32"), recurrence)


# What a mixer may declare. Another kind of cache is another class here, which `LayerGroups` gives a place.
CacheSpec = PagedKV | PagedLatents | FixedState


class Place(NamedTuple):
    """Where a layer's cache is."""

    group: int  # whose page table it follows
    array: int  # of the pool
    view: PageView | None = None  # where the array's pages are larger than the layer's


class PoolLayout(NamedTuple):
    """The pool of one pipeline stage. A page id names one page in each of its arrays, so it serves any one group."""

    arrays: tuple[CacheSpec, ...]  # what each holds
    places: tuple[Place, ...]  # of each layer of the stage


@dataclass(frozen=True)
class LayerGroups:
    """Layers with the same window form groups of about equal size, each with a page table of its own.

    So a windowed group can free pages that a full one could not, and any group can take those pages next.
    """

    windows: tuple[int | None, ...]  # of each group
    cache_of_layer: tuple[CacheSpec, ...]
    group_of_layer: tuple[int, ...]

    @classmethod
    def of(cls, caches: Sequence[CacheSpec]) -> "LayerGroups":
        arrays_by_window = _arrays_by_window(caches)
        if not arrays_by_window:  # a group with no arrays, whose page tables serve only to find prefixes
            return cls((None,), tuple(caches), (0,) * len(caches))
        fewest = min(arrays_by_window.values())
        most = max(arrays_by_window.values())
        group_size = most if most <= MOST_PADDING * fewest else fewest

        groups: dict[tuple[int | None, int], int] = {}  # by window, and number among that window's groups
        dealt = Counter[int | None]()
        group_of_layer: list[int] = []
        for layer, cache in enumerate(caches):
            if isinstance(cache, FixedState):  # every group's batch names the slots
                group_of_layer.append(0)
                continue
            if isinstance(cache, BorrowedKV):
                group_of_layer.append(group_of_layer[_lender(caches, layer)])
                continue
            # Layers are dealt to their window's groups in turn, so that any stage has an even part of each group.
            group_count = -(-arrays_by_window[cache.window] // group_size)
            number = dealt[cache.window] % group_count
            dealt[cache.window] += 1
            group_of_layer.append(groups.setdefault((cache.window, number), len(groups)))
        return cls(tuple(window for window, _ in groups), tuple(caches), tuple(group_of_layer))

    @property
    def has_state(self) -> bool:
        return any(isinstance(cache, FixedState) for cache in self.cache_of_layer)

    def pool_layout(self, span: range) -> PoolLayout:
        """The fewest arrays for these layers. Two share one if their pages are alike and their groups are not."""
        common = _common_shape([self.cache_of_layer[layer] for layer in span])
        arrays: list[CacheSpec] = []
        places: dict[int, Place] = {}
        filled = Counter[tuple[int, int]]()  # by group and array, in elements; a page that is not shared counts one
        for layer in span:
            cache, group = self.cache_of_layer[layer], self.group_of_layer[layer]
            if isinstance(cache, BorrowedKV):
                places[layer] = places[_lender(self.cache_of_layer, layer)]
                continue
            held, size, room = cache, 1, 1
            if common and isinstance(cache, PagedKV):
                held, size, room = PagedKV(common), elements(cache.shape), elements(common)
            alike = (index for index, other in enumerate(arrays) if _have_like_pages(other, held))
            array = next((index for index in alike if filled[group, index] + size <= room), len(arrays))
            if array == len(arrays):
                arrays.append(held)
            part = -(-filled[group, array] // size)
            filled[group, array] = (part + 1) * size
            places[layer] = Place(group, array, PageView(part, room // size) if size < room else None)
        return PoolLayout(tuple(arrays), tuple(places.values()))


def _common_shape(caches: Sequence[CacheSpec]) -> KVShape | None:
    return common_shape([cache.shape for cache in caches if isinstance(cache, PagedKV)])


def _arrays_by_window(caches: Sequence[CacheSpec]) -> dict[int | None, int]:
    """How many arrays the layers of each window fill between them."""
    common = _common_shape(caches)
    filled: dict[int | None, Fraction] = defaultdict(Fraction)
    for cache in caches:
        if common and type(cache) is PagedKV:
            filled[cache.window] += Fraction(elements(cache.shape), elements(common))
        elif not isinstance(cache, FixedState | BorrowedKV):
            filled[cache.window] += 1
    return {window: math.ceil(arrays) for window, arrays in filled.items()}


def _lender(caches: Sequence[CacheSpec], borrower: int) -> int:
    wanted = caches[borrower]
    assert isinstance(wanted, BorrowedKV)
    lenders = [layer for layer in range(borrower) if caches[layer] == PagedKV(wanted.shape, wanted.window)]
    if not lenders:
        raise OptionError(f"layer {borrower} borrows a cache, but no earlier layer has one like it; keep one that does")
    return lenders[-1]


def _have_like_pages(first: CacheSpec, second: CacheSpec) -> bool:
    if isinstance(first, FixedState) or isinstance(second, FixedState):
        return False
    return type(first) is type(second) and first.shape == second.shape
