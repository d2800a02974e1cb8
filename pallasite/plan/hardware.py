"""The one table of hardware. Rates are published peaks for dense arithmetic, of the SXM card where there is one."""

from typing import NamedTuple

from pallasite.model.errors import OptionError
from pallasite.plan.roofline import Link, Peaks
from pallasite.runtime.config.declared import real

LOCAL = "local"
PRICE = real(0, 1e9, above=True)  # of one device for an hour, in any currency
# The hops' latencies are those of NCCL's tuning model.
PCIE_3, PCIE_4 = Link("PCIe 3", 16e9, 1e-6), Link("PCIe 4", 32e9, 1e-6)
NVLINK_3, NVLINK_4 = Link("NVLink 3", 300e9, 0.6e-6), Link("NVLink 4", 450e9, 0.6e-6)


class Card(NamedTuple):
    """It has the attributes of a JAX device that the engine chooses its number types by."""

    device_kind: str
    compute_capability: str
    usable_gibibytes: float  # what CUDA sees, which is less than the nominal size
    gigabytes_per_second: float
    half_teraflops: float  # on the tensor cores, which take quantized weights widened to 16 bits
    float32_teraflops: float
    link: Link
    platform: str = "gpu"

    def peaks(self, activations: str) -> Peaks:
        teraflops = self.float32_teraflops if activations == "float32" else self.half_teraflops
        return Peaks(self.gigabytes_per_second * 1e9, teraflops * 1e12, "datasheet")


CARDS = {
    "t4": Card("Tesla T4", "7.5", 14.5, 320, 65, 8.1, PCIE_3),
    "l4": Card("NVIDIA L4", "8.9", 22.0, 300, 121, 30.3, PCIE_4),
    "a10": Card("NVIDIA A10", "8.6", 22.0, 600, 125, 31.2, PCIE_4),
    "a100-40gb": Card("NVIDIA A100-SXM4-40GB", "8.0", 39.4, 1555, 312, 19.5, NVLINK_3),
    "a100-80gb": Card("NVIDIA A100-SXM4-80GB", "8.0", 79.1, 2039, 312, 19.5, NVLINK_3),
    "h100": Card("NVIDIA H100 80GB HBM3", "9.0", 79.1, 3350, 989, 67, NVLINK_4),
    "h200": Card("NVIDIA H200", "9.0", 139.7, 4800, 989, 67, NVLINK_4),
}
HARDWARE_NAMES = ", ".join([*CARDS, LOCAL])


def card_named(name: str) -> Card | None:
    """None stands for this machine."""
    if name.lower() not in (*CARDS, LOCAL):
        raise OptionError(f"hardware is {name!r}, but must be one of {HARDWARE_NAMES}")
    return CARDS.get(name.lower())


def card_of_kind(device_kind: str) -> Card | None:
    return next((card for card in CARDS.values() if card.device_kind == device_kind), None)
