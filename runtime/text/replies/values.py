"""The value that a text stands for, by its spelling and by the tool's schema."""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn
from urllib.parse import unquote

from pallasite.runtime.text.replies.cursor import MismatchError

JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
JSON_WORDS = {"true": True, "false": False, "null": None}
UNREADABLE = ValueError, SyntaxError, TypeError, RecursionError, MemoryError


def json_value(text: str) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    try:
        return json.loads(text, strict=False, parse_constant=refuse)  # models put real newlines in strings
    except UNREADABLE:
        raise MismatchError from None


def literal_value(text: str) -> Any:
    """JSON, a Python literal, or a mixture: templates print values both ways, and the models have learned both."""
    try:
        return json_value(text)
    except MismatchError:
        pass
    # Python keeps the backslash of an unknown escape too, but warns of it.
    text = re.sub(
        r"\\(.)", lambda escape: escape[0] if escape[1] in "\n\\'\"abfnrtvxuUN0123" else "\\" + escape[0], text
    )
    try:
        value = ast.literal_eval(_JsonWords().visit(ast.parse(text.strip(), mode="eval")))
        return json.loads(json.dumps(value, allow_nan=False))
    except UNREADABLE:
        raise MismatchError from None


def untyped_value(text: str, schema: Any, root: Any) -> Any:
    """What the text spells, if the schema allows such a value. Otherwise the text, so "01310" stays a string."""
    types = types_of(schema, root)
    if types == {"string"} or any(text in constants_of(option) for option in options_of(schema, root)):
        return text
    try:
        value = json_value(text) if not types and text.strip() not in ("True", "False", "None") else literal_value(text)
    except MismatchError:
        return text
    kind = JSON_TYPES[type(value)]
    is_allowed = not types or kind in types or (kind == "integer" and "number" in types)
    return value if kind != "string" and (is_allowed or "string" not in types) else text


def types_of(schema: Any, root: Any) -> set[str]:
    """The JSON types that a schema names or implies. None, if it says nothing."""
    types: set[str] = set()
    for option in options_of(schema, root):
        named = option.get("type")
        types.update(each for each in (named if isinstance(named, list) else [named]) if isinstance(each, str))
        types.update(JSON_TYPES[type(constant)] for constant in constants_of(option))
    return types


def constants_of(schema: dict[str, Any]) -> list[Any]:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else []


def property_schema(schema: Any, key: str, root: Any) -> Any:
    options = list(options_of(schema, root))
    listed = [each["properties"] for each in options if isinstance(each.get("properties"), dict)]
    found = [properties[key] for properties in listed if key in properties]
    return {"anyOf": found or [option.get("additionalProperties") for option in options]}


def options_of(schema: Any, root: Any) -> Iterator[dict[str, Any]]:
    """The schema, and each that it refers to or combines. Nothing has checked that it is a valid one."""
    pending, seen = [schema], set()
    while pending:
        option = pending.pop()
        if not isinstance(option, dict) or id(option) in seen:
            continue
        seen.add(id(option))
        yield option
        pending.append(referenced(option, root))
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(option.get(keyword), list):
                pending += option[keyword]


def referenced(schema: dict[str, Any], root: Any) -> Any:
    """What its `$ref` points to within the root, or None."""
    reference = schema.get("$ref")
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target = root
    for step in reference.split("/")[1:]:
        children = {str(index): item for index, item in enumerate(target)} if isinstance(target, list) else target
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        target = children.get(key) if isinstance(children, dict) else None
    return target


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(JSON_WORDS[node.id]) if node.id in JSON_WORDS else node
