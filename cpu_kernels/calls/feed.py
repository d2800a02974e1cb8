"""Both sides of feed.h."""

import ctypes
import functools
import time
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Int32, UInt32

from pallasite.cpu_kernels.library import Library

Address = UInt32[Any, "2"]  # JAX has no 64-bit integers by default


class FeedResult(NamedTuple):
    values: bytes
    time: float  # at which the program left them, by `time.perf_counter`


class Feed:
    """The host's side. Its address serves one call of one program, whose inputs and results have fixed shapes."""

    def __init__(self, library: Library, result_bytes: int, urgent: Sequence[int] = ()) -> None:
        """With no `urgent` numbers, every result wakes the host."""
        self._functions = _declared(library)
        self._pointer = self._functions.pallasite_new_feed(np.array(urgent, np.int32).tobytes(), len(urgent))
        self._result = ctypes.create_string_buffer(result_bytes)
        # At exit, a thread may still be waiting on it.
        weakref.finalize(self, self._functions.pallasite_release_feed, self._pointer).atexit = False

    @property
    def address(self) -> Address:
        return np.array([self._pointer], np.uint64).view(np.uint32)

    def offer(self, step_input: Int32[np.ndarray, "*shape"]) -> bool:
        """Returns False if the program has already ended."""
        return bool(self._functions.pallasite_offer(self._pointer, step_input.tobytes(), step_input.size))

    def withdraw_last(self) -> bool:
        """Undo the last `offer`. Returns False if the program has already taken that input."""
        return bool(self._functions.pallasite_withdraw_last(self._pointer))

    def take_result(self, milliseconds: int) -> FeedResult | None:
        """The oldest that has not been taken, unless it takes longer than that to come."""
        age = self._functions.pallasite_take_result(self._pointer, self._result, milliseconds)
        return FeedResult(self._result.raw, time.perf_counter() - age) if age >= 0 else None


def exchange(
    library: Library, address: Address, result: Int32[Array, "*result"], input_shape: tuple[int, ...]
) -> tuple[Bool[Array, ""], Int32[Array, "*input"]]:
    """The program's side: whether there is another step, and its input. Once there is none, the address is void."""
    results = [jax.ShapeDtypeStruct((), bool), jax.ShapeDtypeStruct(input_shape, np.int32)]
    goes_on, next_input = jax.ffi.ffi_call(library.target("exchange"), results)(address, result)
    return goes_on, next_input


@functools.cache
def _declared(library: Library) -> ctypes.CDLL:
    functions = library.functions
    functions.pallasite_new_feed.argtypes = [ctypes.c_void_p, ctypes.c_int64]
    functions.pallasite_new_feed.restype = ctypes.c_void_p
    functions.pallasite_release_feed.argtypes = [ctypes.c_void_p]
    functions.pallasite_release_feed.restype = None
    functions.pallasite_withdraw_last.argtypes = [ctypes.c_void_p]
    functions.pallasite_withdraw_last.restype = ctypes.c_bool
    for function in (functions.pallasite_offer, functions.pallasite_take_result):
        function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
    functions.pallasite_offer.restype = ctypes.c_bool
    functions.pallasite_take_result.restype = ctypes.c_double
    return functions
