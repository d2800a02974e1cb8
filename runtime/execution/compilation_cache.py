"""Keeping compiled programs on disk, so that only the first start compiles them."""

import functools
import os
from pathlib import Path

import jax

from pallasite.sharding import private_apis


def persist_compilations() -> None:
    """Turn on JAX's compilation cache, unless the user has set it up."""
    _replace_unreadable_entries()
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pallasite", "compiled")
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError:  # a read-only home only costs time
            return
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)


@functools.cache  # once in a process
def _replace_unreadable_entries() -> None:
    """JAX writes an entry in place and never overwrites one, so a kill or a full disk would spoil it for good."""
    private_apis.on_unreadable_compilation(_discard)


def _discard(file_name: str) -> bool:
    if jax.config.jax_raise_persistent_cache_errors:  # type: ignore[attr-defined]
        return False
    try:
        Path(jax.config.jax_compilation_cache_dir, file_name).unlink()  # type: ignore[attr-defined]
    except OSError:  # a read-only or remote cache, which JAX goes on warning about
        return False
    return True
