"""Lark's grammars, rewritten without what llguidance's dialect lacks: templates, priorities, overrides, escapes."""

import json
import re
from dataclasses import dataclass

MAX_EXPANDED_LENGTH = 1_000_000  # templates can call themselves without end

# What must not be mistaken for the grammar's structure.
OPAQUE = re.compile(
    r"""(?P<comment>(?://|\#)[^\n]*)
    | (?P<string>"(?:\\.|[^"\\\n])*+")
    | (?P<regex>/(?:\\.|[^/\\])++/)
    | (?P<token><[^<>\s]+>)
    | (?P<json>%(?!override|extend)\w+\s*(?=\{))
    | (?P<stray>["/\0])""",
    re.VERBOSE | re.DOTALL,
)
DEFINITION = re.compile(
    r"""(?:%(?P<directive>override|extend)\s+)? [?!]* (?P<name>[\w-]+) \s* (?:\{(?P<parameters>[\w\s,]+)\})?
    \s* (?:\.\s*[+-]?\d+)? \s* :(?!:) (?P<body>.*)""",
    re.VERBOSE,
)
NAME = r"(?<![\w\0-])[A-Za-z_][\w-]*+"
INNERMOST_CALL = re.compile(rf"({NAME})\s*\{{(?![\d\s,]*\}})([^{{}}]*)\}}")  # a{1,2} is a repetition


@dataclass
class Definition:
    parameters: list[str]
    body: str


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def to_llguidance(text: str) -> str:
    structure, literals = _set_literals_aside(text)
    structure = re.sub(r"\\[ \t\r]*\n", " ", structure)
    lines = [line.strip() for line in structure.split("\n") if line.strip()]
    definitions, others = _read_definitions("\n".join(lines).replace("\n|", " |").split("\n"))
    rules = [f"{name}: {body}" for name, body in _expand_templates(definitions).items()]
    return _restore("\n".join(others + rules), literals)


def without_tokens(text: str) -> str:
    """With token 0 for each token that it names, so that it compiles without the model's vocabulary."""
    structure, literals = _set_literals_aside(text)
    return _restore(structure, ["<[0]>" if literal.startswith("<") else literal for literal in literals])


def _set_literals_aside(text: str) -> tuple[str, list[str]]:
    """The text without comments and with a number between NULs for each literal, and the literals by number."""
    numbers: dict[str, int] = {}
    pieces, position = [], 0
    while found := OPAQUE.search(text, position):
        pieces.append(text[position : found.start()])
        literal, position = found[0], found.end()
        match found.lastgroup:
            case "comment":
                continue
            case "stray":
                raise ValueError(f"the literal at {text[found.start() :][:20]!r} does not end")
            case "string":
                literal = re.sub(r"\\U[0-9a-fA-F]{8}|\\.|[\0-\x1f\x7f]", _string_escape, literal)
            case "regex":
                literal = re.sub(r"\\.|\{,(?=\d+\})", _regex_spelling, literal)
            case "json":
                position = json.JSONDecoder().raw_decode(text, position)[1]
                literal = text[found.start() : position]
        pieces.append(f"\0{numbers.setdefault(literal, len(numbers))}\0")
    return "".join(pieces) + text[position:], list(numbers)


def _restore(structure: str, literals: list[str]) -> str:
    pieces = structure.split("\0")
    pieces[1::2] = [literals[int(number)] for number in pieces[1::2]]
    _check_length(sum(map(len, pieces)))
    return "".join(pieces)


def _string_escape(found: re.Match[str]) -> str:
    spelling = found[0]
    if len(spelling) > 2:
        return quoted(chr(int(spelling[2:], 16)))[1:-1]
    if len(spelling) == 2 and spelling[1] in '"\\/bfnrtux':
        return spelling
    return quoted(spelling)[1:-1]  # a control character, or an escape that Lark leaves as its two characters


def _regex_spelling(found: re.Match[str]) -> str:
    """From Python's to Rust's."""
    return {r"\Z": r"\z", "{,": "{0,"}.get(found[0], found[0])


def _read_definitions(statements: list[str]) -> tuple[dict[str, Definition], list[str]]:
    """Priorities, `?` and `!` only choose and shape a parse tree, so they are dropped. Other statements are kept."""
    definitions: dict[str, Definition] = {}
    imported: dict[str, str] = {}
    others = []
    for statement in statements:
        found = DEFINITION.fullmatch(statement)
        if statement.startswith("%import"):
            imported |= _read_import(statement)
        elif found is None:
            others.append(statement)
        else:
            name, body, directive = found["name"], found["body"], found["directive"]
            if directive and name in imported:
                alias = f"{name}_IMPORTED"
                imported[alias] = imported.pop(name)
                definitions[name] = Definition([], alias)
            if directive and name not in definitions:
                raise ValueError(f"%{directive} names {name!r}, which is not defined before it")
            if not directive and name in definitions:
                raise ValueError(f"{name!r} is defined twice; use %override or %extend")
            if directive == "extend":
                body = f"{definitions[name].body} | {body}"
            definitions[name] = Definition(re.findall(NAME, found["parameters"] or ""), body)
    return definitions, others + [f"%import {path} -> {name}" for name, path in imported.items()]


def _read_import(statement: str) -> dict[str, str]:
    """Each name that it brings in, with its path."""
    found = re.fullmatch(r"%import\s+common\s*(?:\.(\w+)(?:\s*->\s*([\w-]+))?|\(([\w\s,]+)\))", statement)
    if found is None:
        raise ValueError(f"{statement[:60]!r}: only common's terminals can be imported; paste the definitions in")
    name, alias, several = found.groups()
    if several:
        return {each: f"common.{each}" for each in re.findall(NAME, several)}
    return {alias or name: f"common.{name}"}


def _expand_templates(definitions: dict[str, Definition]) -> dict[str, str]:
    """Each rule's body, with a rule of its own for each different use of a template."""
    pending = [(name, each.body) for name, each in definitions.items() if not each.parameters]
    instances: dict[str, str] = {}  # from a use of a template to its rule's name
    length = 0

    def instantiate(call: re.Match[str]) -> str:
        nonlocal length
        name, arguments = call[1], [argument.strip() for argument in call[2].split(",")]
        template, use = definitions.get(name), f"{name}{arguments}"
        if template is None or len(template.parameters) != len(arguments):
            raise ValueError(f"there is no template {name!r} with {len(arguments)} parameters")
        if use not in instances:
            instances[use] = f"{name}__{len(instances)}"
            values = dict(zip(template.parameters, arguments, strict=True))
            length += len(template.body)
            _check_length(length + len(template.body) * max(map(len, arguments)))
            pending.append((instances[use], re.sub(NAME, lambda word: values.get(word[0], word[0]), template.body)))
        return instances[use]

    bodies = {}
    for name, body in pending:  # the list grows as it is read
        while INNERMOST_CALL.search(body):
            length += len(body)
            body = INNERMOST_CALL.sub(instantiate, body)
            _check_length(length)
        bodies[name] = body
    return bodies


def _check_length(length: int) -> None:
    if length > MAX_EXPANDED_LENGTH:
        raise ValueError(f"it expands to over {MAX_EXPANDED_LENGTH:,} characters; simplify its templates")
