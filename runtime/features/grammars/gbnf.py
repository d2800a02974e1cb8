"""llama.cpp's GBNF, rewritten as llguidance's Lark.

llguidance's own converter lacks tokens, misreads `.` and Unicode escapes, and confuses names that differ in case.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from pallasite.runtime.features.grammars.lark import quoted

RULE_START = r"[\w-]++\s*+::="
LEXEME = re.compile(
    rf"""(?P<space>\s+|\#[^\r\n]*)
    | (?P<rule>{RULE_START})
    | (?P<name>[\w-]+)
    | (?P<string>"(?:\\.|[^"\\])*+")
    | (?P<characters>\[(?:\\.|[^\]\\])*+\]|\.)
    | (?P<token>!?<[^>]+>)
    | (?P<repeat>[*+?]|\{{\s*\d+\s*(?:,\s*\d*\s*)?\}})
    | (?P<mark>[(|)])""",
    re.VERBOSE | re.DOTALL,
)
CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {mark: mark for mark in '\\"[]-'}
NOTHING = '""'


class Reference(str):
    """A rule's name, among pieces that are already Lark."""


@dataclass
class Rule:
    pieces: list[str] = field(default_factory=list)
    has_tokens: bool = False

    @property
    def references(self) -> set[str]:
        return {piece for piece in self.pieces if isinstance(piece, Reference)}


def is_gbnf(text: str) -> bool:
    return re.match(rf"(?:\s|#[^\r\n]*+)*+{RULE_START}", text) is not None


def to_lark(text: str, encode: Callable[[str], list[int]], end_tokens: Collection[int]) -> str:
    rules = _read_rules(text, lambda token: _token(token, encode, end_tokens))
    if missing := {"root"}.union(*(rule.references for rule in rules.values())) - rules.keys():
        raise ValueError(f"the rule {min(missing)!r} is not defined")
    regular, names = _regular_rules(rules), {}
    for index, name in enumerate(rules):
        spelling = f"r{index}_" + re.sub("[^a-zA-Z0-9]", "_", name)
        names[name] = spelling.upper() if name in regular else spelling.lower()  # capitals make a terminal
    lines = [f"start: {names['root']}"]
    for name, rule in rules.items():
        body = " ".join(names[piece] if isinstance(piece, Reference) else piece for piece in rule.pieces)
        lines.append(f"{names[name]}: {body}")
    return "\n".join(lines)


def _read_rules(text: str, read_token: Callable[[str], str]) -> dict[str, Rule]:
    """A rule runs up to the next `name ::=`, so line breaks are free everywhere."""
    rules: dict[str, Rule] = {}
    rule, position = Rule(), 0
    open_groups: list[int] = []  # places in the rule's pieces
    last_item: int | None = None  # the place where what a repetition would apply to begins
    while position < len(text):
        found = LEXEME.match(text, position)
        if found is None:
            raise _unexpected(text, position)
        lexeme, pieces = found[0], rule.pieces
        match found.lastgroup:
            case "space":
                pass
            case "rule" if not open_groups:
                rule = rules[lexeme.removesuffix("::=").strip()] = Rule()
                last_item = None
            case "name" | "string" | "characters" | "token" as kind:
                readers = {"name": Reference, "string": _string, "characters": _characters, "token": read_token}
                last_item = len(pieces)
                pieces.append(readers[kind](lexeme))  # type: ignore[operator]
                rule.has_tokens |= kind == "token"
            case "repeat" if last_item is not None:
                _repeat(pieces, last_item, "".join(lexeme.split()))
            case "mark" if lexeme != ")" or open_groups:
                if lexeme != "(" and last_item is None:
                    pieces.append(NOTHING)
                if lexeme == "(":
                    open_groups.append(len(pieces))
                last_item = open_groups.pop() if lexeme == ")" else None
                pieces.append(lexeme)
            case _:
                raise _unexpected(text, position)
        position = found.end()
    if open_groups:
        raise ValueError("the last rule lacks a ')'")
    return rules


def _unexpected(text: str, position: int) -> ValueError:
    line = text.count("\n", 0, position) + 1
    return ValueError(f"line {line} of the GBNF has {text[position : position + 20]!r} where it does not fit")


def _repeat(pieces: list[str], start: int, count: str) -> None:
    if re.fullmatch(r"\{0+(,0+)?\}", count):  # llguidance takes no upper bound of 0
        pieces[start:] = [NOTHING]
    else:
        pieces[start:] = ["(", *pieces[start:], count, ")"]  # grouped, since another repetition may follow


def _character(spelling: str) -> str:
    if len(spelling) == 1:
        return spelling
    if len(spelling) > 2:
        return chr(int(spelling[2:], 16))
    if spelling[1] not in ESCAPES:
        raise ValueError(f"GBNF has no escape {spelling}")
    return ESCAPES[spelling[1]]


def _string(lexeme: str) -> str:
    return quoted("".join(map(_character, re.findall(CHARACTER, lexeme[1:-1], re.DOTALL))))


def _characters(lexeme: str) -> str:
    """Each character is written as its number, since a regex gives meanings to some that GBNF does not."""
    if lexeme in (".", "[^]"):
        return "/(?s:.)/"
    negation, members = "^" * lexeme.startswith("[^"), lexeme[1:-1].removeprefix("^")
    spans = re.findall(f"({CHARACTER})(?:-({CHARACTER}))?", members, re.DOTALL)
    numbered = ("-".join(rf"\x{{{ord(_character(end)):x}}}" for end in span if end) for span in spans)
    return f"/[{negation}{''.join(numbered)}]/"


def _token(lexeme: str, encode: Callable[[str], list[int]], end_tokens: Collection[int]) -> str:
    spelling = lexeme.removeprefix("!")
    if re.fullmatch(r"<\[[\d\s,-]+\]>", spelling):
        ids = "".join(spelling[2:-2].split())
    elif len(tokens := encode(spelling)) == 1:
        ids = str(tokens[0])
    else:
        raise ValueError(f"{spelling} is not one token of this model; write it as a string, in quotes")
    if lexeme.startswith("!"):  # an end token in its place would cut the sentence short
        return f"<[^{ids},{','.join(map(str, end_tokens))}]>"
    return f"<[{ids}]>"


def _regular_rules(rules: dict[str, Rule]) -> set[str]:
    """Those that lead to no recursion and no token. Each can be one regex, whose masks are far quicker to build."""
    unsettled = {name: rule.references for name, rule in rules.items() if not rule.has_tokens}
    users = defaultdict(list)
    for name, references in unsettled.items():
        for reference in references:
            users[reference].append(name)
    regular = [name for name, references in unsettled.items() if not references]
    for name in regular:  # the list grows as it is read
        for user in users[name]:
            unsettled[user].remove(name)
            if not unsettled[user]:
                regular.append(user)
    return set(regular)
