"""GPUs that are not there, and what XLA and ptxas say of a program compiled for one."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh
from jax.stages import Compiled, Lowered

from pallasite.sharding.axes import TENSOR

CUDA = Path(os.environ.get("CUDA_ROOT") or Path(shutil.which("nvcc") or "nvcc").resolve().parent.parent)
MEMORY_BYTES = int(79.1 * 2**30)
OUR_KERNELS = re.compile(
    r"(hopper_)?(matmul|experts|expand|decode_att|prefill_att|merge_splits|rotate_and|norm|round_to"
    r"|latent_att|mamba|convolve|delta_rule)"
)

Report = tuple[list[str], list[str]]  # lines to print, and faults


class Card(NamedTuple):
    kind: str
    capability: tuple[int, int]
    shared_bytes: int
    cores: int
    gigabytes_per_second: int  # XLA weighs bytes against arithmetic when it chooses what to fuse


CARDS = {
    "T4": Card("Tesla T4", (7, 5), 65536, 40, 320),
    "A100": Card("NVIDIA A100", (8, 0), 166912, 108, 2039),
    "L4": Card("NVIDIA L4", (8, 9), 101376, 58, 300),
    "H100": Card("NVIDIA H100", (9, 0), 232448, 132, 3350),
    "B200": Card("NVIDIA B200", (10, 0), 232448, 148, 8000),
}


class Kernel(NamedTuple):
    name: str
    registers: int
    spilled_bytes: int
    shared_bytes: str
    tensor_cores: str

    @property
    def backend(self) -> str:
        return "Mosaic" if self.name.startswith("hopper") else "Triton"


class Compiler(NamedTuple):
    mesh: Mesh
    dump: Path  # what XLA wrote of the last program

    def compile(self, lower: Callable[[], Lowered]) -> Compiled:
        shutil.rmtree(self.dump, ignore_errors=True)
        self.dump.mkdir()
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return lower().compile()


@contextmanager
def compiler(card: str, count: int = 1, dumps: bool = True) -> Iterator[Compiler]:
    """Once in a process, before JAX starts."""
    with tempfile.TemporaryDirectory() as scratch:
        dump = Path(scratch, "dump")
        os.environ.update(environment(dump if dumps else None))
        yield Compiler(mesh_of(CARDS[card], count), dump)


def environment(dump: Path | None) -> dict[str, str]:
    """Must be in place before JAX starts."""
    variables = {
        "JAX_PLATFORMS": "cpu",
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
        "JAX_ENABLE_COMPILATION_CACHE": "0",
        "XLA_FLAGS": f"--xla_gpu_cuda_data_dir={CUDA}",
        "CUDA_ROOT": str(CUDA),
    }
    if dump:
        variables["XLA_FLAGS"] += f" --xla_dump_to={dump} --xla_dump_emitter_re=ptx"
        variables |= {"MOSAIC_GPU_DUMP_PTX": "1", "MOSAIC_GPU_DUMP_TO": str(dump)}
    return variables


def mesh_of(card: Card, count: int = 1) -> Mesh:
    """Every card gets the same clock and an H100's memory."""
    major, minor = card.capability
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    device = {
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 1024,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": card.shared_bytes,
        "shared_memory_per_core": card.shared_bytes + 1024,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "core_count": card.cores,
        "fpus_per_core": 64,
        "l2_cache_size": 4 << 20,
        "clock_rate_ghz": 1.5,
        "memory_bandwidth": card.gigabytes_per_second * 10**9,
        "device_memory_size": MEMORY_BYTES,
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} {features} }}",
    }
    fields = " ".join(f"{name}: {value}" for name, value in device.items())
    target = f'gpu_device_info {{ {fields} }} platform_name: "CUDA" device_description_str: "{card.kind}"'
    target += " dnn_version_info { major: 9 minor: 10 }"
    topology: Any = topologies.get_topology_desc(platform="cuda", target_config=target, topology=f"1x1x{count}")
    return Mesh(np.array(topology.devices), (TENSOR,))


def launches(dump: Path) -> list[str]:
    """The program's kernels, library calls and copies, in order."""
    [path] = dump.glob("*thunk_sequence.txt")
    return [
        line
        for line in path.read_text().splitlines()
        if re.search(r"\bk(\w*Kernel|CustomCall|\w*Gemm|Cublas|Copy)", line)
    ]


def knows_its_memory(dump: Path) -> bool:
    """Whether XLA was told how much memory the program has."""
    return any("device_memory_size" in path.read_text() for path in dump.glob("*.config.pbtxt"))


def has_control_flow(dump: Path) -> bool:
    [path] = dump.glob("*thunk_sequence.txt")
    return bool(re.search(r"\bk(While|Conditional)\b", path.read_text()))


def kernel_name(symbol: str) -> str:
    """Without what the compilers append."""
    return re.sub(r"(_+\d+|_mosaic.*)$", "", symbol)


def kernels(dump: Path) -> list[Kernel]:
    found, launched = [], "\n".join(launches(dump))
    for path in sorted(dump.rglob("*ptx")):
        ptx = path.read_text()
        name = re.search(r"\.entry (\w+)", ptx)
        if name and OUR_KERNELS.match(name[1]):
            registers, spilled = _assemble(ptx)
            resources = path.with_suffix(".resources.txt")  # Mosaic's own report
            mosaic = resources.read_text() if resources.exists() else ""
            launch = rf"[ =]{name[1]}[ ,].*(?:shared_memory|shmem\w*)"  # JAX versions word it differently
            shared = re.search(rf"(?:{launch}|smem_scratch_bytes)\W+(\d+)", launched + mosaic)
            unit = next((unit for unit in ("wgmma", "tcgen05.mma", "mma.sync") if unit in ptx), "")
            found.append(Kernel(kernel_name(name[1]), registers, spilled, shared[1] if shared else "?", unit))
    return found


@cache
def _assemble(ptx: str) -> list[int]:
    """Registers and spilled bytes."""
    [architecture] = re.findall(r"\.target (\w+)", ptx)
    command = [f"{CUDA}/bin/ptxas", "-v", f"-arch={architecture}", "-o", os.devnull, "-"]
    log = subprocess.run(command, input=ptx, capture_output=True, text=True, check=True).stderr
    patterns = (r"Used (\d+) registers", r"(\d+) bytes spill stores")
    return [max(map(int, re.findall(pattern, log)), default=0) for pattern in patterns]
