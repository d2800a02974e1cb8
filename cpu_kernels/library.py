"""Finding the build of the kernels that this processor can run, and registering it with XLA."""

import ctypes
import functools
import sys
from dataclasses import dataclass
from pathlib import Path

import jax

from pallasite.cpu_kernels.builds import INSTRUCTION_SETS

KERNELS = (
    "dense_attention",
    "dense_attention_backward",
    "add_trained_term",
    "trained_term_backward",
    "activate_backward",
    "matmul",
    "grouped_matmul",
    "top_k",
    "sort_choices",
    "bfloat16_rows",
    "add_low_rank",
    "norm",
    "add_norm",
    "activate",
    "attention",
    "latent_attention",
    "shifted_latent_attention",
    "mamba",
    "convolve",
    "delta_rule",
    "argmax",
    "draw",
    "all_finite",
    "allocate",
    "exchange",
)


class UnavailableError(RuntimeError):
    """The native kernels cannot be used; the message says why."""


@dataclass(frozen=True)
class Library:
    instruction_set: str
    panel_width: int
    threads: int
    may_round_inputs: bool = False  # to 16 bits in the builds that multiply those faster, and to bytes for NF4

    def target(self, kernel: str) -> str:
        return f"pallasite_{self.instruction_set}_{kernel}"

    @property
    def functions(self) -> ctypes.CDLL:
        """Those that the host calls directly."""
        return open_build(self.instruction_set)


def runnable_instruction_sets() -> tuple[str, ...]:
    can_run = open_build("portable").pallasite_can_run
    return ("portable", *(name for name in INSTRUCTION_SETS if _file(name) and can_run(name.encode())))


def gainful_instruction_sets() -> list[str]:
    """Those that beat the portable build on this processor, the fastest first."""
    gains_from = open_build("portable").pallasite_gains_from
    return [name for name in reversed(runnable_instruction_sets()[1:]) if gains_from(name.encode())]


def fastest_instruction_set() -> str:
    return next(iter(gainful_instruction_sets()), "portable")


@functools.cache
def load(instruction_set: str, threads: int) -> Library:
    if instruction_set not in runnable_instruction_sets():
        runnable = ", ".join(runnable_instruction_sets())
        raise UnavailableError(
            f"this processor cannot run {instruction_set}, or it was not built; choose from {runnable}"
        )
    handle = open_build(instruction_set)
    handle.pallasite_set_threads(threads)
    library = Library(instruction_set, handle.pallasite_panel_width(), threads)
    for kernel in KERNELS:
        handler = jax.ffi.pycapsule(getattr(handle, f"pallasite_{kernel}"))
        jax.ffi.register_ffi_target(library.target(kernel), handler, platform="cpu")
    return library


@functools.cache
def open_build(instruction_set: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(file_of(instruction_set)))
    except OSError as error:
        raise UnavailableError(f"they failed to load ({error}); reinstall Pallasite on this machine") from None


def file_of(instruction_set: str) -> Path:
    if path := _file(instruction_set):
        return path
    raise UnavailableError("Pallasite was installed without a C++ compiler; install GCC or Clang, then reinstall it")


def _file(instruction_set: str) -> Path | None:
    # An editable install keeps built files apart from the sources; the package's path lists both places.
    folders = sys.modules[__name__.rpartition(".")[0]].__path__
    paths = (Path(folder, f"libkernels_{instruction_set}.so") for folder in folders)
    return next((path for path in paths if path.exists()), None)
