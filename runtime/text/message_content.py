"""Giving a chat template each message's content in a form that it reads: a string, or a list of text parts.

A template's source does not tell which, and one template may differ by role. So it is tried on sample content.
"""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pallasite.model.errors import RequestError

Message = Mapping[str, Any]
Render = Callable[[Sequence[Message]], str]

# Digits pass unchanged through a template's filters.
FIRST_SAMPLE, SECOND_SAMPLE, NEVER_READ = "7305186429", "8416297530", "9527308641"


def check_conversation(conversation: Any) -> None:
    if not isinstance(conversation, list | tuple) or not conversation:
        raise RequestError(
            f"a conversation is a list of one or more messages, not {reprlib.repr(conversation)}", param="messages"
        )
    for message in conversation:
        if kind := _first_medium(message):
            advice = "Pallasite runs only the text of a model; send text parts alone"
            raise RequestError(f"a message has a part of type {kind!r}, but {advice}", param="messages")
        if not _is_message(message):
            example = "{'role': 'user', 'content': 'text'}"
            raise RequestError(f"a message looks like {example}, not {reprlib.repr(message)}", param="messages")


def in_readable_form(conversation: Sequence[Message], render: Render) -> list[Message]:
    """Content stays as it came if the template reads that. Otherwise it is joined, or made a single part."""
    converters: dict[tuple[str, bool], Callable[[Any], Any]] = {}
    converted = []
    for index, message in enumerate(conversation):
        if (content := message.get("content")) is None:
            converted.append(message)
            continue
        role = message["role"] if message["role"] in ("system", "user", "assistant") else "tool"
        is_string = isinstance(content, str)
        if (role, is_string) not in converters:
            # The next message is included because templates move a system message into the first user's turn.
            converters[role, is_string] = _choose_converter(conversation[: index + 2], index, render)
        converted.append({**message, "content": converters[role, is_string](content)})
    return converted


def _first_medium(message: Any) -> str | None:
    """The type of a part that holds an image, a sound, a video or a file."""
    match message:
        case {"content": [*parts]}:
            kinds = (str(part.get("type")) for part in parts if isinstance(part, Mapping))
            return next((kind for kind in kinds if set(kind.split("_")) & {"image", "audio", "video", "file"}), None)
    return None


def _is_message(message: Any) -> bool:
    match message:
        case {"role": str(), "content": str()}:
            return True
        case {"role": str(), "content": [*parts]}:
            return all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts)
        case {"role": str(), "tool_calls": [_, *_]}:
            return message.get("content") is None
    return False


def _choose_converter(messages: Sequence[Message], index: int, render: Render) -> Callable[[Any], Any]:
    def reads(content: Any, *samples: str) -> bool:
        for filler in ("text", _as_one_part("text")):  # the other messages must not be why it fails
            trial = [each if each.get("content") is None else {**each, "content": filler} for each in messages]
            trial[index] = {**messages[index], "content": content}
            try:
                text = render(trial)
            except RequestError:
                continue
            return all(sample in text for sample in samples) and NEVER_READ not in text
        return False

    # A template that prints the list itself, or its JSON, gives itself away by printing the extra key.
    parts = [{"type": "text", "text": sample, "extra": NEVER_READ} for sample in (FIRST_SAMPLE, SECOND_SAMPLE)]
    if not isinstance(messages[index]["content"], str) and reads(parts, FIRST_SAMPLE, SECOND_SAMPLE):
        return _as_parts
    if not reads(FIRST_SAMPLE, FIRST_SAMPLE) and reads(parts[:1], FIRST_SAMPLE):
        return _as_one_part
    return _as_string


def _as_string(content: Any) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _as_one_part(content: Any) -> list[dict[str, Any]]:
    return [{"type": "text", "text": _as_string(content)}]


def _as_parts(content: Any) -> list[dict[str, Any]]:
    return [{"type": "text", **part} for part in content]
