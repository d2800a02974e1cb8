"""The shape that an output must have."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from pallasite.model.errors import RequestError
from pallasite.runtime.config.declared import SWITCH, TEXT, Rule, check_settings, setting

MAX_GRAMMAR_LENGTH = 200_000
SCHEMA = Rule(
    str,
    "a JSON schema, as a dict or a string, or a pydantic class",
    lambda value: isinstance(value, str | Mapping) or hasattr(value, "model_json_schema"),
)
CHOICES = Rule(
    list[str],
    "a list of one or more strings, none empty",
    lambda value: isinstance(value, list | tuple) and bool(value) and all(isinstance(v, str) and v for v in value),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Give exactly one of `json`, `regex`, `choice` and `grammar`."""

    json: Any = setting(None, SCHEMA, "JSON that follows this schema.")
    regex: str | None = setting(None, TEXT, "Text that matches this regular expression.")
    choice: Sequence[str] | None = setting(None, CHOICES, "One of these texts.")
    grammar: str | None = setting(None, TEXT, "Text in this Lark or GBNF grammar.")
    strict: bool = setting(False, SWITCH, "Refuse a schema with a keyword that cannot be enforced, instead of warning.")

    def __post_init__(self) -> None:
        check_settings(self, RequestError)
        if sum(value is not None for value in (self.json, self.regex, self.choice, self.grammar)) != 1:
            raise RequestError(
                "StructuredOutputsParams takes exactly one of json, regex, choice and grammar",
                param="structured_outputs",
            )
        source = (
            self.schema_text() if self.json is not None else self.regex or self.grammar or "".join(self.choice or ())
        )
        if len(source) > MAX_GRAMMAR_LENGTH:
            raise RequestError(
                f"structured_outputs has {len(source):,} characters; keep it to {MAX_GRAMMAR_LENGTH:,}",
                param="structured_outputs",
            )

    def schema_text(self) -> str:
        try:
            schema = self.json.model_json_schema() if hasattr(self.json, "model_json_schema") else self.json
            return schema if isinstance(schema, str) else json.dumps(dict(schema), allow_nan=False)
        except (TypeError, ValueError, RuntimeError) as error:
            raise RequestError(
                f"the schema in structured_outputs is not plain JSON: {error}", param="structured_outputs"
            ) from None
