"""A vocabulary from a lone tokenizer.model, with the tokens that were added to it afterwards."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from pallasite.runtime.text.tokenizer_config import AddedToken, TokenizerConfig

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
# normalizer_spec.add_dummy_prefix = false. Appended to a protocol buffer, a field overrides the earlier one.
NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"


class SentencePieceVocabulary:
    def __init__(self, path: Path, config: TokenizerConfig) -> None:
        self._pieces = pieces = SentencePieceProcessor(model_file=str(path))
        self._unprefixed = unprefixed = SentencePieceProcessor(model_proto=path.read_bytes() + NO_DUMMY_PREFIX)
        # A space may go before the text, and in "legacy" tokenizers also after each added token.
        self._first = unprefixed if config.values.get("add_prefix_space") is False else pieces
        self._later = self._first if config.values.get("legacy") else unprefixed
        self._adds_space = self._first.normalize("a").startswith(SPACE)

        own = {"bos_token": pieces.bos_id(), "eos_token": pieces.eos_id(), "unk_token": pieces.unk_id()}
        self.special_tokens = {name: pieces.id_to_piece(id) for name, id in own.items() if id >= 0}
        self.special_tokens |= config.special_tokens
        self._added = self._added_tokens(config)
        self._added_by_id = {token.id: token for token in self._added.values()}
        self._encode = self.aliased_encoder({})
        self.size: int = max(len(pieces), max(self._added_by_id) + 1)
        self._before = self._named("bos_token") if config.values.get("add_bos_token", True) else []
        self._after = self._named("eos_token") if config.values.get("add_eos_token") else []

    def token_to_id(self, token: str) -> int | None:
        if token in self._added:
            return self._added[token].id
        return self._piece_id(token)

    def id_to_token(self, token_id: int) -> str | None:
        if added := self._added_by_id.get(token_id):
            return added.content
        return self._pieces.id_to_piece(token_id) if token_id < len(self._pieces) else None

    def added_tokens(self) -> dict[str, bool]:
        return {content: token.special for content, token in self._added.items()}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids = self._encode(text)
        return [*self._before, *ids, *self._after] if add_special_tokens else ids

    def aliased_encoder(self, aliases: Mapping[str, str]) -> Callable[[str], list[int]]:
        by_name = {aliases.get(content, content): token for content, token in self._added.items()}
        boundary = re.compile(f"({'|'.join(map(re.escape, sorted(by_name, key=len, reverse=True)))})")
        # sentencepiece itself finds a user-defined piece, such as Gemma's <start_of_turn>, in any text.
        found_anyway = {self._added[content].id for content in aliases} - {self._pieces.unk_id()}

        def encode_text(pieces: SentencePieceProcessor, text: str) -> list[int]:
            return [each for id in pieces.encode(text) for each in (self._spelled(id) if id in found_anyway else [id])]

        def encode(text: str) -> list[int]:
            parts = boundary.split(text)
            texts, added = parts[::2], [by_name[name] for name in parts[1::2]]
            for index, token in enumerate(added):
                texts[index] = texts[index].rstrip() if token.lstrip else texts[index]
                texts[index + 1] = texts[index + 1].lstrip() if token.rstrip else texts[index + 1]
            ids = encode_text(self._first, texts[0])
            for token, following in zip(added, texts[1:], strict=True):
                ids += [token.id, *encode_text(self._later, following)]
            return ids

        return encode

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        text = b"".join(self._bytes(int(id), skip_special_tokens) for id in token_ids).decode(errors="replace")
        return text.removeprefix(" ") if self._adds_space else text

    def describe(self) -> tuple[list[bytes], list[int]]:
        special = [token.id for token in self._added.values() if token.special]
        return [self._bytes(id, skip_special_tokens=False) for id in range(self.size)], special

    def _spelled(self, id: int) -> list[int]:
        """A piece's text, a character at a time."""
        return [each for character in self._pieces.id_to_piece(id) for each in self._unprefixed.encode(character)]

    def _bytes(self, id: int, skip_special_tokens: bool) -> bytes:
        if token := self._added_by_id.get(id):
            return b"" if token.special and skip_special_tokens else token.content.replace(SPACE, " ").encode()
        if id >= len(self._pieces):  # a gap between added tokens
            return b""
        piece = self._pieces.id_to_piece(id)
        return bytes.fromhex(piece[3:5]) if self._pieces.is_byte(id) else piece.replace(SPACE, " ").encode()

    def _added_tokens(self, config: TokenizerConfig) -> dict[str, AddedToken]:
        """sentencepiece never finds its control pieces in a text, but chat templates write them there."""
        pieces = self._pieces
        controls = [id for id in range(len(pieces)) if pieces.is_control(id) or pieces.is_unknown(id)]
        tokens = [*(AddedToken(id, pieces.id_to_piece(id), special=True) for id in controls), *config.added_tokens]
        added = {token.content: token for token in tokens}
        for content in (*self.special_tokens.values(), *config.unnamed_special_tokens):
            if content in added:
                added[content] = replace(added[content], special=True)
            elif (id := self._piece_id(content)) is not None:
                added[content] = AddedToken(id, content, special=True)
        return added

    def _piece_id(self, piece: str) -> int | None:
        id = self._pieces.piece_to_id(piece)
        return id if self._pieces.id_to_piece(id) == piece else None

    def _named(self, name: str) -> list[int]:
        id = self.token_to_id(self.special_tokens.get(name, ""))
        return [] if id is None else [id]
