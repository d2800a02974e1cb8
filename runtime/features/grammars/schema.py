"""A JSON schema as llguidance's Lark, loosened where a grammar cannot enforce it."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import urldefrag, urljoin

from llguidance import LLMatcher

from pallasite.runtime.features.grammars.matcher import BYTES, new_matcher

JSON_LAYOUT = {
    "whitespace_flexible": False,  # or a model could fill its whole budget with it
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
    # Otherwise only control characters have escapes, and a model that has begun to escape "é" must write one of those.
    "json_allow_general_unicode_escapes": True,
}
# The keywords under which llguidance reads schemas: one or a list of them, or a map from names to them.
HOLD_SCHEMAS = "items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"
MAP_SCHEMAS = "properties", "patternProperties", "$defs", "definitions"
PROPERTY_COUNTS = ["minProperties", "maxProperties"]  # llguidance has one warning for both
ALWAYS_MET: dict[str, list[Any]] = {"uniqueItems": [False], "propertyNames": [True, {}, {"type": "string"}]}
LARK_OF_SCHEMA = "start: %json "


def as_lark(schema_text: str, lenient: bool = False) -> str:
    overrides: Any = JSON_LAYOUT | ({"lenient": True} if lenient else {})
    described = LLMatcher.grammar_from_json_schema(schema_text, overrides=overrides)
    return LARK_OF_SCHEMA + json.dumps(json.loads(described)["grammars"][0]["json_schema"])


def schema_of_lark(lark: str) -> dict[str, Any]:
    """What `as_lark` or `loosen` made of a schema, with llguidance's options in it."""
    return json.loads(lark.removeprefix(LARK_OF_SCHEMA))


def loosen(schema_text: str) -> tuple[str, set[str]]:
    """Lark that allows all that the schema does, and the keywords that it does not enforce."""
    root = json.loads(schema_text)
    schemas = list(_subschemas(root))
    base = _identifier(root)
    documents = {urldefrag(urljoin(base, _identifier(schema))).url for schema in schemas}
    unenforced = set()
    for schema in schemas:
        _drop_what_asks_nothing(schema)
        unenforced |= _drop_hard_patterns(schema) | _drop_hard_counts(schema)
        reference = schema.get("$ref")
        if isinstance(reference, str) and urldefrag(urljoin(base, reference)).url not in documents:
            del schema["$ref"]  # other documents are never fetched
            unenforced.add("$ref")
    lark = as_lark(json.dumps(root), lenient=True)
    messages = new_matcher(BYTES, lark).get_grammar_warnings()
    warned_of = {keyword for message in messages for keyword in _keywords_in(message)}
    absent = {keyword for keyword in PROPERTY_COUNTS if not any(keyword in schema for schema in schemas)}
    return lark, unenforced | (warned_of - absent)


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """The schema and all within it. A property's name or a constant is never taken for a keyword."""
    pending = [schema]
    while pending:
        schema = pending.pop()
        if isinstance(schema, list):
            pending += schema
        elif isinstance(schema, dict):
            yield schema
            pending += [schema[keyword] for keyword in HOLD_SCHEMAS if keyword in schema]
            pending += [list(schema[key].values()) for key in MAP_SCHEMAS if isinstance(schema.get(key), dict)]


def _identifier(schema: Any) -> str:
    identifier = schema.get("$id", schema.get("id")) if isinstance(schema, dict) else None
    return identifier if isinstance(identifier, str) else ""


def _drop_what_asks_nothing(schema: dict[str, Any]) -> None:
    for keyword, values in ALWAYS_MET.items():
        if schema.get(keyword) in values:
            del schema[keyword]
    # llguidance knows each draft by one spelling, and takes the newest where none is named.
    if draft := re.search("draft-0[467]", str(schema.pop("$schema", ""))):
        schema["$schema"] = f"http://json-schema.org/{draft[0]}/schema#"


def _drop_hard_patterns(schema: dict[str, Any]) -> set[str]:
    """Those that look around or refer back, and patterns of property names that overlap."""
    dropped = set()
    if isinstance(schema.get("pattern"), str) and not _compiles({"pattern": schema["pattern"]}):
        del schema["pattern"]
        dropped.add("pattern")
    patterns = schema.get("patternProperties")
    if isinstance(patterns, dict) and not _compiles({"patternProperties": dict.fromkeys(patterns, True)}):
        del schema["patternProperties"]
        dropped.add("patternProperties")
        if schema.get("additionalProperties", True) is not True:  # it would now govern the names that matched, too
            schema["additionalProperties"] = {"anyOf": [schema["additionalProperties"], *patterns.values()]}
    return dropped


def _drop_hard_counts(schema: dict[str, Any]) -> set[str]:
    """Counts of optional properties. Left to itself, llguidance would apply them to the additional ones alone."""
    counts = {keyword: schema[keyword] for keyword in PROPERTY_COUNTS if keyword in schema}
    if not counts or not isinstance(schema.get("properties"), dict):
        return set()
    outline = {
        "type": "object",
        "properties": dict.fromkeys(schema["properties"], True),
        "required": schema.get("required", []),
        "additionalProperties": schema.get("additionalProperties") is not False,
    }
    if _compiles(outline | counts):
        return set()
    for keyword in counts:
        del schema[keyword]
    return set(counts)


def _compiles(schema: dict[str, Any]) -> bool:
    return not new_matcher(BYTES, as_lark(json.dumps(schema))).is_error()


def _keywords_in(warning: str) -> list[str]:
    """The keywords that one of llguidance's warnings is about."""
    if warning.startswith("Unknown format"):  # an annotation, as the specification has it
        return []
    if warning.startswith("Unimplemented keys"):
        return re.findall(r'"([$\w]+)"', warning)
    if "min/maxProperties" in warning:
        return PROPERTY_COUNTS
    return ["oneOf" if "oneOf" in warning else warning[:100]]
