"""What callers may send. The types are checked here; `SamplingParams` checks the ranges."""

import json
import reprlib
from typing import Annotated, Any, Literal, NoReturn, Self

from pydantic import BaseModel, ConfigDict, Field, SkipValidation, ValidationError, model_validator

from pallasite.nesting import MAX_NESTING, is_too_deep
from pallasite.protocol.errors import ApiError
from pallasite.protocol.unknown_fields import check_unknown_fields
from pallasite.runtime.config.sampling_params import MAX_BIASES, MAX_LOGPROBS

MAX_N = 128
DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's

Strict = Annotated[bool, Field(description="Refuse a schema with a keyword that cannot be enforced.")]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


def read_json(data: bytes | str) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a JSON number")

    try:
        return json.loads(data, parse_constant=refuse)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None


class Fields(BaseModel):
    """A null is as good as no field. An unknown field is refused by name, or warned of if it is false or empty."""

    model_config = ConfigDict(strict=True, json_schema_extra={"additionalProperties": False})

    @classmethod
    def read(cls, body: Any) -> Self:
        if is_too_deep(body):
            raise _too_deep()
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            raise _explained(max(error.errors(), key=lambda problem: len(problem["loc"]))) from None

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        known = {field.alias or name for name, field in cls.model_fields.items()}
        check_unknown_fields({name: value for name, value in fields.items() if name not in known})
        return {name: value for name, value in fields.items() if value is not None}


class JsonSchema(Fields):
    schema_: dict[str, Any] = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: Strict = False


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Fields):
    json_: SkipValidation[dict[str, Any] | str | None] = Field(None, alias="json")
    regex: str | None = None
    choice: SkipValidation[list[str] | None] = None
    grammar: str | None = None
    strict: Strict = False


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Sampling(Fields):
    """The fields that `SamplingParams` has under the same name, with the same meaning."""

    n: int = Field(1, ge=1, le=MAX_N)
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: SkipValidation[str | list[str] | None] = None
    stop_token_ids: SkipValidation[list[int] | None] = None
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    bad_words: SkipValidation[list[str] | None] = None
    allowed_token_ids: SkipValidation[list[int] | None] = None
    truncate_prompt_tokens: int | None = None


class GenerationBody(Sampling):
    model: str | None = None
    max_tokens: int | None = None
    logit_bias: SkipValidation[dict[str, float] | None] = Field(None, json_schema_extra={"maxProperties": MAX_BIASES})
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = Field(None, description="A label, with no effect on the answer.")


class CompletionBody(GenerationBody):
    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    max_tokens: int = DEFAULT_COMPLETION_TOKENS
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: int | None = Field(None, description="Only the same as n.")


class TextPart(Fields):
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _only_text(cls, part: Any) -> Any:
        if isinstance(part, dict) and part.get("type", "text") != "text":
            kind = reprlib.repr(part["type"])
            raise ApiError(f"Pallasite does not support content of the type {kind}; send only text", param="messages")
        return part


# The SDKs and proxies add fields to the messages that they return, and clients send those back as they are.
Echoed = Annotated[Any, Field(exclude=True, description="Accepted and not used.")]


class CalledFunction(Fields):
    name: str
    arguments: str | dict[str, Any] = ""
    parsed_arguments: Echoed = None


class ToolCall(Fields):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction
    index: Echoed = None


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)]
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = []
    tool_call_id: str | None = None
    reasoning: str = ""
    reasoning_content: str = ""
    parsed: Echoed = None
    provider_specific_fields: Echoed = None

    @model_validator(mode="before")
    @classmethod
    def _silence_is_empty(cls, message: Any) -> Any:
        may_be_silent = isinstance(message, dict) and message.get("role") in ("assistant", "tool")
        return message | {"content": ""} if may_be_silent and message.get("content") is None else message

    @model_validator(mode="after")
    def _only_the_assistant_calls(self) -> Self:
        if self.role != "assistant" and (self.tool_calls or self.reasoning or self.reasoning_content):
            problem = f"a message of the role {self.role!r} has tool_calls or reasoning"
            raise ApiError(f"{problem}; only the assistant's may", param="messages")
        return self

    def for_template(self) -> dict[str, Any]:
        empty = {name for name in ("tool_calls", "reasoning", "reasoning_content") if not getattr(self, name)}
        fields = self.model_dump(exclude_none=True, exclude=empty)
        return fields | {"role": "system" if self.role == "developer" else self.role}


Messages = Annotated[list[Message], Field(min_length=1, fail_fast=True)]


class Templating(Fields):
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    enable_thinking: bool | None = Field(None, description="Reaches the template, and separates the reasoning.")
    reasoning_effort: str | None = None
    include_reasoning: bool | None = Field(None, description="Separates the reasoning. False also leaves it out.")
    tools: SkipValidation[list[dict[str, Any]] | None] = None
    tool_choice: SkipValidation[str | dict[str, Any] | None] = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}


class ChatBody(GenerationBody, Templating):
    messages: Messages
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    thinking_token_budget: int | None = None
    # Clients send these unasked. With nothing stored, they change nothing.
    modalities: Annotated[list[Literal["text"]], Field(fail_fast=True)] | None = None
    service_tier: Literal["auto", "default"] | None = None
    metadata: dict[str, Any] | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None


class TokenizeBody(Templating):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool = True


class DetokenizeBody(Fields):
    model: str | None = None
    tokens: Annotated[list[int], Field(fail_fast=True)]


def _too_deep() -> ApiError:
    return ApiError(f"the body is nested more than {MAX_NESTING} deep; flatten it, with $ref in a schema")


def _explained(problem: Any) -> ApiError:
    if isinstance(cause := problem.get("ctx", {}).get("error"), ApiError):
        return cause
    path = [str(step) for step in problem["loc"] if step != "str" and "[" not in str(step)]  # not a union's branches
    param, wanted = ".".join(path) or None, problem["msg"].removeprefix("Input ")
    if problem["type"] == "missing":
        return ApiError(f"{param} is missing; add it", param=param)
    wanted = "should be a JSON object" if problem["type"] == "model_type" else wanted[0].lower() + wanted[1:]
    return ApiError(f"{param or 'the body'} is {reprlib.repr(problem['input'])}, but {wanted}", param=param)
