"""Splitting a reply into reasoning, content and tool calls, as its tokens arrive."""

import re

from pallasite.runtime.text.replies.call_parser import CallParser
from pallasite.runtime.text.replies.cursor import SPACE, Cursor, Parser
from pallasite.runtime.text.replies.formats import CallSyntax, ReasoningFormat
from pallasite.runtime.text.replies.syntax import ExpectedReply, Start, first_text
from pallasite.runtime.text.replies.tools import FunctionCall, ToolCall


class ReplyReader:
    """`reasoning` and `tool_calls` only grow, and `add` returns the new content, so all three can be streamed.

    A call appears only when it is whole. What began like one and is malformed or cut off becomes content.
    """

    def __init__(self, expected: ExpectedReply) -> None:
        self.reasoning = ""
        self.tool_calls: list[ToolCall] = []
        self.num_reasoning_tokens = 0

        self._markers = expected.syntax.markers
        self._thinking = thinking = expected.syntax.reasoning
        self._syntaxes = expected.syntax.calls if expected.tool_use.tools else ()
        headers = (thinking.next_message, thinking.answer_opening, *thinking.other_headers) if thinking else ()
        self._headers = [header for header in headers if header]
        openings = [first_text(syntax) for syntax in self._syntaxes if not syntax.begins_message]
        self._markup_starts = "".join(text.lstrip()[0] for text in openings + self._headers)

        self._cursor = Cursor()
        self._calls = CallParser(self._cursor, self._markers, expected.tool_use.tools)
        self._new_content = ""
        self._is_thinking = expected.start is Start.THINKING
        self._parser = self._read_reply()

    def add(self, token_id: int, text: str) -> str:
        """Take a token, and the text that detokenizing made of it."""
        was_thinking = self._is_thinking
        content = self._resume(self._markers.token_text(token_id, text))
        self.num_reasoning_tokens += was_thinking and self._is_thinking
        return content

    def is_marker(self, token_id: int) -> bool:
        return self._markers.token_text(token_id, "") != ""

    def finish(self, text: str, was_cut_off: bool) -> str:
        """Take the last of the text. Returns the content that was held back."""
        self._cursor.has_ended = True
        self._cursor.was_cut_off = was_cut_off
        return self._resume(text)

    def _resume(self, marked_text: str) -> str:
        self._cursor.text += marked_text
        next(self._parser, None)
        content, self._new_content = self._new_content, ""
        return content

    def _read_reply(self) -> Parser[None]:
        """Whitespace around markup is left out, unless it also lies between two pieces of content."""
        cursor = self._cursor
        plain_text = _text_before(self._markup_starts, holds_space=bool(self._markup_starts))
        at_message_start, after_markup, has_content = True, self._is_thinking, False
        gap = ""
        if self._is_thinking and self._thinking:
            yield from self._read_reasoning(self._thinking)
        while (yield from cursor.peek()):
            cursor.forget_read_text()
            if at_message_start or after_markup or self._markup_starts:
                space = yield from cursor.take_run(SPACE)
                gap = (gap or space) if has_content or not after_markup else ""
            if not (character := (yield from cursor.peek())):
                break
            if at_message_start or character in self._markup_starts:
                if (yield from self._read_header(at_message_start)):
                    at_message_start = after_markup = True
                    continue
                if (yield from self._read_calls(at_message_start)):
                    at_message_start, after_markup = False, True
                    continue
            if after_markup and not has_content:
                gap = ""
            self._new_content += gap + self._markers.unmark(cursor.take_available(plain_text))
            at_message_start, after_markup, has_content, gap = False, False, True, ""
        if not after_markup:
            self._new_content += gap

    def _read_header(self, at_message_start: bool) -> Parser[bool]:
        """Read what comes before a message's content, if that is next: a block of reasoning, or a channel's name."""
        if at_message_start and self._thinking and (yield from self._cursor.accept(self._thinking.opening)):
            yield from self._read_reasoning(self._thinking)
            return True
        for header in self._headers:
            if (yield from self._cursor.accept(header)):
                return True
        return False

    def _read_reasoning(self, thinking: ReasoningFormat) -> Parser[None]:
        cursor, plain_text = self._cursor, _text_before(thinking.closing[0], holds_space=True)
        self._is_thinking = True
        yield from cursor.take_run(SPACE)
        gap = "\n" if self.reasoning else ""
        while character := (yield from cursor.peek()):
            if character == thinking.closing[0] and (yield from cursor.accept(thinking.closing)):
                self._is_thinking = False
                return
            self.reasoning += gap + self._markers.unmark(cursor.take_available(plain_text))
            cursor.forget_read_text()
            gap = yield from cursor.take_run(SPACE)

    def _read_calls(self, at_message_start: bool) -> Parser[bool]:
        """Read a run of calls, if one is next."""
        cursor = self._cursor
        for syntax in self._syntaxes:
            if syntax.begins_message and not at_message_start:
                continue
            if not (call := (yield from cursor.attempt(self._call_after(syntax.opening, syntax)))):
                continue
            while call:
                self.tool_calls.append(ToolCall(function=call))
                call = yield from cursor.attempt(self._call_after(syntax.separator, syntax))
            yield from cursor.attempt(cursor.expect(syntax.closing, closes=True))
            return True
        return False

    def _call_after(self, pattern: str, syntax: CallSyntax) -> Parser[FunctionCall]:
        yield from self._cursor.expect(pattern)
        return (yield from self._calls.call(syntax))


def _text_before(characters: str, holds_space: bool) -> re.Pattern[str]:
    """One character, and all up to the next of the given ones, but for the whitespace before that."""
    stops = re.escape(characters)
    return re.compile(rf".(?:[^{stops}]*[^{stops}\s])?" if holds_space else ".+", re.DOTALL)
