"""A vocabulary from tokenizer.json, on either major version of the tokenizers library."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import tokenizers

from pallasite.runtime.text.llama_prefix_space import with_configured_prefix_space
from pallasite.runtime.text.tokenizer_config import TokenizerConfig, read_text

LONG_TEXT = 2048  # in tokenizers 0.23, `encode` holds the GIL, and a longer text would stall every stream


class JsonVocabulary:
    def __init__(self, path: Path, config: TokenizerConfig) -> None:
        source = with_configured_prefix_space(read_text(path), config)
        self._backend = _load(source)
        # Tokens that were added after the file was written are listed only beside it.
        if late := {token.id: token for token in config.added_tokens if self.token_to_id(token.content) is None}:
            spec, flags = json.loads(source), {"single_word": False, "normalized": False}
            taken = {token["id"] for token in spec.setdefault("added_tokens", [])}
            spec["added_tokens"] += [asdict(late[id]) | flags for id in sorted(late.keys() - taken)]
            self._backend = _load(source := json.dumps(spec))
        self._source = source.encode()  # as a string, one emoji would make each character take four bytes
        added = _added_by_id(self._backend)
        implied = {role: added[id].content for role, id in config.special_token_ids.items() if id in added}
        self.special_tokens = implied | config.special_tokens
        self._declared_special = {*self.special_tokens.values(), *config.unnamed_special_tokens}
        # Added tokens may leave gaps, and then the last id lies past the count.
        self.size: int = max(self._backend.get_vocab_size(), max(added, default=0) + 1)

    def token_to_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def id_to_token(self, token_id: int) -> str | None:
        return self._backend.id_to_token(token_id)

    def added_tokens(self) -> dict[str, bool]:
        tokens = _added_by_id(self._backend).values()
        return {token.content: token.special or token.content in self._declared_special for token in tokens}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return _encode(self._backend, text, add_special_tokens)

    def aliased_encoder(self, aliases: Mapping[str, str]) -> Callable[[str], list[int]]:
        spec = json.loads(self._source)
        for token in spec["added_tokens"]:
            if token["content"] in aliases:  # with these flags, no neighbour can keep an alias from being found
                token.update(content=aliases[token["content"]], normalized=False, single_word=False)
        _rename_in_model(spec["model"], aliases)
        spec["post_processor"] = None
        return functools.partial(_encode, _load(json.dumps(spec)), add_special_tokens=False)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        return self._backend.decode(token_ids, skip_special_tokens=skip_special_tokens)

    def describe(self) -> str:
        return self._source.decode()


def _load(source: str) -> Any:
    """Without the padding and truncation that a training run may have left in the file."""
    loaded: Any = tokenizers.Tokenizer.from_str(source)
    if hasattr(loaded, "compile"):  # tokenizers 1.x
        loaded.padding = loaded.truncation = None
        return loaded.compile()
    loaded.no_padding()
    loaded.no_truncation()
    return loaded


def _added_by_id(backend: Any) -> Mapping[int, Any]:
    return backend.added_tokens if hasattr(backend, "added_tokens") else backend.get_added_tokens_decoder()


def _encode(backend: Any, text: str, add_special_tokens: bool) -> list[int]:
    if len(text) > LONG_TEXT and hasattr(backend, "encode_batch_fast"):
        return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    ids = backend.encode(text, add_special_tokens=add_special_tokens).ids
    return ids if isinstance(ids, list) else ids.tolist()


def _rename_in_model(model: dict[str, Any], aliases: Mapping[str, str]) -> None:
    """The model may list added tokens too. Renamed there, they keep their ids, and no text merges into one."""
    if isinstance(model["vocab"], list):  # Unigram
        model["vocab"] = [[aliases.get(piece, piece), score] for piece, score in model["vocab"]]
        return
    model["vocab"] = {aliases.get(piece, piece): id for piece, id in model["vocab"].items()}
    if model.get("unk_token") in aliases:
        model["unk_token"] = aliases[model["unk_token"]]
    if "merges" in model:
        pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
        model["merges"] = [pair for pair in pairs if aliases.keys().isdisjoint([*pair, "".join(pair)])]
