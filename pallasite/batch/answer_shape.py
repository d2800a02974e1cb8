"""The JSON schema or the choices that a job's answers must follow."""

import dataclasses
import json
import os
import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pallasite.model.errors import OptionError
from pallasite.runtime.config.sampling_params import SamplingParams
from pallasite.runtime.config.structured_params import StructuredOutputsParams
from pallasite.text_file import read_text

SCHEMA_KEYWORDS = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}


def shaped(sampling: SamplingParams, json_schema: Any, choices: Sequence[str] | None) -> SamplingParams:
    if json_schema is None and choices is None:
        return sampling
    if sampling.structured_outputs or (json_schema is not None and choices is not None):
        raise OptionError("an answer has one shape; give only one of json_schema, choices and structured_outputs")
    schema = None if json_schema is None else _read_schema(json_schema)
    return dataclasses.replace(sampling, structured_outputs=StructuredOutputsParams(json=schema, choice=choices))


def _read_schema(given: Any) -> Any:
    """From a pydantic class, a dict, JSON text, or the path of a file. White space then makes no other job."""
    schema, name = given, "json_schema"
    if isinstance(given, str | os.PathLike):
        is_text = isinstance(given, str) and given.lstrip().startswith("{")
        name = name if is_text else str(given)
        try:
            schema = json.loads(str(given) if is_text else read_text(Path(given)))
        except (ValueError, RecursionError) as error:
            if isinstance(error, OptionError):
                raise
            raise OptionError(f"{name} is not JSON ({error}); mend it") from None
    if hasattr(schema, "model_json_schema"):
        return schema
    match schema:
        case {"json_schema": {"schema": dict(inner)}} | {"schema": dict(inner), "name": str()}:
            schema = inner  # as it is written for OpenAI's response_format
    if not isinstance(schema, dict) or not schema.keys() & SCHEMA_KEYWORDS:  # an example would constrain nothing
        raise OptionError(
            f"{name} holds {reprlib.repr(schema)}, which is no JSON schema; write it like "
            '{"type": "object", "properties": {"label": {"type": "string"}}, "required": ["label"]}'
        )
    return schema


def is_whole_answer(shape: StructuredOutputsParams | None, text: str, finish_reason: str | None) -> bool:
    """False if `max_tokens` or a stop string ended the answer inside its schema or inside a choice."""
    if shape is None or (shape.json is None and shape.choice is None):
        return True
    if shape.choice is not None:
        if finish_reason == "length" and any(each != text and each.startswith(text) for each in shape.choice):
            return False
        return text in shape.choice
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return False
    return finish_reason != "length" or type(value) not in (int, float)  # 12 may be the beginning of 123


def answer_columns(shape: StructuredOutputsParams | None) -> dict[str, set[str]]:
    """The fields of the object that the schema describes, in its order, each with the JSON types that it declares."""
    if shape is None or shape.json is None:
        return {}
    try:
        root = json.loads(shape.schema_text())
    except (ValueError, RecursionError) as error:
        raise OptionError(f"the schema is not JSON ({error}); mend it") from None
    columns: dict[str, set[str]] = {}
    for schema in _alternatives(root, root):
        properties = schema.get("properties")
        for name, field in properties.items() if isinstance(properties, dict) else ():
            types = (each.get("type") for each in _alternatives(field, root))
            listed = (one for each in types for one in (each if isinstance(each, list) else [each]))
            columns.setdefault(name, set()).update(each for each in listed if isinstance(each, str))
    return columns


def _alternatives(schema: Any, root: Any) -> list[dict[str, Any]]:
    """The schema, and those that it refers to or combines."""
    found, followed = [schema] if isinstance(schema, dict) else [], set()
    for each in found:  # it grows meanwhile
        parts = [part for key in ("allOf", "anyOf", "oneOf") if isinstance(each.get(key), list) for part in each[key]]
        if isinstance(reference := each.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            parts.append(_referred_to(reference, root))
        found += [part for part in parts if isinstance(part, dict)]
    return found


def _referred_to(reference: str, root: Any) -> Any:
    for key in reference.split("/")[1:]:
        root = root.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root
