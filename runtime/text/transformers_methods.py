"""What scripts expect of a tokenizer from transformers, beyond the few methods that the engine itself needs."""

import abc
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pallasite.model.errors import RequestError
from pallasite.runtime.config.declared import is_whole
from pallasite.runtime.text.vocabulary import Vocabulary

USUAL_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")


class BatchEncoding(dict[str, Any]):
    """`input_ids` and `attention_mask`, as keys and as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class TransformersMethods(abc.ABC):
    """A script may set `pad_token` and `padding_side`. The engine reads neither."""

    _vocabulary: Vocabulary
    padding_side = "right"

    @abc.abstractmethod
    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]: ...

    @abc.abstractmethod
    def decode(self, token_ids: Any, skip_special_tokens: bool = False) -> str: ...

    def __getattr__(self, name: str) -> Any:
        """The special tokens by their roles, such as `bos_token` and `bos_token_id`; None if the model has none."""
        role = name.removesuffix("_id")
        if not role.endswith("_token") or role not in (*USUAL_ROLES, *self._vocabulary.special_tokens):
            raise AttributeError(f"the tokenizer has no {name!r}; transformers' AutoTokenizer may have it")
        if name == role:
            return self._vocabulary.special_tokens.get(role)
        token = getattr(self, role)
        return None if token is None else self._vocabulary.token_to_id(token)

    def __call__(
        self,
        text: str | Sequence[str],
        add_special_tokens: bool = True,
        padding: bool | str = False,
        truncation: bool | str = False,
        max_length: int | None = None,
        return_tensors: str | None = None,
    ) -> BatchEncoding:
        if return_tensors not in (None, "np"):
            raise RequestError(f"return_tensors is {return_tensors!r}; give 'np', or leave it out for lists")
        if max_length is None and (truncation or padding == "max_length"):
            raise RequestError("truncating, or padding to max_length, needs max_length; give it")
        rows = [self.encode(each, add_special_tokens) for each in ([text] if isinstance(text, str) else text)]
        if truncation and max_length is not None:
            rows = [self._truncated(ids, max_length, add_special_tokens) for ids in rows]
        width = 0
        if padding not in (False, "do_not_pad"):
            if self.pad_token_id is None:
                raise RequestError("this tokenizer has no pad_token; set it, for example to its eos_token")
            width = max_length if max_length and padding == "max_length" else max(map(len, rows), default=0)
        fields = {
            "input_ids": [self._padded(ids, width, self.pad_token_id) for ids in rows],
            "attention_mask": [self._padded([1] * len(ids), width, 0) for ids in rows],
        }
        if return_tensors and len(set(map(len, fields["input_ids"]))) > 1:
            raise RequestError("texts of different lengths make no array; set padding=True")
        if return_tensors:
            return BatchEncoding({name: np.array(values) for name, values in fields.items()})
        return BatchEncoding({name: values[0] if isinstance(text, str) else values for name, values in fields.items()})

    def batch_decode(self, sequences: Iterable[Any], skip_special_tokens: bool = False) -> list[str]:
        return [self.decode(token_ids, skip_special_tokens) for token_ids in sequences]

    def tokenize(self, text: str) -> list[str]:
        return self.convert_ids_to_tokens(self.encode(text, add_special_tokens=False))

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        if not isinstance(tokens, str):
            return list(map(self.convert_tokens_to_ids, tokens))
        token_id = self._vocabulary.token_to_id(tokens)
        return self.unk_token_id if token_id is None else token_id

    def convert_ids_to_tokens(self, ids: Any, skip_special_tokens: bool = False) -> Any:
        if is_whole(ids):
            return self._vocabulary.id_to_token(int(ids)) if 0 <= ids < self._vocabulary.size else None
        skipped = set(self.all_special_ids if skip_special_tokens else ())
        return [self.convert_ids_to_tokens(int(each)) for each in ids if int(each) not in skipped]

    def get_vocab(self) -> dict[str, int]:
        tokens = map(self._vocabulary.id_to_token, range(self._vocabulary.size))
        return {token: token_id for token_id, token in enumerate(tokens) if token is not None}

    @property
    def special_tokens_map(self) -> dict[str, str]:
        return dict(self._vocabulary.special_tokens)

    @property
    def all_special_tokens(self) -> list[str]:
        added = (token for token, is_special in self._vocabulary.added_tokens().items() if is_special)
        return list(dict.fromkeys([*self._vocabulary.special_tokens.values(), *added]))

    @property
    def all_special_ids(self) -> list[int]:
        return self.convert_tokens_to_ids(self.all_special_tokens)

    def _truncated(self, ids: list[int], max_length: int, has_special_tokens: bool) -> list[int]:
        """An end token that the tokenizer adds stays at the end."""
        adds_end = has_special_tokens and self.encode("a")[-1:] != self.encode("a", add_special_tokens=False)[-1:]
        return [*ids[: max_length - 1], ids[-1]] if adds_end and len(ids) > max_length else ids[:max_length]

    def _padded(self, values: list[int], width: int, filler: Any) -> list[int]:
        padding = [filler] * (width - len(values))
        return padding + values if self.padding_side == "left" else values + padding
