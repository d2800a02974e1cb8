"""The one table of hardware. Rates are published peaks for dense arithmetic, of the SXM card where there is one."""

import re
from typing import NamedTuple

from pallasite.model.errors import OptionError
from pallasite.plan.roofline import Interconnect, Peaks
from pallasite.runtime.config.declared import real

LOCAL = "local"
PRICE = real(0, 1e9, above=True)  # of one device for an hour, in any currency
# The hops' latencies are those of NCCL's tuning model.
PCIE_3 = Interconnect("PCIe 3", 16e9, 1e-6)
PCIE_4 = Interconnect("PCIe 4", 32e9, 1e-6)
PCIE_5 = Interconnect("PCIe 5", 64e9, 1e-6)
NVLINK_3 = Interconnect("NVLink 3", 300e9, 0.6e-6)
NVLINK_4 = Interconnect("NVLink 4", 450e9, 0.6e-6)


class Card(NamedTuple):
    """It has the attributes of a JAX device that the engine chooses its number types by."""

    device_kind: str
    compute_capability: str
    nominal_gibibytes: float
    usable_gibibytes: float  # what CUDA sees
    gigabytes_per_second: float
    half_teraflops: float  # on the tensor cores, which take quantized weights widened to 16 bits
    float32_teraflops: float
    link: Interconnect
    platform: str = "gpu"

    def peaks(self, activations: str) -> Peaks:
        teraflops = self.float32_teraflops if activations == "float32" else self.half_teraflops
        return Peaks(self.gigabytes_per_second * 1e9, teraflops * 1e12, "datasheet")


CARDS = {
    "t4": Card("Tesla T4", "7.5", 16, 14.5, 320, 65, 8.1, PCIE_3),
    "l4": Card("NVIDIA L4", "8.9", 24, 22.0, 300, 121, 30.3, PCIE_4),
    "a10": Card("NVIDIA A10", "8.6", 24, 22.0, 600, 125, 31.2, PCIE_4),
    "a100-40gb": Card("NVIDIA A100-SXM4-40GB", "8.0", 40, 39.4, 1555, 312, 19.5, NVLINK_3),
    "a100-80gb": Card("NVIDIA A100-SXM4-80GB", "8.0", 80, 79.1, 2039, 312, 19.5, NVLINK_3),
    "h100": Card("NVIDIA H100 80GB HBM3", "9.0", 80, 79.1, 3350, 989, 67, NVLINK_4),
    "h200": Card("NVIDIA H200", "9.0", 141, 139.7, 4800, 989, 67, NVLINK_4),
    # A GeForce halves its tensor cores' rate when they add in float32, as the kernels do.
    "rtx-3090": Card("NVIDIA GeForce RTX 3090", "8.6", 24, 23.6, 936, 71, 35.6, PCIE_4),
    "rtx-4090": Card("NVIDIA GeForce RTX 4090", "8.9", 24, 23.5, 1008, 165.2, 82.6, PCIE_4),
    "rtx-5090": Card("NVIDIA GeForce RTX 5090", "12.0", 32, 31.4, 1792, 209.5, 104.8, PCIE_5),
}
HARDWARE_NAMES = ", ".join([*CARDS, LOCAL])


def card_named(name: str) -> Card | None:
    """None stands for this machine. "RTX 4090", "rtx4090" and "4090" are all rtx-4090."""
    cards = {_compact(known): card for known, card in (CARDS | {LOCAL: None}).items()}
    if _compact(name) not in cards:
        raise OptionError(f"hardware is {name!r}, but must be one of {HARDWARE_NAMES}")
    return cards[_compact(name)]


def _compact(name: str) -> str:
    return re.sub("[ _-]|rtx", "", name.lower())


def card_of_kind(device_kind: str) -> Card | None:
    return next((card for card in CARDS.values() if card.device_kind == device_kind), None)
