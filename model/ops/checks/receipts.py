"""Remembering that a check of some kernels has passed, so that only the first start pays for it."""

import contextlib
import hashlib
from collections.abc import Iterable
from pathlib import Path

import jax
import jaxlib


class Receipt:
    """An empty file in JAX's compilation cache. Any change to the question, to the code or to JAX gives another."""

    def __init__(self, question: object, code: Iterable[Path]) -> None:
        self._path = None
        if folder := _cache_folder():
            digest = hashlib.sha256(repr((question, jax.__version__, jaxlib.__version__)).encode())
            for file in code:
                digest.update(file.read_bytes())
            self._path = Path(folder, f"pallasite-kernels-passed-{digest.hexdigest()}")

    def exists(self) -> bool:
        return self._path is not None and self._path.exists()

    def write(self) -> None:
        if self._path:
            with contextlib.suppress(OSError):  # a read-only cache only costs time
                self._path.touch()


def _cache_folder() -> str | None:
    return jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
