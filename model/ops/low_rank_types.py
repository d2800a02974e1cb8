"""What the op for LoRA adapters works on. Which adapters are loaded, and their ranks, are data and never shapes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jaxtyping import Float, Int

NO_ADAPTER = -1  # in place of a row's slot


class FactorStack(NamedTuple):
    """Every slot's factors for all the matrices of one shape, since a program pays for each of its arguments.

    Each fused part of a matrix's outputs has its own A, and its own columns of B. A dense matrix is one expert.
    Past a part's rank they hold what `Ops.allocate` or an earlier adapter left there.
    """

    a: Float[Any, "matrices slots experts parts rank inputs"]
    b: Float[Any, "matrices slots experts rank outputs"]  # times the adapter's scale
    ranks: Int[Any, "matrices slots parts"]  # zero where the slot's adapter leaves a part alone


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SlotTerms:
    """What the adapter in each slot adds to one matrix."""

    stack: FactorStack
    index: Int[Any, ""]  # among the stack's matrices; an array, so that like layers are traced once
    part_sizes: tuple[int, ...] = field(metadata={"static": True})
