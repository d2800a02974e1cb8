"""What becomes of a field that a request has and Pallasite does not."""

import functools
import logging
import reprlib
from collections.abc import Mapping
from typing import Any

from pallasite.protocol.errors import ApiError

logger = logging.getLogger("pallasite")

# Clients send these unasked. False or empty, each asks for what happens anyway.
OFF_ANYWAY = frozenset(
    {
        *("tools", "functions", "tool_calls", "annotations", "refusal", "reasoning_content", "documents"),
        *("store", "suffix", "echo", "stream", "metadata", "use_beam_search", "add_special_tokens"),
        *("include_obfuscation", "return_token_ids", "return_tokens_as_token_ids"),
    }
)
NO_THINKING = "send enable_thinking: false"
# False, each asks for another answer than the one that it would get. With what to do instead.
FALSE_MATTERS = {
    "do_sample": "send temperature: 0",
    "detokenize": "leave it out",
    "think": NO_THINKING,
    "thinking": NO_THINKING,
    "enable_reasoning": NO_THINKING,
}


def check_unknown_fields(unknown: Mapping[str, Any]) -> None:
    """Refuses a field that asks for something, and warns of one that is false or empty and so may not."""
    for name, value in unknown.items():
        if value is False and name in FALSE_MATTERS:
            raise _unsupported(name, FALSE_MATTERS[name])
        if value is not False and value not in (None, "", [], {}):
            raise _unsupported(name, "leave it out")
    if ignored := [name for name, value in unknown.items() if value is not None and name not in OFF_ANYWAY]:
        _warn_once(reprlib.repr(ignored))


def _unsupported(name: str, way_out: str) -> ApiError:
    return ApiError(f"Pallasite does not support {reprlib.repr(name)}; {way_out}", param=name[:100])


@functools.lru_cache(maxsize=256)
def _warn_once(names: str) -> None:
    logger.warning("A request has false or empty fields that Pallasite does not support, and ignores: %s", names)
