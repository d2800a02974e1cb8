"""Text to token ids and back."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pallasite.model.checkpoints.hub import VOCABULARY_FILES
from pallasite.model.errors import CheckpointError, RequestError
from pallasite.runtime.config.declared import is_whole
from pallasite.runtime.text.chat_template import ChatTemplate, Message, Render
from pallasite.runtime.text.control_tokens import ControlTokens
from pallasite.runtime.text.detokenizer import UNFINISHED
from pallasite.runtime.text.json_vocabulary import JsonVocabulary
from pallasite.runtime.text.prompt_limit import PromptLimit
from pallasite.runtime.text.tokenizer_config import TokenizerConfig
from pallasite.runtime.text.transformers_methods import TransformersMethods
from pallasite.runtime.text.vocabulary import Vocabulary


class ChatPrompt(NamedTuple):
    text: str
    token_ids: list[int]


class Tokenizer(TransformersMethods):
    """A model's tokenizer and chat template, with the method names that transformers gives them."""

    def __init__(self, folder: Path, allow_control_tokens: bool = False) -> None:
        self._allow_control_tokens = allow_control_tokens
        config = TokenizerConfig(folder)
        self._vocabulary = vocabulary = _read_vocabulary(folder, config)
        self.template = ChatTemplate(folder, config.values.get("chat_template"), vocabulary.special_tokens)
        self.eos_token_id: int | None = vocabulary.token_to_id(vocabulary.special_tokens.get("eos_token", ""))
        self._token_bytes: dict[int, bytes] = {}

    def __len__(self) -> int:
        return self._vocabulary.size

    @property
    def chat_template(self) -> str | None:
        return self.template.sources.get("default")

    @chat_template.setter
    def chat_template(self, source: str) -> None:
        self.template.sources["default"] = source
        self.__dict__.pop("_control_tokens", None)  # a template says which tokens are control tokens
        self.__dict__.pop("_encode_aliased", None)

    @property
    def has_chat_template(self) -> bool:
        return "default" in self.template.sources

    def added_tokens(self) -> dict[str, bool]:
        """Each spelling, and whether it is special."""
        return self._vocabulary.added_tokens()

    def token_to_id(self, token: str) -> int | None:
        return self._vocabulary.token_to_id(token)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        _check_unicode(text)
        ids = self._vocabulary.encode(text, add_special_tokens)
        # A text that was templated by its caller already begins with BOS.
        bos = self._vocabulary.special_tokens.get("bos_token")
        if (
            add_special_tokens
            and bos
            and text.startswith(bos)
            and ids[0:1] == ids[1:2]
            and not text.startswith(bos * 2)
        ):
            return ids[1:]
        return ids

    def encode_prompt(self, text: str, add_special_tokens: bool, limit: PromptLimit | None) -> list[int]:
        if limit:
            limit.check_characters(text)
            _check_unicode(text)
            limit.check_tokens(text, lambda piece: self._vocabulary.encode(piece, add_special_tokens=False))
        return self.encode(text, add_special_tokens)

    def encode_filled(self, parts: Sequence[str], limit: PromptLimit) -> list[int]:
        """Every second part is a user's text, in which the spelling of a control token stays text."""
        plain = self.encode_prompt("".join(parts), True, limit)
        if self._allow_control_tokens:
            return plain
        controls = self._control_tokens
        marked = "".join(controls.mark(part) if index % 2 else part for index, part in enumerate(parts))
        if not controls.hides_any(marked):
            return plain
        aliased = controls.aliased(marked)
        limit.check_tokens(aliased, self._encode_aliased)
        ids = self._encode_aliased(aliased)
        framed, bare = self.encode("a"), self.encode("a", add_special_tokens=False)
        start = framed.index(bare[0])
        opening, closing = framed[:start], framed[start + len(bare) :]
        return (ids if ids[:start] == opening else opening + ids) + closing

    def encode_chat(
        self,
        conversation: Sequence[Message],
        add_generation_prompt: bool,
        variables: Mapping[str, Any],
        limit: PromptLimit | None = None,
        render: Render | None = None,
    ) -> ChatPrompt:
        """`render` may stand in for the template's own, to add text whose control tokens count as the template's."""
        render = render or self.template.render
        text = render(conversation, add_generation_prompt, variables)
        plain = ChatPrompt(text, self.encode_prompt(text, False, limit))  # refuses a long text before it is marked
        if self._allow_control_tokens:
            return plain
        controls = self._control_tokens
        marked = [controls.mark_message(message) for message in conversation]
        outside_texts = {name: variables[name] for name in ("documents", "tools") if name in variables}
        marked_texts = controls.mark(outside_texts)
        if marked == list(conversation) and marked_texts == outside_texts:
            return plain
        marked_text = render(marked, add_generation_prompt, {**variables, **marked_texts})
        if not controls.hides_any(marked_text):
            return plain
        text, aliased = controls.unmarked(marked_text), controls.aliased(marked_text)
        _check_unicode(text)
        if limit:
            limit.check_tokens(aliased, self._encode_aliased)
        return ChatPrompt(text, self._encode_aliased(aliased))

    @functools.cached_property
    def _control_tokens(self) -> ControlTokens:
        return ControlTokens(self._vocabulary.added_tokens(), self.template.sources.values())

    @functools.cached_property
    def _encode_aliased(self) -> Callable[[str], list[int]]:
        return self._vocabulary.aliased_encoder(self._control_tokens.aliases)

    def decode(self, token_ids: Any, skip_special_tokens: bool = False) -> str:
        """Of one id, or of any sequence of them."""
        token_ids = token_ids if type(token_ids) is list or not is_whole(token_ids) else [token_ids]
        known = [token for token in token_ids if 0 <= token < self._vocabulary.size]
        return self._vocabulary.decode(known, skip_special_tokens)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text: with its leading space, and perhaps only part of a character."""
        if token not in self._token_bytes:
            text = self.decode([token, token])[len(self.decode([token])) :]
            broken = UNFINISHED in self.decode([token])
            self._token_bytes[token] = self._raw_bytes(token) if broken else text.encode()
        return self._token_bytes[token]

    @functools.cached_property
    def _raw_bytes(self) -> Callable[[int], bytes]:
        if not isinstance(described := self._vocabulary.describe(), str):
            return described[0].__getitem__
        from llguidance import LLTokenizer  # the tokenizers library decodes only to text

        reader = LLTokenizer(described, eos_token=self.eos_token_id or 0)
        return lambda token: reader.decode_bytes([token])

    def for_grammars(self) -> str | tuple[list[bytes], list[int]]:
        return self._vocabulary.describe()

    def apply_chat_template(
        self,
        conversation: Any,
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Token ids, or the text if `tokenize` is False. Other keywords become variables of the template."""
        if isinstance(conversation, list | tuple) and conversation and isinstance(conversation[0], list | tuple):
            kwargs |= {"tokenize": tokenize, "add_generation_prompt": add_generation_prompt}
            return [self.apply_chat_template(each, **kwargs) for each in conversation]
        if kwargs.get("chat_template") is not None:
            kwargs["chat_template"] = self.template.name_or_source(kwargs["chat_template"])
        if tokenize:
            return self.encode_chat(conversation, add_generation_prompt, kwargs).token_ids
        return self.template.render(conversation, add_generation_prompt, kwargs)


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"the text has a lone surrogate at character {error.start}; remove it") from None


def _read_vocabulary(folder: Path, config: TokenizerConfig) -> Vocabulary:
    path = next(filter(Path.is_file, (folder / name for name in VOCABULARY_FILES)), None)
    if path is None:
        raise CheckpointError(f"{folder} has no {' or '.join(VOCABULARY_FILES)}; copy one from the model's repository")
    try:
        if path.suffix == ".json":
            return JsonVocabulary(path, config)
        from pallasite.runtime.text.sentencepiece_vocabulary import SentencePieceVocabulary

        return SentencePieceVocabulary(path, config)
    except (CheckpointError, ImportError):
        raise
    except Exception as error:  # tokenizers raises plain Exceptions
        raise CheckpointError(f"{path} cannot be read ({error}); download the model's tokenizer.json again") from None
