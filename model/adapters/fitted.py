"""An adapter made ready for the slots: a term for each fused part of a matrix, with the scales multiplied in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, Int

from pallasite.model.adapters.adapter import LoRAAdapter, LoRATerm, fuse
from pallasite.model.partition import TensorAxes
from pallasite.model.weights import Name


class Factors(NamedTuple):
    """Of one matrix. Zeros pad each part to the largest rank among them. A dense matrix is one expert."""

    a: Float32[np.ndarray, "experts parts rank inputs"]
    b: Float32[np.ndarray, "experts rank outputs"]
    ranks: Int[np.ndarray, "parts"]


@dataclass(frozen=True, eq=False)
class FittedAdapter:
    """Its arrays are its own, so nothing that a caller does later can change a request that waits."""

    digest: str  # of its content, which is all that tells two adapters apart
    label: str  # for errors
    factors: Mapping[Name, Factors]  # only of the matrices that it changes

    @classmethod
    def of(cls, adapter: LoRAAdapter, matrices: Mapping[Name, TensorAxes], label: str) -> "FittedAdapter":
        factors = {name: _factors(terms, name, matrices[name]) for name, terms in adapter.terms.items()}
        return cls(adapter.digest(), label, {name: each for name, each in factors.items() if each.ranks.any()})

    @property
    def rank(self) -> int:
        return max((int(each.ranks.max()) for each in self.factors.values()), default=0)

    @property
    def largest_magnitude(self) -> float:
        arrays = (array for each in self.factors.values() for array in (each.a, each.b))
        return max((float(np.abs(array).max()) for array in arrays), default=0.0)

    @property
    def cache_salt(self) -> bytes:
        return f"adapter {self.digest}".encode()


def _factors(terms: Sequence[LoRATerm], name: Name, axes: TensorAxes) -> Factors:
    part_sizes, inputs = axes.sizes
    assert inputs is not None
    experts, outputs = name.experts or 1, sum(part_sizes)
    parts = [slice(start, stop) for start, stop in pairwise(accumulate(part_sizes, initial=0))]
    fused = fuse(terms, outputs) if terms else LoRATerm(np.zeros((0, inputs)), np.zeros((outputs, 0)))
    fused_a, fused_b = fused.a.reshape(experts, fused.rank, inputs), fused.b.reshape(experts, outputs, fused.rank)
    # A part needs only the columns of B that are not zero there: those of the modules that it is made from.
    columns_of_parts = [np.flatnonzero(fused_b[:, part].any(axis=(0, 1))) for part in parts]
    ranks = np.array([len(columns) for columns in columns_of_parts], np.int32)
    a = np.zeros((experts, len(parts), ranks.max(), inputs), np.float32)
    b = np.zeros((experts, ranks.max(), outputs), np.float32)
    for number, (part, columns) in enumerate(zip(parts, columns_of_parts, strict=True)):
        a[:, number, : len(columns)] = fused_a[:, columns]
        b[:, : len(columns), part] = fused_b[:, part][..., columns].swapaxes(1, 2)
    return Factors(a, b, ranks)
