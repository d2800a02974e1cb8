"""Schemas that a grammar cannot enforce whole, and schemas that take too long to compile."""

import json
import pathlib
import warnings
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from pallasite import RequestError, SamplingParams, StructuredOutputsParams

BIT = {"enum": [0, 1]}
BITS = {"type": "array", "items": BIT, "maxItems": 2}
RECORD = {"type": "object", "properties": {"a": BIT, "b": BIT}, "additionalProperties": False}
WORD = {"type": "string", "maxLength": 2}


def values(llm, schema, **more):
    structure = StructuredOutputsParams(json=schema, **more)
    (result,) = llm.generate("a", SamplingParams(n=8, seed=0, max_tokens=120, structured_outputs=structure))
    return [json.loads(output.text) for output in result.outputs if output.finish_reason == "stop"]


@pytest.mark.parametrize(
    ("rest", "keyword", "value"),
    [
        (BITS, "uniqueItems", True),
        (BITS, "contains", {"const": 1}),
        (BIT, "not", {"const": 1}),
        (BIT, "oneOf", [{"minimum": 0}, {"maximum": 0}]),
        (BIT, "$ref", "other.json#/bit"),
        (RECORD, "propertyNames", {"maxLength": 1}),
        (RECORD, "dependentRequired", {"a": ["b"]}),
        (RECORD | {"properties": dict.fromkeys("abc", BIT)}, "minProperties", 2),
        (RECORD | {"additionalProperties": True, "const": {"a": 1}}, "patternProperties", {"^a": BIT, "b$": BIT}),
        (WORD, "pattern", "^(?!x)"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_keyword_that_cannot_be_enforced_warns_and_is_refused_under_strict(llm, rest, keyword, value):
    schema = {"$defs": {"inner": rest | {keyword: value}}, "$ref": "#/$defs/inner"}
    with pytest.warns(UserWarning) as caught:
        found = values(llm, schema)
    assert {str(warning.message).split()[2] for warning in caught} == {keyword}
    assert found and all(jsonschema.Draft202012Validator(rest).is_valid(each) for each in found)
    with pytest.raises(RequestError, match=keyword.lstrip("$")):
        values(llm, schema, strict=True)


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]


class Home(pydantic.BaseModel, extra="forbid"):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    folder: Annotated[pathlib.Path, pydantic.Field(json_schema_extra={"maxLength": 2})]


LIKE_KEYWORDS = {"not": BIT, "pattern": {"const": {"uniqueItems": False, "$ref": "x"}}, "format": BIT, "$schema": BIT}


@pytest.mark.parametrize(
    "schema",
    [
        Home.model_json_schema(),
        WORD | {"format": "uri-reference"},
        BITS | {"uniqueItems": False},
        BITS | {"$schema": "https://json-schema.org/draft-07/schema"},
        BITS | {"$defs": {"unused": {"not": {}, "pattern": "(?!x)"}}},
        RECORD | {"properties": LIKE_KEYWORDS, "required": list(LIKE_KEYWORDS), "format": "record"},
    ],
    ids=["pydantic", "format", "asks nothing", "draft", "unused", "named like keywords"],
)
def test_annotations_and_names_pass_in_silence_even_under_strict(llm, schema):
    with warnings.catch_warnings(action="error", category=UserWarning):
        found = values(llm, schema) + values(llm, schema, strict=True)
    assert found and all(jsonschema.Draft202012Validator(schema).is_valid(each) for each in found)


def test_a_known_format_is_still_enforced_beside_an_unknown_one(llm):
    formats = [{"type": "string", "format": "ipv4"}, WORD | {"format": "path"}]
    found = values(llm, {"type": "array", "prefixItems": formats, "items": False, "minItems": 2})
    assert found and all(jsonschema.FormatChecker().conforms(address, "ipv4") for address, _ in found)


WIDE = {"properties": {f"p{index}": {} for index in range(12_000)}}


@pytest.mark.parametrize(
    ("structure", "limit", "value", "message"),
    [
        ({"json": WIDE}, "MAX_COMPILE_SECONDS", 0.2, "over 0.2 s"),
        ({"grammar": f"start: <s> %json {json.dumps(WIDE)}"}, "MAX_COMPILE_SECONDS", 0.2, "over 0.2 s"),
        ({"json": WIDE}, "MAX_COMPILE_BYTES", 1 << 20, "over 1 MiB"),
    ],
    ids=["schema", "grammar", "memory"],
)
def test_compiling_stops_at_its_limits_and_the_next_schema_works(llm, monkeypatch, structure, limit, value, message):
    with monkeypatch.context() as patch, pytest.raises(RequestError, match=message):
        patch.setattr(f"pallasite.runtime.features.grammars.trials.{limit}", value)
        llm.generate("a", SamplingParams(structured_outputs=StructuredOutputsParams(**structure)))
    assert set(values(llm, {"const": message})) == {message}
