"""Rendering conversations with a model's Jinja template, in a sandbox."""

import functools
import json
import reprlib
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pallasite.model.checkpoints.json_file import read_json
from pallasite.model.errors import RequestError
from pallasite.runtime.text.continuation import render_unfinished
from pallasite.runtime.text.message_content import Message, check_conversation, in_readable_form
from pallasite.runtime.text.tokenizer_config import read_text

Render = Callable[[Sequence[Message], bool, Mapping[str, Any]], str]  # as `ChatTemplate.render`

NAMED_TEMPLATES_FOLDER = "additional_chat_templates"


class TemplateSource(str):
    """A whole template, where a name would stand. JSON cannot spell one, so only a Python caller can bring its own."""


class ChatTemplate:
    def __init__(self, folder: Path, configured: Any, special_tokens: Mapping[str, str]) -> None:
        """`configured` is what tokenizer_config.json has: a template, a list of named ones, or nothing."""
        self._special_tokens = special_tokens
        file = folder / "chat_template.jinja"
        found = read_text(file) if file.is_file() else configured
        found = found or read_json(folder / "chat_template.json").get("chat_template")  # of multimodal models
        if isinstance(found, list):
            found = {entry.get("name"): entry.get("template") for entry in found if isinstance(entry, dict)}
        named = found if isinstance(found, dict) else {"default": found}
        self.sources = {name: source for name, source in named.items() if isinstance(source, str)}
        for path in sorted((folder / NAMED_TEMPLATES_FOLDER).glob("*.jinja")):
            if not path.name.startswith("."):  # macOS leaves a binary "._NAME" beside each file that it copies
                self.sources[path.stem] = read_text(path)

    def render(self, conversation: Sequence[Message], add_generation_prompt: bool, variables: Mapping[str, Any]) -> str:
        source = self._choose(variables)
        check_conversation(conversation)
        context = {"tools": None, "documents": None, **self._special_tokens, **variables}

        def render(messages: Sequence[Message]) -> str:
            try:
                return _compile(source).render(context, messages=messages, add_generation_prompt=add_generation_prompt)
            except TemplateSyntaxError as error:
                raise RequestError(
                    f"the chat template is not valid Jinja at its line {error.lineno} ({error.message}); mend it",
                    param="messages",
                ) from None
            except Exception as error:  # a template can raise anything
                raise RequestError(
                    f"the model's chat template refused this conversation: {error}", param="messages"
                ) from None

        messages = in_readable_form(conversation, render)
        if not (continued := variables.get("continue_final_message")):
            return render(messages)
        if add_generation_prompt:
            raise RequestError(
                "continue_final_message leaves the last message open; set add_generation_prompt=False",
                param="continue_final_message",
            )
        return render_unfinished(messages, continued if isinstance(continued, str) else "content", render)

    def name_or_source(self, given: Any) -> Any:
        """A Python caller's `chat_template`, as the variable of that name."""
        return TemplateSource(given) if isinstance(given, str) and "{" in given else given

    def _choose(self, variables: Mapping[str, Any]) -> str:
        if isinstance(own := variables.get("chat_template"), TemplateSource):
            return own
        if not self.sources:
            raise RequestError("this model has no chat template; give it plain text, or choose an instruct model")
        for_tools = variables.get("tools") is not None and "tool_use" in self.sources
        name = variables.get("chat_template") or ("tool_use" if for_tools else "default")
        if not isinstance(name, str) or name not in self.sources:
            raise RequestError(
                f"this model has no chat template named {reprlib.repr(name)}; "
                f"set chat_template in chat_template_kwargs to {' or '.join(map(str, self.sources))}",
                param="chat_template_kwargs",
            )
        return self.sources[name]


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training; here it only passes its body through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise RequestError(message, param="messages")


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> Template:
    """With the settings, filters and functions that transformers gives."""
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    jinja.globals.update(raise_exception=_refuse, strftime_now=lambda format: datetime.now().strftime(format))
    return jinja.from_string(source)
