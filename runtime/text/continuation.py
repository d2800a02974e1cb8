"""Rendering a conversation up to the end of its last message's text, so that the model goes on from there."""

import re
import reprlib
from collections.abc import Sequence
from typing import Any

from pallasite.model.errors import RequestError
from pallasite.runtime.text.message_content import Message, Render

# Appended to the text, to find where it ends. The space after it shows whether the template trims.
END_TAG = "PALLASITE_CONTINUES_HERE"


def render_unfinished(messages: Sequence[Message], field: str, render: Render) -> str:
    """`field` is the one of the last message to go on with: "content", or another such as "reasoning_content"."""
    tagged, unfinished = _tagged(messages[-1].get(field), field)
    text = render([*messages[:-1], {**messages[-1], field: tagged}])
    before, tag, after = text.rpartition(END_TAG)
    if not tag or unfinished.strip() not in before:
        raise RequestError(
            f"continue_final_message cannot go on from {reprlib.repr(unfinished)}, because the chat template drops or "
            "rewrites it; change the last message, or give the prompt as plain text",
            param="continue_final_message",
        )
    before = re.sub(f"{END_TAG} ?", "", before)  # a template may write the message more than once
    return before if after.startswith(" ") else before.rstrip()


def _tagged(content: Any, field: str) -> tuple[Any, str]:
    """The content with the tag after its last text, and that text."""
    match content:
        case str():
            return f"{content}{END_TAG} ", content
        case [*earlier, {"text": str(text)} as last]:
            return [*earlier, {**last, "text": f"{text}{END_TAG} "}], text
    raise RequestError(
        f"continue_final_message needs text in the last message's {field!r}; give it some, or ''",
        param="continue_final_message",
    )
