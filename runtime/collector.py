"""Keeping Python's garbage collector from stopping the steps."""

import contextlib
import gc
from collections.abc import Iterator

OBJECTS_A_SEQUENCE = 32  # more than the queued steps hold for it


@contextlib.contextmanager
def collecting_rarely(num_sequences: int) -> Iterator[None]:
    """Until more objects are new than a step of this many sequences makes.

    Otherwise each step's objects pass for long-lived ones, and soon bring on a full collection. With JAX loaded that
    takes a tenth of a second, in which the device runs dry.
    """
    usual, *older = gc.get_threshold()
    wanted = num_sequences * OBJECTS_A_SEQUENCE
    if not 0 < usual < wanted:  # the caller has turned it off, or another thread has raised it
        yield
        return
    gc.set_threshold(wanted, *older)
    try:
        yield
    finally:
        now, *older = gc.get_threshold()
        if now == wanted:  # or the caller has chosen another meanwhile
            gc.set_threshold(usual, *older)
