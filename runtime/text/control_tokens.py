"""Keeping a control token that a user or a tool spells, such as `<|im_end|>`, from acting as one.

Once a template has run, nothing tells its text from the user's. So each spelling in the user's text first gets a mark
inside it. The spellings that are still whole afterwards are the template's. They are replaced by their aliases, the
marks are removed, and a vocabulary that knows control tokens only by their aliases encodes the text in one go.
"""

import itertools
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

TRUSTED_ROLES = ("system", "developer", "assistant")
BRACKETED = re.compile(r"<.+>|\[.+\]")
# No user can guess these. They are digits, which pass unchanged through filters such as `upper` and `tojson`.
MARK = f"{secrets.randbelow(10**18):018}"
ALIAS_SECRET = f"{secrets.randbelow(10**18):018}"


class ControlTokens:
    def __init__(self, added_tokens: Mapping[str, bool], templates: Iterable[str]) -> None:
        """`added_tokens` says of each spelling whether it is special."""
        # Some models, such as DeepSeek's, build their turns from tokens that are not declared special.
        sources = "\n".join(templates)
        spellings = sorted(
            spelling
            for spelling, is_special in added_tokens.items()
            if spelling.strip() and (is_special or (BRACKETED.fullmatch(spelling) and spelling in sources))
        )
        self.aliases = {spelling: f"<{ALIAS_SECRET}:{index}>" for index, spelling in enumerate(spellings)}
        pattern = _longest_of(spellings) if spellings else "(?!)"
        self._whole = re.compile(f"{pattern}(?!{MARK})")
        self._first_character = re.compile(f"(?={pattern}).", re.DOTALL)
        self._beginnings = {spelling[:end] for spelling in spellings for end in range(1, len(spelling))}
        self._longest = max(map(len, spellings), default=0)

    def mark_message(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        if message["role"] not in TRUSTED_ROLES:
            return self.mark(message) | {"role": message["role"]}
        # A call's arguments often quote a user.
        return {**message, "tool_calls": self.mark(message["tool_calls"])} if "tool_calls" in message else message

    def mark(self, value: Any) -> Any:
        """A copy of a JSON value, with a mark after the first character of each spelling."""
        match value:
            case str():
                return self._mark_unfinished(self._first_character.sub(rf"\g<0>{MARK}", value))
            case Mapping():
                return {self.mark(key): self.mark(item) for key, item in value.items()}
            case list() | tuple():
                return [self.mark(item) for item in value]
        return value

    def unmarked(self, marked_text: str) -> str:
        return marked_text.replace(MARK, "")

    def hides_any(self, marked_text: str) -> bool:
        """Whether removing the marks would make a control token."""
        return self._count(self.unmarked(marked_text)) != self._count(marked_text)

    def aliased(self, marked_text: str) -> str:
        return self.unmarked(self._whole.sub(lambda found: self.aliases[found[0]], marked_text))

    def _count(self, text: str) -> int:
        return sum(1 for _ in self._whole.finditer(text))

    def _mark_unfinished(self, text: str) -> str:
        """A text may end with the beginning of a spelling, which the next part of its message completes."""
        end = len(text.rstrip())  # templates trim
        starts = range(max(end - self._longest, 0), end)
        for start in reversed([start for start in starts if text[start:end] in self._beginnings]):
            text = text[: start + 1] + MARK + text[start + 1 :]
        return text


def _longest_of(sorted_words: list[str]) -> str:
    """A pattern shaped as a trie, since `re` would try thousands of plain alternatives one by one at each `<`."""
    branches = [
        re.escape(first) + _longest_of([word[1:] for word in words])
        for first, words in itertools.groupby(filter(None, sorted_words), key=lambda word: word[0])
    ]
    if "" in sorted_words:
        branches.append("")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
