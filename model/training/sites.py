"""The places in a model where activations are kept or patched, and checking what a caller asks of them."""

import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from pallasite.model.config import ModelConfig
from pallasite.model.errors import OptionError
from pallasite.model.layers.attention import AttentionConfig
from pallasite.model.layers.latent_attention import LatentAttentionConfig
from pallasite.model.patch import ATTENTION_SITES, HEADS, PATTERN, RESIDUAL, Patch, check_layer, check_site
from pallasite.sharding.axes import Heads

Place = tuple[str, int]  # a site and a layer


class Edit(NamedTuple):
    """A patch as data, so that a sweep over positions or heads compiles nothing. All broadcast to the activation."""

    values: Float[Array, "..."]
    is_chosen: Bool[Array, "..."]
    adds: Bool[Array, ""]

    def __call__(self, activation: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return jnp.where(self.is_chosen, jnp.where(self.adds, activation, 0) + self.values, activation)


@dataclass(frozen=True)
class Sites:
    """Those of one model, on token ids of one shape."""

    config: ModelConfig
    num_rows: int
    num_tokens: int

    def place(self, site: str, layer: int) -> Place:
        """With the layer counted from the first."""
        check_site(site)
        check_layer(layer)
        count = self._num_layers(site)
        if not -count <= layer < count:
            raise OptionError(f"there is no {site!r} at layer {layer}; its layers run from 0 to {count - 1}")
        layers = self._layers_with(site)
        if layer % count not in layers:
            raise OptionError(
                f"layer {layer} has a recurrent mixer, which has no {site!r}; "
                f"use its 'mixer', or a layer with attention: {layers}"
            )
        return site, int(layer) % count

    def kept_places(self, keep: str | Iterable[str | Place]) -> dict[Place, Place]:
        """Each under the key that the caller gave. A site alone stands for all the layers that have it."""
        places: dict[Place, Place] = {}
        for entry in [keep] if isinstance(keep, str) else keep:
            match entry:
                case str(site):
                    check_site(site)
                    if not (layers := self._layers_with(site)):
                        raise OptionError(f"every mixer of this model is recurrent, so it has no {site!r}; use 'mixer'")
                    places |= {(site, layer): (site, layer) for layer in layers}
                case (site, layer):
                    place = self.place(site, layer)
                    places[site, int(layer)] = place
                case _:
                    raise OptionError(
                        f"keep has {reprlib.repr(entry)}, but lists sites and pairs, as in ['mixer', ('pattern', 3)]"
                    )
        return places

    def edit(self, patch: Patch) -> Edit:
        site, layer = self.place(patch.site, patch.layer)
        at_position = self._chosen_positions(patch)
        if site not in ATTENTION_SITES:
            sizes = {"tokens": self.num_tokens, "width": self.config.width}
            return self._edit(patch, sizes, at_position[:, :, None])
        heads = self._heads(layer)
        at_head = _chosen(patch, "heads", heads.queries)
        if site == HEADS:
            sizes = {"tokens": self.num_tokens, "heads": heads.queries, "head": heads.head_size}
            return self._edit(patch, sizes, at_position[:, :, None, None] & at_head[:, None])
        assert site == PATTERN
        sizes = {"heads": heads.queries, "queries": self.num_tokens, "keys": self.num_tokens}
        return self._edit(patch, sizes, at_position[:, None, :, None] & at_head[:, None, None])

    def _edit(self, patch: Patch, sizes: dict[str, int], is_chosen: Bool[Array, "..."]) -> Edit:
        shape = (self.num_rows, *sizes.values())
        values = _array(patch, "values").astype(jnp.float32)
        if not _broadcasts(values.shape, shape):
            raise OptionError(
                f"{patch} has values of the shape {values.shape}, which does not broadcast to the activation's, "
                f"[batch, {', '.join(sizes)}] = {shape}; give the whole activation, and choose with positions"
            )
        return Edit(values, is_chosen, jnp.asarray(bool(patch.add)))

    def _chosen_positions(self, patch: Patch) -> Bool[Array, "batch tokens"]:
        shape = (self.num_rows, self.num_tokens)
        if patch.positions is None or (mask := _array(patch, "positions")).dtype != bool:
            return jnp.broadcast_to(_chosen(patch, "positions", self.num_tokens), shape)
        if not _broadcasts(mask.shape, shape):
            raise OptionError(f"{patch} has a mask of the shape {mask.shape}, but the token ids have {shape}")
        return jnp.broadcast_to(mask, shape)

    def _num_layers(self, site: str) -> int:
        return len(self.config.layers) + (site == RESIDUAL)

    def _layers_with(self, site: str) -> list[int]:
        layers = range(self._num_layers(site))
        return [layer for layer in layers if site not in ATTENTION_SITES or self._attends(layer)]

    def _attends(self, layer: int) -> bool:
        return isinstance(self.config.layers[layer].mixer, AttentionConfig | LatentAttentionConfig)

    def _heads(self, layer: int) -> Heads:
        mixer = self.config.layers[layer].mixer
        assert isinstance(mixer, AttentionConfig | LatentAttentionConfig)
        return mixer.heads


def _chosen(patch: Patch, field: str, count: int) -> Bool[Array, "count"]:
    """Numbers that JAX is tracing cannot be checked. One of them that is out of range chooses nothing."""
    if getattr(patch, field) is None:
        return jnp.ones(count, bool)
    numbers = _array(patch, field)
    if numbers.ndim > 1 or (numbers.size and not jnp.issubdtype(numbers.dtype, jnp.integer)):
        raise OptionError(
            f"{patch} has the {field} {reprlib.repr(getattr(patch, field))}; give a list of whole numbers"
        )
    if not isinstance(numbers, jax.core.Tracer):
        for number in np.ravel(numbers):
            if not -count <= number < count:
                raise OptionError(f"{patch} has {number} among its {field}, but they run from 0 to {count - 1}")
    return jnp.isin(jnp.arange(count), jnp.where(numbers < 0, numbers + count, numbers))


def _array(patch: Patch, field: str) -> Any:
    given = getattr(patch, field)
    try:
        with jax.ensure_compile_time_eval():  # so that plain numbers can be checked under `jit` too
            return jnp.asarray(given)
    except (TypeError, ValueError, OverflowError):
        raise OptionError(f"{patch} has the {field} {reprlib.repr(given)}, which are not numbers") from None


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, wanted) for size, wanted in pairs)
