"""From texts and conversations to tokens, and which of them the loss counts."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int32

from pallasite.finetuning.records import Conversation, Record, Text
from pallasite.model.errors import OptionError, RequestError
from pallasite.runtime.text.message_content import Message
from pallasite.runtime.text.replies.model_replies import ModelReplies, ReplyOptions
from pallasite.runtime.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Example:
    token_ids: Int32[np.ndarray, "tokens"]
    is_learned: Bool[np.ndarray, "tokens"]  # never the first, which nothing predicts

    @classmethod
    def of(cls, token_ids: Sequence[int], first_learned: int) -> "Example":
        return cls(np.array(token_ids, np.int32), np.arange(len(token_ids)) >= max(first_learned, 1))

    def __len__(self) -> int:
        return len(self.token_ids)


@dataclass(frozen=True)
class ExampleEncoder:
    tokenizer: Tokenizer
    end_tokens: Collection[int]  # those at which generation stops
    max_length: int

    def encode(self, records: Sequence[Record]) -> list[Example]:
        examples: list[Example] = []
        cut: list[str] = []
        for record in records:
            try:
                own = list(self._of_text(record)) if isinstance(record, Text) else self._of_conversation(record)
            except RequestError as error:
                raise OptionError(f"{record.place}: {error}") from None
            if any(len(example) > self.max_length for example in own):
                cut.append(record.place)
            kept = (Example(each.token_ids[: self.max_length], each.is_learned[: self.max_length]) for each in own)
            examples += [example for example in kept if example.is_learned.any()]
        if records and not examples:
            raise OptionError(
                f"no example has a reply within its first {self.max_length:,} tokens ({records[0].place} is the "
                "first); raise max_length, or shorten the prompts"
            )
        if cut:
            warnings.warn(
                f"{len(cut):,} of {len(records):,} examples are cut to {self.max_length:,} tokens, and the rest of "
                f"them is not learned ({cut[0]} is the first); raise max_length to keep them whole",
                stacklevel=1,
            )
        return examples

    @cached_property
    def _replies(self) -> ModelReplies:
        """It writes tools, calls and reasoning as the engine does for a chat."""
        return ModelReplies(self.tokenizer)

    def _of_text(self, text: Text) -> Iterator[Example]:
        token_ids = self._ended(self.tokenizer.encode(text.prompt + text.completion))
        if text.prompt:
            yield Example.of(token_ids, _shared_length(self.tokenizer.encode(text.prompt), token_ids))
            return
        # Each piece begins with BOS if the tokenizer begins texts so, and else with the last token of the piece before.
        marked, plain = self.tokenizer.encode("a"), self.tokenizer.encode("a", add_special_tokens=False)
        has_bos = marked[:1] != plain[:1]
        for start in range(1, len(token_ids), self.max_length - 1):
            opening = token_ids[0 if has_bos else start - 1]
            yield Example.of([opening, *token_ids[start : start + self.max_length - 1]], 1)

    def _of_conversation(self, conversation: Conversation) -> list[Example]:
        """One example, unless the template writes a reply otherwise once it is past, such as without reasoning."""
        examples: list[Example] = []
        for turn in reversed(conversation.learned_turns):
            token_ids, start = self._up_to_reply(conversation, turn)
            longer = (each for each in examples if np.array_equal(each.token_ids[: len(token_ids)], token_ids))
            if example := next(longer, None):
                example.is_learned[start : len(token_ids)] = True
            else:
                is_ended = any(token in self.end_tokens for token in token_ids[start:])
                examples.append(Example.of(token_ids if is_ended else self._ended(token_ids), start))
        return examples

    def _up_to_reply(self, conversation: Conversation, turn: int) -> tuple[list[int], int]:
        """The prompt as generation will see it and the reply up to where it will stop, and where the reply begins."""

        def encode(messages: Sequence[Message], add_generation_prompt: bool = False) -> list[int]:
            options = ReplyOptions(tools=conversation.tools)
            return self._replies.chat(messages, add_generation_prompt, conversation.variables, options).prompt.token_ids

        before, reply = conversation.messages[:turn], conversation.messages[turn]
        prompt, whole = encode(before, add_generation_prompt=True), encode([*before, reply])
        start = _shared_length(prompt, whole)
        if start < len(prompt) - 1 and start < _shared_length(prompt, encode(before)) - 1:
            # The template wrote earlier messages otherwise: some put the system's into the last message of the user.
            first, second = (encode([*before, {"role": "assistant", "content": text}]) for text in ("a", "b"))
            reply_start = min(_shared_length(first, second), _shared_length(first, whole))
            whole, start = prompt + whole[reply_start:], len(prompt)
        return whole[: start + self._generated_length(whole[start:])], start

    def _generated_length(self, reply: Sequence[int]) -> int:
        """What a template writes after the end token, such as a new line, is never generated."""
        length = len(reply)
        for index in reversed(range(len(reply))):
            if reply[index] in self.end_tokens:
                length = index + 1
            elif self.tokenizer.decode([reply[index]]).strip():
                break
        return length

    def _ended(self, token_ids: list[int]) -> list[int]:
        """With an end token, or the model would not learn to stop."""
        end = self.tokenizer.eos_token_id
        is_ended = any(token in self.end_tokens for token in token_ids[-1:])
        return token_ids if is_ended or end is None else [*token_ids, end]


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    length = min(len(first), len(second))
    return next((index for index in range(length) if first[index] != second[index]), length)
