"""A run's output folder, and the checkpoint in it: one safetensors file, which is replaced whole or not at all."""

import contextlib
import json
import os
import sys
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from pallasite.model.adapters.peft_config import CONFIG_FILE
from pallasite.model.adapters.writing import replace_file
from pallasite.model.errors import CheckpointError, OptionError

CHECKPOINT_FILE = "training_state.checkpoint"  # not *.safetensors, which other tools would take for the adapter
FORMAT_VERSION = 1
START_AGAIN = "name another folder, or ask to overwrite it and start again"


@dataclass(frozen=True)
class TrainingCheckpoint:
    identity: Mapping[str, Any]  # all that decides the run's result, by the name that an error gives it
    arrays: Mapping[str, np.ndarray]  # those of `LoRATrainer.arrays`
    losses: list[float]  # of each step so far
    held_out_losses: list[float]

    def write(self, folder: Path) -> None:
        run = json.dumps({"identity": self.identity, "losses": self.losses, "held_out_losses": self.held_out_losses})
        metadata = {"format_version": str(FORMAT_VERSION), "run": run, "checksum": _checksum(run, self.arrays)}
        replace_file(folder / CHECKPOINT_FILE, save(dict(self.arrays), metadata))

    @classmethod
    def read(cls, folder: Path) -> "TrainingCheckpoint | None":
        path = folder / CHECKPOINT_FILE
        if not path.exists():
            return None
        try:
            with safe_open(path, "numpy", backend="pread") as file:
                metadata = file.metadata() or {}
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  (it is no dict)
            version = int(metadata.get("format_version", ""))
        except (OSError, SafetensorError, ValueError) as error:
            raise CheckpointError(f"{path} is cut short or damaged ({error}); {START_AGAIN}") from None
        if version > FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has format version {version}, but this release reads up to {FORMAT_VERSION}; upgrade Pallasite"
            )
        if metadata.get("checksum") != _checksum(metadata.get("run", ""), arrays):
            raise CheckpointError(f"{path} does not match its checksum; {START_AGAIN}")
        return cls(arrays=arrays, **json.loads(metadata["run"]))

    def check_is_of(self, identity: Mapping[str, Any], folder: Path) -> None:
        for name, now in identity.items():
            if (then := self.identity.get(name)) != now:
                change = f"other {name}" if name in ("data", "weights") else f"{name}={then!r}, not {now!r}"
                raise OptionError(
                    f"{folder} holds an unfinished run with {change}; give the same to resume it, or {START_AGAIN}"
                )


@contextlib.contextmanager
def held_folder(output: str | os.PathLike[str], overwrite: bool) -> Iterator[Path]:
    """The output folder, made if need be, and locked against other runs. Files that are not a run's are left alone."""
    if not isinstance(output, str | os.PathLike) or not os.fspath(output):
        raise OptionError(f"output is {output!r}, but must be a folder's path", param="output")
    folder = Path(output).expanduser()
    is_new = not folder.exists()
    if (folder / "config.json").exists():
        raise OptionError(f"{folder} holds a model, which transformers would then load with the adapter; name another")
    if (folder / CONFIG_FILE).exists() and not (folder / CHECKPOINT_FILE).exists() and not overwrite:
        raise OptionError(f"{folder} already holds an adapter; {START_AGAIN}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OptionError(f"the folder {folder} cannot be made ({error.strerror}); name another") from None
    if not os.access(folder, os.W_OK):
        raise OptionError(f"{folder} is not writable; name another folder")
    with _locked(folder):
        try:
            yield folder
        finally:
            if is_new and not any(folder.iterdir()):
                folder.rmdir()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    if sys.platform == "win32":  # it cannot lock a folder
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OptionError(f"another run is training in {folder}; wait for it, or name another folder") from None
        except OSError:
            pass  # a mounted drive may have no locks, and is where a notebook's checkpoints belong
        yield
    finally:
        os.close(descriptor)


def _checksum(run: str, arrays: Mapping[str, np.ndarray]) -> str:
    checksum = zlib.crc32(run.encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(np.ascontiguousarray(arrays[name]).data, checksum)
    return str(checksum)
