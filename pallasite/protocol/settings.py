"""From a checked body to the engine's prompts and sampling settings."""

import reprlib
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from pallasite.protocol.bodies import ChatBody, CompletionBody, GenerationBody, Message, Sampling, Templating
from pallasite.protocol.errors import ApiError
from pallasite.runtime.config.sampling_params import SamplingParams
from pallasite.runtime.config.structured_params import StructuredOutputsParams
from pallasite.runtime.requests.prompts import Prompt, PromptReader
from pallasite.runtime.text.replies.model_replies import ReplyOptions

MAX_CHOICES = 1024  # prompts times n

if TYPE_CHECKING:
    from pallasite.model.adapters.fitted import FittedAdapter

NamedAdapters = Mapping[str, "FittedAdapter"]
NO_ADAPTERS: NamedAdapters = MappingProxyType({})


def model_name(asked: str | None, served: Sequence[str] | None) -> str:
    if served and asked and asked not in served:
        message = f"the model {reprlib.repr(asked)} is not served here; ask for {' or '.join(served)}"
        raise ApiError(message, 404, "model", "model_not_found")
    return asked or (served[0] if served else "")


def listed_prompts(given: Any, field: str) -> list[Any]:
    """From OpenAI's four forms to a list of strings, or of lists."""
    is_one = isinstance(given, str) or (isinstance(given, list) and given and type(given[0]) is int)
    prompts = [given] if is_one else given
    if not isinstance(prompts, list) or set(map(type, prompts)) not in ({str}, {list}):
        forms = "a string, a list of token ids, or a list of either"
        raise ApiError(f"{field} is {reprlib.repr(given)}, but must be {forms}", param=field)
    return prompts


def completion_prompts(reader: PromptReader, body: CompletionBody) -> list[Prompt]:
    prompts = listed_prompts(body.prompt, "prompt")
    if len(prompts) * body.n > MAX_CHOICES:
        counts = f"there are {len(prompts):,} prompts and n is {body.n}"
        raise ApiError(f"{counts}, but one call gives at most {MAX_CHOICES:,} choices; split it", param="prompt")
    if isinstance(prompts[0], list):
        return [{"prompt_token_ids": token_ids} for token_ids in prompts]
    if body.add_special_tokens:
        return prompts
    must_fit = body.truncate_prompt_tokens is None
    return [{"prompt": text, "prompt_token_ids": reader.encode(text, "a prompt", False, must_fit)} for text in prompts]


def chat_prompt(reader: PromptReader, messages: list[Message], body: Templating, must_fit: bool = True) -> Prompt:
    variables = dict(body.chat_template_kwargs)
    if body.continue_final_message:
        variables["continue_final_message"] = True
    if any(message.tool_calls or message.role == "tool" for message in messages):
        reader.replies.tool_format(param="messages")  # a template without tools would drop them in silence
    reply = ReplyOptions(
        tools=body.tools,
        tool_choice=body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning_effort,
        enable_thinking=body.enable_thinking,
        separate_reasoning=body.include_reasoning is not None,
    )
    conversation = [message.for_template() for message in messages]
    return reader.chat(conversation, body.add_generation_prompt, variables, must_fit, reply)


def completion_params(body: CompletionBody) -> SamplingParams:
    if body.best_of not in (None, body.n):
        raise ApiError("Pallasite does not support a best_of other than n; leave it out", param="best_of")
    prompt_logprobs = body.logprobs if body.echo else None
    return _params(body, max_tokens=body.max_tokens, logprobs=body.logprobs, prompt_logprobs=prompt_logprobs)


def chat_params(body: ChatBody) -> SamplingParams:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs; set that to true", param="top_logprobs")
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    logprobs = body.top_logprobs if body.logprobs else None
    return _params(body, max_tokens=max_tokens, logprobs=logprobs, thinking_token_budget=body.thinking_token_budget)


def _params(body: GenerationBody, **own: Any) -> SamplingParams:
    shared = {name: value for name in Sampling.model_fields if (value := getattr(body, name)) is not None}
    return SamplingParams(**shared, **own, logit_bias=_biases(body.logit_bias), structured_outputs=_structure(body))


def _biases(biases: Any) -> Any:
    """JSON's keys are strings. What is not a token id stays as it is, for `SamplingParams` to refuse."""
    if not isinstance(biases, dict):
        return biases
    return {int(key) if str(key).isdecimal() and len(str(key)) < 12 else key: bias for key, bias in biases.items()}


def _structure(body: GenerationBody) -> StructuredOutputsParams | None:
    form, extra = body.response_format, body.structured_outputs
    if form is None or form.type == "text":
        return StructuredOutputsParams(**{name.rstrip("_"): value for name, value in extra}) if extra else None
    if extra:
        raise ApiError("response_format and structured_outputs both shape the output; give one of them")
    if form.type == "json_object":
        return StructuredOutputsParams(json={"type": "object"})
    if form.json_schema is None:
        raise ApiError("response_format.json_schema is missing; add it", param="response_format.json_schema")
    return StructuredOutputsParams(json=form.json_schema.schema_, strict=form.json_schema.strict)
