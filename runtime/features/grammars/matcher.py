"""How llguidance is asked to compile, the same in a trial and in the engine."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

T = TypeVar("T")

BYTES = LLTokenizer("byte")  # for compiling without a model
LIMITS = LLParserLimits(verbose_errors=False)
# Forced text would be tokenized whole, and text that spells a special token, such as <s>, would become that token.
NO_FORCING = '%llguidance {"no_forcing": true}\n'
COMPILER_STACK_BYTES = 255 << 20  # llguidance recurses along a chain of references, and would overflow a usual stack

_stack_size_lock = threading.Lock()


def new_matcher(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    """Releases the GIL."""
    return LLMatcher(tokenizer, NO_FORCING + lark, log_level=0, limits=LIMITS)


def on_deep_stack(work: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1) as thread:
        with _stack_size_lock:
            usual = threading.stack_size(COMPILER_STACK_BYTES)
            try:
                job = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return job.result()
