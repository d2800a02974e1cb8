"""The grammar of a tool's arguments, from its JSON schema. llguidance does the parts that are written as JSON."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from pallasite.runtime.text.replies.formats import (
    Arguments,
    JsonArguments,
    PairTags,
    PythonArguments,
    QuotedArguments,
    TaggedArguments,
)
from pallasite.runtime.text.replies.lark_rules import LarkRules
from pallasite.runtime.text.replies.values import JSON_TYPES, constants_of, referenced
from pallasite.runtime.text.replies.writer import write_quoted

Schema = dict[str, Any]

ALL_TYPES = "string", "number", "boolean", "null", "array", "object"
PYTHON_WORDS = {"boolean": '"True" | "False"', "null": '"None"'}
ANY_KEY = "/[A-Za-z_][A-Za-z0-9_]*/"
DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
STRING_FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+",
    "ipv4": rf"{OCTET}(\.{OCTET}){{3}}",
}
# Only JSON's grammar follows these.
OBJECT_KEYWORDS = "patternProperties", "minProperties", "maxProperties"
ARRAY_KEYWORDS = ("additionalItems",)
MAX_CHAINED_REFERENCES = 32


class Member(NamedTuple):
    expression: str
    is_required: bool


class ArgumentGrammar:
    def __init__(self, rules: LarkRules, schema: Schema) -> None:
        """`schema` is one that llguidance compiles, with its options under `x-guidance`."""
        self.unenforced_keywords: set[str] = set()
        self._rules = rules
        self._options = schema.get("x-guidance", {})
        self._root = {keyword: value for keyword, value in schema.items() if keyword != "x-guidance"}
        self._rules_of_schemas: dict[str, str] = {}

    def expression(self, syntax: Arguments) -> str:
        match syntax:
            case JsonArguments():
                return self._rules.rule("%json " + json.dumps(self._root | {"x-guidance": self._options}))
            case TaggedArguments():
                return self._top_level(lambda key, value: self._tagged(syntax, key, value), separator="")
            case PythonArguments():
                return self._top_level(self._keyword, separator=", ")
            case QuotedArguments(quote):
                return self._quoted_value(self._root, quote)

    def _top_level(self, member: Callable[[str | None, Any], str], separator: str) -> str:
        objects = [option for option in self._alternatives(self._root) if option["type"] == "object"]
        return self._rules.rule(*[self._members(option, member, separator) for option in objects])

    def _members(
        self, schema: Schema, member: Callable[[str | None, Any], str], separator: str, sort: bool = False
    ) -> str:
        """An object's properties in order, each optional one or not. Other keys only if it lists none."""
        self.unenforced_keywords.update(schema.keys() & OBJECT_KEYWORDS)
        rules, comma, others = self._rules, self._rules.literal(separator), schema.get("additionalProperties", True)
        required = schema.get("required", [])
        properties = dict.fromkeys(required, others) | schema.get("properties", {})
        keys = list(dict.fromkeys([*schema.get("properties", {}), *required]))
        if not keys and others is not False:
            pair = rules.rule(member(None, others))
            return f"({pair} ({comma} {pair})*)?"
        members = [
            Member(rules.rule(member(key, properties[key])), key in required)
            for key in (sorted(keys, key=str.lower) if sort else keys)
            if properties[key] is not False
        ]
        as_first = after_another = ""  # the members from this one on, if none came before them, and if one did
        for expression, is_required in reversed(members):
            present = f"{expression} {after_another}"
            as_first = rules.rule(present) if is_required else rules.rule(present, as_first)
            after_another = rules.rule(f"({comma} {expression}){'' if is_required else '?'} {after_another}")
        return as_first

    def _key(self, before: str, key: str | None, after: str) -> str:
        if key is None:
            return f"{self._rules.literal(before)} {ANY_KEY} {self._rules.literal(after)}"
        return self._rules.literal(before + key + after)

    def _tagged(self, syntax: TaggedArguments, key: str | None, schema: Any) -> str:
        alternatives = []
        for option in self._alternatives(schema):
            is_string = option["type"] == "string"
            tags = PairTags.of(syntax.string_pair if is_string and syntax.string_pair else syntax.pair)
            if is_string:
                value = self._raw_string(option, tags.after_value)
            else:
                value = f"{self._json_or_python_word(option)} {self._rules.literal(tags.after_value)}"
            alternatives.append(f"{self._key(tags.before_key, key, tags.before_value)} {value}")
        return self._rules.rule(*alternatives)

    def _keyword(self, key: str | None, schema: Any) -> str:
        values = map(self._json_or_python_word, self._alternatives(schema))
        return f"{self._key('', key, '=')} {self._rules.rule(*values)}"

    def _quoted_value(self, schema: Any, quote: str) -> str:
        """Each distinct schema gets one rule, so one that contains itself has an end."""
        text = json.dumps(schema)
        if text not in self._rules_of_schemas:
            self._rules_of_schemas[text] = name = self._rules.reserve()
            options = [self._quoted_option(option, quote) for option in self._alternatives(schema)]
            self._rules.define(name, self._rules.rule(*options))
        return self._rules_of_schemas[text]

    def _quoted_option(self, schema: Schema, quote: str) -> str:
        def member(key: str | None, value: Any) -> str:
            return f"{self._key('', key, ':')} {self._quoted_value(value, quote)}"

        if constants := constants_of(schema):
            return self._rules.rule(*[self._rules.literal(write_quoted(each, quote)) for each in constants])
        match schema["type"]:
            case "string":
                return f"{self._rules.literal(quote)} {self._raw_string(schema, quote)}"
            case "object":
                return f'"{{" {self._members(schema, member, separator=",", sort=True)} "}}"'
            case "array":
                return f'"[" {self._quoted_items(schema, quote)} "]"'
        return self._json_or_python_word(schema)

    def _quoted_items(self, schema: Schema, quote: str) -> str:
        self.unenforced_keywords.update(schema.keys() & ARRAY_KEYWORDS)
        items, least, most = schema.get("items", True), schema.get("minItems", 0), schema.get("maxItems")
        if first_items := schema.get("prefixItems") or (items if isinstance(items, list) else None):
            if least > len(first_items):
                self.unenforced_keywords.add("minItems")
            return ' "," '.join(self._quoted_value(item, quote) for item in first_items[:most])
        if most == 0 or items is False:
            return ""
        item = self._quoted_value(items, quote)
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f"({item} {more}){'' if least else '?'}"

    def _raw_string(self, schema: Schema, ending: str) -> str:
        """A string without quotes or escapes, and what ends it."""
        if constants := constants_of(schema):
            return self._rules.rule(*[self._rules.literal(constant + ending) for constant in constants])
        conditions = []
        if schema.keys() & {"minLength", "maxLength"}:
            conditions.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
        if schema.get("format") in STRING_FORMATS:
            conditions.append(f"/{STRING_FORMATS[schema['format']]}/")
        elif schema.get("format") in ("duration", "hostname", "ipv6", "uri"):
            self.unenforced_keywords.add("format")
        if "pattern" in schema:
            if regex := _whole_text_regex(schema["pattern"]):
                conditions.append(regex)
            else:
                self.unenforced_keywords.add("pattern")
        return self._rules.text_until(ending, *conditions)

    def _json_or_python_word(self, schema: Schema) -> str:
        """Some templates print `True` and `None`, and a model that is denied those may choose another value."""
        text = json.dumps(schema)
        if '"$ref": "#' in text:
            whole = json.dumps(schema | {"$defs": {"root": self._root}})
            schema = json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        as_json = self._rules.rule("%json " + json.dumps(schema | {"x-guidance": self._options}))
        if schema["type"] in PYTHON_WORDS and not constants_of(schema):
            return self._rules.rule(as_json, PYTHON_WORDS[schema["type"]])
        return as_json

    def _alternatives(self, schema: Any, depth: int = 0) -> list[Schema]:
        """Schemas of one type each, without references or combinations at their top, that together allow the same."""
        if schema is False or depth > MAX_CHAINED_REFERENCES:
            return []
        schema = dict(schema) if isinstance(schema, dict) else {}
        if "$ref" in schema:
            if (target := referenced(schema, self._root)) is None:
                self.unenforced_keywords.add("$ref")
            del schema["$ref"]
            return self._alternatives(self._merged(target, schema), depth + 1)
        if parts := schema.pop("allOf", None):
            for part in parts:
                schema = self._merged(part, schema)
            return self._alternatives(schema, depth + 1)
        if branches := schema.pop("anyOf", None) or schema.pop("oneOf", None):
            merged = [self._merged(branch, schema) for branch in branches if branch is not False]
            return [option for each in merged for option in self._alternatives(each, depth + 1)]
        return _by_type(schema)

    def _merged(self, first: Any, second: Schema) -> Schema:
        first = first if isinstance(first, dict) else {}
        merged = second | first
        for keyword in first.keys() & second.keys():
            ours, theirs = first[keyword], second[keyword]
            if keyword == "required":
                merged[keyword] = [*theirs, *ours]
            elif keyword == "properties" and all(ours[key] == theirs[key] for key in ours.keys() & theirs.keys()):
                merged[keyword] = theirs | ours
            elif ours != theirs and keyword not in ("title", "description", "default", "examples", "type"):
                self.unenforced_keywords.add(keyword)
        return merged


