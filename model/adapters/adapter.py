"""A LoRA adapter in memory. It is a pytree of its arrays, so JAX differentiates it and optax trains it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from pallasite.model.weights import Name


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LoRATerm:
    """Adds `scale * b @ a` to a matrix's outputs from `start` on. A fused matrix has a term for each adapted part."""

    a: Float[Any, "*experts rank inputs"]
    b: Float[Any, "*experts outputs rank"]
    scale: float = field(default=1.0, metadata={"static": True})
    start: int = field(default=0, metadata={"static": True})

    @property
    def rank(self) -> int:
        return self.a.shape[-2]

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + self.b.shape[-2])


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class LoRAAdapter:
    """Terms for some of a model's matrices. Those of the head never change an embedding that it is tied to."""

    terms: dict[Name, tuple[LoRATerm, ...]]

    @property
    def rank(self) -> int:
        """The largest of any term."""
        return max(term.rank for terms in self.terms.values() for term in terms)

    def digest(self) -> str:
        """The same for adapters with the same terms, wherever they came from. It reads every array."""
        content = hashlib.sha256()
        for name in sorted(self.terms):
            for term in self.terms[name]:
                content.update(repr((*name, float(term.scale), term.start, term.a.shape, term.b.shape)).encode())
                content.update(np.ascontiguousarray(term.a, np.float32).data)
                content.update(np.ascontiguousarray(term.b, np.float32).data)
        return content.hexdigest()

    def __repr__(self) -> str:
        parameters = sum(array.size for array in jax.tree.leaves(self))
        return f"LoRAAdapter({len(self.terms)} matrices, rank {self.rank}, {parameters:,} parameters)"


def fuse(terms: Sequence[LoRATerm], outputs: int) -> LoRATerm:
    """One term on the host, of scale one and over all of a matrix's outputs, whose rank is the sum of theirs."""
    a = np.concatenate([np.asarray(term.a, np.float32) for term in terms], axis=-2)
    b = np.zeros((*a.shape[:-2], outputs, a.shape[-2]), np.float32)
    column = 0
    for term in terms:
        b[..., term.rows, column : column + term.rank] = np.asarray(term.b, np.float32) * np.float32(term.scale)
        column += term.rank
    return LoRATerm(a, b)
