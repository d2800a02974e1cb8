"""What NVIDIA's driver says of its cards. It can be asked before JAX starts, and it counts other programs' memory."""

import os
import shutil
import subprocess
from typing import NamedTuple

from pallasite.model.ops.cards import Capability, parse_capability

FIELDS = "index,uuid,compute_cap,driver_version,memory.total,memory.free"
MEBIBYTE = 2**20


class DriverCard(NamedTuple):
    number: str
    uuid: str
    capability: Capability | None
    driver_version: int
    total_bytes: int  # 0 where the driver does not say, as for a card that is partitioned or shares the host's memory
    free_bytes: int


def visible_cards() -> list[DriverCard]:
    """Those that this process may use, in the order of JAX's devices if they are all of one kind."""
    cards = _all_cards()
    if (names := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return cards
    visible = []
    for name in map(str.strip, names.split(",")):
        named = [card for card in cards if name == card.number or (name[:4] == "GPU-" and card.uuid.startswith(name))]
        if not named:  # CUDA too stops at a name that it does not know
            break
        visible.append(named[0])
    return visible


def _all_cards() -> list[DriverCard]:
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", f"--query-gpu={FIELDS}", "--format=csv,noheader,nounits"]
    try:
        report = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
        return [_read_card(line) for line in report.splitlines()]
    except (OSError, subprocess.SubprocessError, ValueError):  # a driver's tools with no GPU behind them
        return []


def _read_card(line: str) -> DriverCard:
    number, uuid, capability, version, total, free = map(str.strip, line.split(","))
    sizes = (int(total) * MEBIBYTE, int(free) * MEBIBYTE) if total.isdecimal() and free.isdecimal() else (0, 0)
    return DriverCard(number, uuid, parse_capability(capability), int(version.partition(".")[0]), *sizes)
