"""Refusing to run in a forked child. It has none of JAX's threads, so it would wait for them for ever."""

import ctypes
import os

from pallasite.model.errors import PallasiteError
from pallasite.sharding import private_apis

_jax_had_started = False  # at the latest fork
_thread_owners: list[object] = []  # from just before a fork until just after
_is_forked_child = False


def watch_for_forks() -> None:
    if hasattr(os, "register_at_fork"):  # Windows has no fork
        os.register_at_fork(before=_before_fork, after_in_parent=_thread_owners.clear, after_in_child=_enter_child)


def is_forked_child() -> bool:
    """Whether this process was forked from one in which JAX had started. A child forked earlier starts its own JAX."""
    return _is_forked_child


def refuse_forked_child() -> None:
    if _is_forked_child:
        raise PallasiteError(
            "this process was forked after JAX had started in its parent, and JAX cannot run in such a child; start "
            "processes with multiprocessing.get_context('spawn'), and make the LLM in the process that uses it"
        )


def _before_fork() -> None:
    """The child cannot ask JAX itself: the question takes a lock, which a thread of the parent may have held."""
    global _jax_had_started
    if not _is_forked_child and private_apis.jax_has_started():
        _jax_had_started = True
        _thread_owners.extend(private_apis.jax_thread_owners())


def _enter_child() -> None:
    global _is_forked_child
    _is_forked_child = _jax_had_started
    for owner in _thread_owners:
        # Never free it: at exit it would join the parent's threads, and the child would hang or crash.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
