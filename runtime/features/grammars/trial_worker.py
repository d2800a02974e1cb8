"""The program that tries grammars out. It reads a JSON line for each, and writes one back. It never imports JAX."""

import contextlib
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from pallasite.runtime.features.grammars import lark, schema
from pallasite.runtime.features.grammars.matcher import BYTES, new_matcher, on_deep_stack
from pallasite.runtime.features.grammars.trials import OUT_OF_TIME, POLL_SECONDS


def serve() -> None:
    for line in sys.stdin.buffer:
        job = json.loads(line)
        try:
            with _exiting_after(job["seconds"]):
                outcome = _try_schema(job["source"]) if job["is_schema"] else _try_lark(job["source"])
        except Exception as error:
            outcome = {"error": str(error)}
        print(json.dumps(outcome), flush=True)


@contextlib.contextmanager
def _exiting_after(processor_seconds: float) -> Iterator[None]:
    """The worker keeps its own time, so that it ends even if the engine has been killed."""
    deadline, finished = time.process_time() + processor_seconds, threading.Event()

    def watch() -> None:
        while not finished.wait(POLL_SECONDS):
            if time.process_time() > deadline:
                os._exit(OUT_OF_TIME)

    threading.Thread(target=watch).start()
    try:
        yield
    finally:
        finished.set()


def _try_schema(text: str) -> dict[str, Any]:
    exact = schema.as_lark(text)
    if not _error_of(exact):
        return {"lark": exact}
    loose, unenforced = schema.loosen(text)
    return {"lark": loose, "unenforced_keywords": sorted(unenforced), "error": _error_of(loose)}


def _try_lark(text: str) -> dict[str, Any]:
    return {"lark": text, "error": _error_of(lark.without_tokens(text))}


def _error_of(text: str) -> str:
    matcher = new_matcher(BYTES, text)
    if matcher.is_error():
        return matcher.get_error()
    matcher.compute_bitmask()  # only for its cost: whether it fails depends on the vocabulary
    return ""


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager sends it to all, and the server may yet drain
    on_deep_stack(serve)
