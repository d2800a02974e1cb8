"""The table from logical axes to mesh axes, and how an axis is cut into equal shares."""

import math
from dataclasses import dataclass
from typing import NamedTuple

TENSOR = "tensor"
STAGE = "stage"

MESH_AXES: dict[str, str | None] = {
    "heads": TENSOR,
    "kv_heads": TENSOR,  # of the weights, and of the KV pool
    "mlp": TENSOR,  # also within each expert
    "channels": TENSOR,  # of a convolution that has no heads
    "vocab": TENSOR,
    "width": None,
    "head": None,  # the elements of one head
    "latent": None,  # what latent attention compresses a token to
    "per_layer": None,  # of a token's embedding for one layer, or for all
    "experts": None,
    "positions": None,
}
WEIGHT_GROUP = 32  # quantized weights have a scale for so many inputs, so a cut of the inputs must not part them
# Shares are multiples of these. 128 is a tile of the GPU's kernels.
UNITS = {"mlp": WEIGHT_GROUP, "channels": WEIGHT_GROUP, "vocab": 128}


class Cut(NamedTuple):
    """Each device holds its span of the axis, then zeros up to `size`. Spans may be empty, and may repeat."""

    size: int
    spans: tuple[range, ...]

    def times(self, factor: int) -> "Cut":
        return Cut(self.size * factor, tuple(range(span.start * factor, span.stop * factor) for span in self.spans))


def whole(size: int, shards: int) -> Cut:
    return Cut(size, (range(size),) * shards)


def even(size: int, shards: int, unit: int = 1) -> Cut:
    """Shares that begin and end on multiples of `unit`."""
    share = size if shards == 1 else -(-size // (shards * unit)) * unit
    return Cut(share, tuple(range(min(i * share, size), min((i + 1) * share, size)) for i in range(shards)))


@dataclass(frozen=True)
class Axis:
    """One axis of a tensor, as the block that asks for the tensor declares it."""

    name: str  # a key of MESH_AXES
    size: int

    def __post_init__(self) -> None:
        if self.name not in MESH_AXES:
            raise ValueError(f"{self.name!r} is no logical axis; add it to MESH_AXES, which says how it is shared out")

    @property
    def is_split(self) -> bool:
        return MESH_AXES[self.name] is not None

    def cut(self, shards: int) -> Cut:
        return even(self.size, shards, UNITS[self.name]) if self.is_split else whole(self.size, shards)

    def times(self, factor: int) -> "Axis":
        """The axis of a vector that has `factor` entries for each of this one's."""
        return _RepeatedAxis(self.name, self.size * factor, self, factor)


@dataclass(frozen=True)
class _RepeatedAxis(Axis):
    base: Axis
    factor: int

    def cut(self, shards: int) -> Cut:
        return self.base.cut(shards).times(self.factor)


class Heads(NamedTuple):
    """Query heads and the KV heads that they attend to, which must end up on the same devices."""

    queries: int
    keys: int
    head_size: int

    @property
    def query_axis(self) -> Axis:
        return self.query_axis_of(self.head_size)

    @property
    def kv_axis(self) -> Axis:
        return self.kv_axis_of(self.head_size)

    def query_axis_of(self, size: int) -> Axis:
        """An axis with `size` entries for each query head, which go to that head's device."""
        return _HeadsAxis("heads", self.queries * size, self, size)

    def kv_axis_of(self, size: int) -> Axis:
        return _HeadsAxis("kv_heads", self.keys * size, self, size)

    def cuts(self, shards: int) -> tuple[Cut, Cut]:
        """Of the query heads and of the KV heads, counted in heads."""
        unit = WEIGHT_GROUP // math.gcd(WEIGHT_GROUP, self.head_size)  # the fewest heads that fill whole groups
        queries_per_key = self.queries // self.keys
        copies = shards // self.keys
        if copies < 2 or queries_per_key % unit:
            keys = even(self.keys, shards, unit // math.gcd(unit, queries_per_key))
            return keys.times(queries_per_key), keys

        # Each KV head is on several devices, which share out its query heads.
        share = even(queries_per_key, copies, unit)
        query_spans, key_spans = [], []
        for key in range(self.keys):
            first = key * queries_per_key
            for span in share.spans:
                query_spans.append(range(first + span.start, first + span.stop))
                key_spans.append(range(key, key + 1))
        idle = [range(0)] * (shards - len(key_spans))
        return Cut(share.size, (*query_spans, *idle)), Cut(1, (*key_spans, *idle))


@dataclass(frozen=True)
class _HeadsAxis(Axis):
    heads: Heads
    entries_a_head: int

    def cut(self, shards: int) -> Cut:
        queries, keys = self.heads.cuts(shards)
        return (queries if self.name == "heads" else keys).times(self.entries_a_head)
