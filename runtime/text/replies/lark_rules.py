"""Building a grammar in llguidance's Lark from marked text.

llguidance's lexer is greedy and never goes back. So free text and the text that ends it must be one terminal.
"""

import json

from pallasite.runtime.text.replies.markers import Markers, is_mark, split_at_marks

ANY_TEXT = "/(?s:.*)/"  # no marker token is text


class LarkRules:
    """Its methods return expressions, for use in the body of a rule."""

    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self._bodies: dict[str, str] = {}
        self._names: dict[str, str] = {}  # by body

    def source(self, start: str) -> str:
        return "\n".join(f"{name}: {body}" for name, body in {"start": start, **self._bodies}.items())

    def reserve(self) -> str:
        """The name of a rule that `define` completes later, so that it can refer to itself."""
        name = f"rule_{len(self._bodies)}"
        self._bodies[name] = ""
        return name

    def define(self, name: str, body: str) -> None:
        self._bodies[name] = body

    def rule(self, *alternatives: str) -> str:
        return self._named(" | ".join(body.strip() or '""' for body in alternatives), "rule")

    def terminal(self, body: str) -> str:
        return self._named(body, "TERMINAL")

    def literal(self, marked: str) -> str:
        pieces = split_at_marks(marked)
        return " ".join(f"<[{self._markers.token_id(each)}]>" if is_mark(each) else quoted(each) for each in pieces)

    def text_until(self, ending: str, *conditions: str) -> str:
        """Text that meets some conditions and does not hold `ending`, and then that."""
        first = split_at_marks(ending)[0]
        if first == ending and not is_mark(first):
            conditions += (lacking(ending.strip()),)
        text = " & ".join((ANY_TEXT, *conditions))
        if is_mark(first):
            return f"{self.terminal(text)} {self.literal(ending)}"
        return f"{self.terminal(f'({text}) {quoted(first)}')} {self.literal(ending[len(first) :])}"

    def _named(self, body: str, kind: str) -> str:
        if kind + body not in self._names:
            self._names[kind + body] = name = f"{kind}_{len(self._bodies)}"
            self._bodies[name] = body
        return self._names[kind + body]


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def lacking(text: str) -> str:
    return f"~({ANY_TEXT} {quoted(text)} {ANY_TEXT})"
