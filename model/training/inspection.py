"""One pass through the differentiable model that keeps and patches activations."""

import itertools
import reprlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
from jaxtyping import Array, Float

from pallasite.model.errors import OptionError
from pallasite.model.layers.layer import Layer, Stream
from pallasite.model.ops.dense import weigh_values
from pallasite.model.patch import HEADS, PATTERN, RESIDUAL, Patch
from pallasite.model.training.ops import DifferentiableOps
from pallasite.model.training.sites import Edit, Place, Sites


class Inspection:
    """Its `tap` and `run_layer` are for one call of a decoder, after which `activations` has what was to be kept."""

    def __init__(self, sites: Sites, keep: str | Iterable[str | Place], patches: Patch | Iterable[Patch]) -> None:
        self._length = sites.num_tokens
        self._places = sites.kept_places(keep)
        self._kept: dict[Place, Array] = {}
        self._layer_numbers = itertools.count()
        self._edits: dict[Place, list[Edit]] = {}
        for patch in [patches] if isinstance(patches, Patch) else patches:
            if not isinstance(patch, Patch):
                raise OptionError(f"patches is a list of pallasite.Patch, but has {reprlib.repr(patch)}")
            self._edits.setdefault(sites.place(patch.site, patch.layer), []).append(sites.edit(patch))

    @property
    def activations(self) -> dict[Place, Array]:
        return {key: self._kept[place] for key, place in self._places.items()}

    def tap(self, depth: int, stream: Stream) -> Stream:
        place = RESIDUAL, depth
        if place not in self._edits and place not in self._places.values():
            return stream
        rows = _edited(stream.reshape(-1, self._length, stream.shape[-1]), self._edits.get(place, ()))
        if place in self._places.values():
            self._kept[place] = rows
        return rows.reshape(stream.shape)

    def run_layer(self, layer: Layer, ops: DifferentiableOps, *arguments: Any) -> Any:
        number = next(self._layer_numbers)

        def own_sites(places: Iterable[Place]) -> frozenset[str]:
            return frozenset(site for site, at in places if at == number and site != RESIDUAL)

        edits = {site: self._edits[site, number] for site in own_sites(self._edits)}
        results, kept = _tapped_layer(layer, ops.length, own_sites(self._places.values()), edits, *arguments)
        self._kept |= {(site, number): activation for site, activation in kept.items()}
        return results


@partial(jax.jit, static_argnums=(1, 2))
def _tapped_layer(
    layer: Layer, length: int, kept_sites: frozenset[str], edits: dict[str, list[Edit]], *arguments: Any
) -> tuple[Any, dict[str, Array]]:
    """Like layers with like taps share one program."""
    activations = {}

    def tap(site: str, activation: Float[Array, "batch *shape"]) -> Float[Array, "batch *shape"]:
        activations[site] = _edited(activation, edits.get(site, ()))
        return activations[site]

    def tap_update(site: str, update: Stream) -> Stream:
        return tap(site, update.reshape(-1, length, update.shape[-1])).reshape(update.shape)

    opens_attention = not {PATTERN, HEADS}.isdisjoint({*kept_sites, *edits})
    ops = _OpenAttentionOps(length=length, tap=tap) if opens_attention else DifferentiableOps(length=length)
    results = partial(layer, tap=tap_update)(ops, *arguments)
    return results, {site: activations[site] for site in kept_sites}


@dataclass(frozen=True)
class _OpenAttentionOps(DifferentiableOps):
    """It holds every window's pattern at once, where the others hold one at a time."""

    tap: Callable[[str, Array], Array] = field(kw_only=True)

    def _attend(
        self, pattern_of: Callable[..., Array], inputs: Sequence[Array], values: Array
    ) -> Float[Array, "windows length heads value"]:
        patterns = self.tap(PATTERN, jax.vmap(pattern_of)(*inputs))
        return self.tap(HEADS, jax.vmap(weigh_values)(patterns, values))


def _edited(activation: Float[Array, "*shape"], edits: Sequence[Edit]) -> Float[Array, "*shape"]:
    for edit in edits:
        activation = edit(activation)
    return activation
