"""What a tokenizer needs of a vocabulary, whichever file it comes from."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol


class Vocabulary(Protocol):
    size: int
    special_tokens: dict[str, str]  # by role, such as "bos_token"

    def token_to_id(self, token: str) -> int | None: ...

    def id_to_token(self, token_id: int) -> str | None: ...

    def added_tokens(self) -> dict[str, bool]:
        """The spellings that are found in a text before the rest is split, and whether each is special."""

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def aliased_encoder(self, aliases: Mapping[str, str]) -> Callable[[str], list[int]]:
        """An encoder that finds these added tokens only by their aliases, and takes their spellings as text."""

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str: ...

    def describe(self) -> str | tuple[list[bytes], list[int]]:
        """The contents of a tokenizer.json; or each token's bytes, and the ids of the special ones."""
