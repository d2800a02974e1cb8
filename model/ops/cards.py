"""What kind of GPU a device is. JAX gives AMD's cards the same platform name as NVIDIA's."""

import re
from typing import Any

import jax

from pallasite.model.errors import OptionError

Capability = tuple[int, int]

FIRST_WITH_BFLOAT16 = (8, 0)
FIRST_IN_CUDA_13 = (7, 5)


def cuda_capability(device: Any) -> Capability | None:
    """None for any device but an NVIDIA GPU. An AMD card gives a name in its place, such as "gfx942"."""
    return parse_capability(str(getattr(device, "compute_capability", "")))


def parse_capability(text: str) -> Capability | None:
    numbers = re.fullmatch(r"(\d+)\.(\d+)", text)
    return (int(numbers[1]), int(numbers[2])) if numbers else None


def lacks_bfloat16(device: Any) -> bool:
    capability = cuda_capability(device)
    return capability is not None and capability < FIRST_WITH_BFLOAT16


def refuse_cuda_13_on_old_card(device: Any) -> None:
    """JAX may start on such a card, and then fail in its first compilation."""
    capability = cuda_capability(device)
    if capability and capability < FIRST_IN_CUDA_13 and re.search(r"cuda 13\d{3}\b", device.client.platform_version):
        raise OptionError(f"CUDA 13 cannot compile for a {device.device_kind}; {cuda_12_advice()}")


def cuda_12_advice() -> str:
    install = f'pip install "jax[cuda12]=={jax.__version__}"'
    return f"run pip uninstall jax-cuda13-plugin jax-cuda13-pjrt and {install}, then restart Python"
