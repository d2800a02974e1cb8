"""The programs that a worker runs. A key holds all that makes one compilation differ from another."""

from dataclasses import dataclass

from pallasite.runtime.execution.sample import LogitsProcessor
from pallasite.runtime.sampling.rows import SamplerLevel


@dataclass(frozen=True)
class WriteSlot:
    stage: int = 0


@dataclass(frozen=True)
class CopyPage:
    stage: int = 0


@dataclass(frozen=True)
class Forward:
    num_tokens: int
    stage: int = 0
    # Both are 0 except in steps that steer or keep hidden states.
    num_steering_vectors: int = 0
    num_kept_rows: int = 0


@dataclass(frozen=True)
class Sample:
    """The head and the sampler; or the sampler alone, after logits processors."""

    num_rows: int
    level: SamplerLevel = SamplerLevel.FULL
    after_processors: bool = False


@dataclass(frozen=True)
class Decode:
    """`Forward` and `Sample` in a loop, for steps in which each sequence has one token."""

    num_rows: int


@dataclass(frozen=True)
class Head:
    num_rows: int


@dataclass(frozen=True)
class ProcessLogits:
    num_rows: int
    processor: LogitsProcessor


ProgramKey = WriteSlot | CopyPage | Forward | Sample | Decode | Head | ProcessLogits
