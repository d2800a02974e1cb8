"""What callers may send to /v1/responses."""

import reprlib
from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation, field_validator, model_validator

from pallasite.protocol.bodies import Echoed, Fields, Sampling, Strict, StructuredOutputs, TopLogprobs
from pallasite.protocol.errors import ApiError

NOTHING_STORED = "Pallasite stores no responses"
SEND_ALL = "send the whole conversation as input, with the earlier output items"
# With what to do instead.
NEEDS_STORED_STATE = {
    "previous_response_id": SEND_ALL,
    "conversation": SEND_ALL,
    "prompt": "send the prompt's text as instructions or input",
    "background": "wait for the answer, or stream it",
}
ITEM_TYPES = "message", "reasoning", "function_call", "function_call_output"
TEXT_TYPES = "input_text", "output_text", "reasoning_text", "summary_text"


class TextPart(Fields):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str
    annotations: Echoed = None
    logprobs: Echoed = None
    parsed: Echoed = None

    @model_validator(mode="before")
    @classmethod
    def _only_text(cls, part: Any) -> Any:
        match part:
            case {"type": "refusal", "refusal": text}:
                return {"type": "output_text", "text": text}
            case {"type": kind} if kind not in TEXT_TYPES:
                problem = f"Pallasite does not support content of the type {reprlib.repr(kind)}"
                raise ApiError(f"{problem}; send only input_text and output_text", param="input")
        return part


TextParts = Annotated[list[TextPart], Field(fail_fast=True)]


class Item(Fields):
    id: Echoed = None
    status: Echoed = None
    provider_data: Echoed = None


class MessageItem(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | TextParts
    phase: Echoed = None


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: TextParts = Field(default_factory=list)
    summary: TextParts = Field(default_factory=list)
    encrypted_content: Echoed = None


class FunctionCallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Echoed = None


class FunctionOutputItem(Item):
    type: Literal["function_call_output"]
    call_id: str
    output: str | TextParts
    name: Echoed = None


InputItem = Annotated[MessageItem | ReasoningItem | FunctionCallItem | FunctionOutputItem, Field(discriminator="type")]


class FunctionTool(Fields):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _only_flat_functions(cls, tool: Any) -> Any:
        match tool:
            case {"type": "function", "function": dict()}:
                message = "in Responses, a tool has its name and parameters beside its type; move them out of function"
                raise ApiError(message, param="tools")
            case {"type": kind} if kind != "function":
                message = f"Pallasite does not support tools of the type {reprlib.repr(kind)}; offer only functions"
                raise ApiError(message, param="tools")
        return tool


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: Strict | None = None


class TextOptions(Fields):
    format: TextFormat = TextFormat()
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(Fields):
    effort: str | None = None
    summary: Literal["auto", "concise", "detailed"] | None = Field(
        default=None, description="The whole reasoning is returned."
    )


class ChatFields(Sampling):
    """The fields that a chat has under the same name, with the same meaning."""

    model: str | None = None
    n: int = Field(1, ge=1, le=1)
    stream: bool = False
    parallel_tool_calls: bool = True
    logit_bias: SkipValidation[dict[str, float] | None] = None
    structured_outputs: StructuredOutputs | None = None
    enable_thinking: bool | None = None
    thinking_token_budget: int | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)


class ResponsesBody(ChatFields):
    input: str | Annotated[list[InputItem], Field(min_length=1, fail_fast=True)]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    tools: Annotated[list[FunctionTool], Field(fail_fast=True)] = Field(default_factory=list)
    tool_choice: SkipValidation[str | dict[str, Any]] = "auto"
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Annotated[list[str], Field(fail_fast=True)] = Field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    truncation: Literal["disabled"] = "disabled"
    # Clients send these unasked. With nothing stored, they change nothing.
    store: bool = Field(False, description="Accepted; the response says that it was not stored.")
    stream_options: Fields | None = None
    metadata: dict[str, str] = Field(default_factory=dict)
    service_tier: Literal["auto", "default"] | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None
    user: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _stateless(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        for name, way_out in NEEDS_STORED_STATE.items():
            if body.get(name):
                raise ApiError(f"{NOTHING_STORED}, so it does not support {name}; {way_out}", param=name)
        if body.get("messages"):
            raise ApiError("/v1/responses takes input, not messages; rename it", param="messages")
        return {name: value for name, value in body.items() if name not in NEEDS_STORED_STATE}

    @field_validator("input", mode="before")
    @classmethod
    def _typed_items(cls, items: Any) -> Any:
        return [_typed(item) for item in items] if isinstance(items, list) else items


def _typed(item: Any) -> dict[str, Any]:
    """A message and a reference to a stored item may each leave out their type."""
    if not isinstance(item, dict):
        example = "{'role': 'user', 'content': 'text'}"
        raise ApiError(f"an item of input looks like {example}, not {reprlib.repr(item)}", param="input")
    kind = item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message")
    if kind == "item_reference":
        raise ApiError(f"{NOTHING_STORED}, so it does not support item_reference; send the item itself", param="input")
    if kind not in ITEM_TYPES:
        problem = f"Pallasite does not support items of the type {reprlib.repr(kind)}"
        raise ApiError(f"{problem}; send only {', '.join(ITEM_TYPES)}", param="input")
    return item | {"type": kind}
