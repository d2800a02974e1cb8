"""A model's formats in terms of its vocabulary, and what one request expects of a reply."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass

from pallasite.runtime.text.replies.formats import CallSyntax, ReasoningFormat, ToolFormat, parts_of
from pallasite.runtime.text.replies.markers import Markers
from pallasite.runtime.text.replies.tools import ToolUse


class Start(enum.Enum):
    """Where the prompt leaves the model."""

    FREE = enum.auto()  # it may think first
    THINKING = enum.auto()
    ANSWERING = enum.auto()


@dataclass(frozen=True)
class ReplySyntax:
    """The formats are marked."""

    markers: Markers
    calls: tuple[CallSyntax, ...]
    reasoning: ReasoningFormat | None

    @staticmethod
    def of(tools: ToolFormat | None, reasoning: ReasoningFormat | None, tokens: Mapping[str, int]) -> "ReplySyntax":
        """`tokens` has the ids of the vocabulary's tokens that can be markers."""
        calls = tools.syntaxes if tools else ()
        markers = Markers.used_by((calls, reasoning), tokens)
        return ReplySyntax(markers, markers.mark(calls), markers.mark(reasoning))


@dataclass(frozen=True)
class ExpectedReply:
    syntax: ReplySyntax
    tool_use: ToolUse
    start: Start = Start.FREE
    is_separated: bool = True  # if not, the reply is returned as one text
    stop_token_ids: frozenset[int] = frozenset()  # with which the model waits for the results of its calls


def first_text(syntax: CallSyntax) -> str:
    """What a run of calls begins with."""
    first = parts_of(syntax.opening + syntax.call)[0]
    return "{" if first == "$json" else first
