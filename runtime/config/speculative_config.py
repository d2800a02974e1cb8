"""The `speculative_config` option."""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

from pallasite.model.errors import OptionError
from pallasite.runtime.config.declared import TEXT, Rule, check_settings, one_of, setting, whole

DEFAULT_TOKENS = {"ngram": 10, "draft_model": 5}
MODEL = Rule(str, "a hub id or a folder", lambda value: isinstance(value, str | os.PathLike) and bool(os.fspath(value)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    method: str | None = setting(None, one_of(*DEFAULT_TOKENS), "Where drafts come from.")
    model: str | None = setting(None, MODEL, "The draft model.")
    revision: str | None = setting(None, TEXT, "The draft model's revision.")
    quantization: str | None = setting(
        None, one_of("int8", "int4", "fp8", "nvfp4", "mxfp4"), "The draft model's weights."
    )
    num_speculative_tokens: int | None = setting(None, whole(1, 32), "The longest draft.")

    def __post_init__(self) -> None:
        check_settings(self, OptionError)
        if (self.method == "ngram") == bool(self.model) or (not self.model and (self.quantization or self.revision)):
            raise OptionError('speculative_config is either {"method": "ngram"} or {"model": ID, "quantization": ...}')

    @property
    def most_tokens(self) -> int:
        return self.num_speculative_tokens or DEFAULT_TOKENS["draft_model" if self.model else "ngram"]

    @classmethod
    def read(cls, given: Mapping[str, Any] | str) -> "SpeculativeConfig":
        try:
            values = dict(json.loads(given) if isinstance(given, str) else given)
        except (ValueError, TypeError):
            raise OptionError(
                f'speculative_config is {given!r}, not a JSON object like {{"method": "ngram"}}'
            ) from None
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := [key for key in values if key not in known]:
            raise OptionError(f"speculative_config has no key {unknown[0]!r}; it takes {', '.join(known)}")
        return cls(**values)
