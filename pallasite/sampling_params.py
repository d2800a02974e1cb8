"""The names that scripts import from `vllm.sampling_params`."""

from collections.abc import Sequence
from typing import Any

from pallasite.runtime.config.sampling_params import BeamSearchParams, SamplingParams
from pallasite.runtime.config.structured_params import StructuredOutputsParams

__all__ = ["BeamSearchParams", "GuidedDecodingParams", "SamplingParams", "StructuredOutputsParams"]


def GuidedDecodingParams(
    json: Any = None,
    regex: str | None = None,
    choice: Sequence[str] | None = None,
    grammar: str | None = None,
    json_object: bool | None = None,
    backend: str | None = None,
) -> StructuredOutputsParams:
    """The older name of `StructuredOutputsParams`. There is one backend, so that keyword is needless."""
    schema = {"type": "object"} if json_object and json is None else json
    return StructuredOutputsParams(json=schema, regex=regex, choice=choice, grammar=grammar)