def _by_type(schema: Schema) -> list[Schema]:
    named = schema.get("type", ALL_TYPES)
    types = [named] if isinstance(named, str) else named
    if not (constants := constants_of(schema)):
        return [schema | {"type": kind} for kind in types]
    rest = {keyword: value for keyword, value in schema.items() if keyword != "const"}
    allowed = {*types, "integer"} if "number" in types else set(types)
    kinds = dict.fromkeys(JSON_TYPES[type(constant)] for constant in constants)
    return [
        rest | {"type": kind, "enum": [each for each in constants if JSON_TYPES[type(each)] == kind]}
        for kind in kinds
        if kind in allowed
    ]


def _whole_text_regex(pattern: str) -> str | None:
    """A schema's pattern is searched for, but a terminal matches whole and has no anchors. None if one is inside."""
    pieces = re.findall(r"\\.|\[(?:\\.|[^\]\\])*\]|.", pattern, re.DOTALL)
    begins, ends = pieces[:1] == ["^"], pieces[-1:] == ["$"]
    pieces = pieces[begins : len(pieces) - ends]
    if "^" in pieces or "$" in pieces:
        return None
    ascii_classes = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", "/": r"\/", "\n": r"\n"}
    body = re.sub(r"\\.|[/\n]", lambda found: ascii_classes.get(found[0], found[0]), "".join(pieces))
    return f"/{'' if begins else '(?s:.*)'}(?:{body}){'' if ends else '(?s:.*)'}/"
