"""Who a grammar is being compiled for. A front door says so around its call, and the compiler looks it up."""

import contextvars
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")

_current: contextvars.ContextVar["Caller"] = contextvars.ContextVar("caller")


@dataclass
class Caller:
    gone: threading.Event = field(default_factory=threading.Event)  # set it to give up the compilation
    unenforced_keywords: set[str] = field(default_factory=set)  # of the schemas compiled so far

    @staticmethod
    def current() -> "Caller":
        return _current.get(None) or Caller()

    def run(self, work: Callable[[], T]) -> T:
        token = _current.set(self)
        try:
            return work()
        finally:
            _current.reset(token)
