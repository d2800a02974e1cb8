"""Keeping a Ctrl-C that Python would drop.

Python cannot raise out of a finalizer or a callback of the garbage collector, so it prints the exception and goes on.
JAX runs such a callback at every collection, and that is where a Ctrl-C during a collection gets raised.
"""

import inspect
import sys
from types import FrameType
from typing import Any, NoReturn


def keep_dropped_interrupts() -> None:
    """From now on, a dropped KeyboardInterrupt is raised again in the code that the finalizer had paused."""
    usual_hook = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        own_frame = inspect.currentframe()
        paused_frame = own_frame and own_frame.f_back  # None while Python exits
        if unraisable.exc_type is KeyboardInterrupt and paused_frame:
            _interrupt_on_resuming(paused_frame)
        else:
            usual_hook(unraisable)

    sys.unraisablehook = hook


def _interrupt_on_resuming(frame: FrameType) -> None:
    """A second signal would land in this hook or in the next finalizer. A trace function runs in one chosen frame."""

    def interrupt(*event: object) -> NoReturn:
        raise KeyboardInterrupt  # which also makes Python turn tracing off again

    frame.f_trace = interrupt
    frame.f_trace_opcodes = True
    sys.settrace(lambda *event: None)  # a frame's trace function runs only while the thread has one
