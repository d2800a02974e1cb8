"""The kernels that one kind of op may choose from."""

from typing import NamedTuple

from pallasite.pallas_kernels.tiles import Generation, Target


class KernelSet(NamedTuple):
    backends: tuple[str, ...]  # those that passed the start-up check
    generation: Generation
    target: Target
    dtype: str  # of activations
    fp8_activations: bool = False  # for products of many rows with fp8 weights
