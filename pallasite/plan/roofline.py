"""The least time that work can take: that of reading its bytes or that of its arithmetic, whichever is longer."""

from dataclasses import dataclass, replace
from typing import NamedTuple

ALL_REDUCE_START_SECONDS = 6.6e-6  # as NCCL's own tuning model has it for a ring


@dataclass(frozen=True)
class Work:
    flops: float = 0.0
    bytes: float = 0.0  # read from the device's memory

    def __add__(self, other: "Work") -> "Work":
        return Work(self.flops + other.flops, self.bytes + other.bytes)

    def __mul__(self, times: float) -> "Work":
        return Work(self.flops * times, self.bytes * times)


@dataclass(frozen=True)
class Peaks:
    bytes_per_second: float
    flops_per_second: float
    source: str  # "measured" or "datasheet"

    def __mul__(self, devices: float) -> "Peaks":
        return replace(
            self, bytes_per_second=self.bytes_per_second * devices, flops_per_second=self.flops_per_second * devices
        )

    def seconds(self, work: Work) -> float:
        return max(work.bytes / self.bytes_per_second, work.flops / self.flops_per_second)

    def is_compute_bound(self, work: Work) -> bool:
        return work.flops / self.flops_per_second >= work.bytes / self.bytes_per_second

    def bandwidth_utilization(self, work: Work, seconds: float) -> float:
        return work.bytes / seconds / self.bytes_per_second

    def flops_utilization(self, work: Work, seconds: float) -> float:
        return work.flops / seconds / self.flops_per_second


class Interconnect(NamedTuple):
    """What joins the devices of one host."""

    name: str
    bytes_per_second: float  # in each direction
    hop_seconds: float

    def send_seconds(self, size: float) -> float:
        return self.hop_seconds + size / self.bytes_per_second

    def all_reduce_seconds(self, size: float, devices: int) -> float:
        """Each device's share of the array goes around the ring twice: to be summed, and to be handed out."""
        return ALL_REDUCE_START_SECONDS + 2 * (devices - 1) * self.send_seconds(size / devices) if devices > 1 else 0.0


def cost_per_million(hourly_price: float, tokens_per_second: float) -> float:
    return hourly_price / 3600 / tokens_per_second * 1e6
