"""The kernels that one kind of op may choose from."""

from typing import NamedTuple

from pallasite.pallas_kernels.tiles import Generation, Target


class KernelSet(NamedTuple):
    backends: tuple[str, ...]  # those that passed the start-up check
    generation: Generation
    target: Target
    dtype: str  # of activations
    fp8_backends: tuple[str, ...] = ()  # those that may round the inputs of fp8 weights to fp8
