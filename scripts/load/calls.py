"""The valid calls that the soak's clients draw."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

TEXT, CHAT, RESPONSES, EMBEDDINGS = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/embeddings"
LONGEST_PROMPT, LONGEST_OUTPUT = 320, 96  # a prompt's characters, since a tokenizer may have a token for each
LONGEST_PROMPT_WITH_TOOLS = 40  # their listing takes the rest
# The last adapter needs another's slot. If calls often waited for that, too few would run to fill the pool.
LAST_ADAPTER_WEIGHT = 0.03
WORDS = ["iron", "olivine", "the", "fell", "in", "a", "field", "of", "wheat", "café", "石", "and", "was", "cut", "☄"]
SHARED_OPENING = "You are a careful geologist, who answers in short and plain sentences. "
SAMPLERS: list[dict[str, Any]] = [
    {},
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.4, "top_k": 40, "min_p": 0.02},
    {"presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
    {"logit_bias": {"97": 4, "98": -100}},
    {"stop": [".", "e ", "\n\n"], "stop_token_ids": [44]},
    {"ignore_eos": True},
    {"min_tokens": 1},
]

Json = dict[str, Any]
BodyAndSchema = tuple[Json, Json | None]


class Kind(NamedTuple):
    path: str
    draw: Callable[[random.Random], BodyAndSchema]
    weight: float


@dataclass(frozen=True)
class Call:
    kind: str
    path: str
    body: Json
    schema: Json | None = None  # that the text follows, or the arguments of each tool call


@dataclass(frozen=True)
class Menu:
    """What one server can be asked."""

    kinds: list[str]
    models: list[str]  # the base and its adapters

    def draw(self, draws: random.Random, seed: int | None = None) -> Call:
        [kind] = draws.choices(self.kinds, [KINDS[kind].weight for kind in self.kinds])
        body, schema = KINDS[kind].draw(draws)
        [body["model"]] = draws.choices(self.models, [*(1 for _ in self.models[:-1]), LAST_ADAPTER_WEIGHT])
        if kind != "embeddings":
            body["seed"] = seed
        return Call(kind, KINDS[kind].path, body, schema)


def _completion(draws: random.Random) -> BodyAndSchema:
    body, schema = _sampling(draws)
    if draws.random() < 0.25:
        body |= {"logprobs": 2, "echo": schema is None}
    return body | {"prompt": _text(draws)}, schema


def _chat(draws: random.Random) -> BodyAndSchema:
    body, schema = _sampling(draws)
    if draws.random() < 0.25:
        body |= {"logprobs": True, "top_logprobs": 2}
    return body | {"messages": [{"role": "user", "content": _text(draws)}]}, schema


def _chat_with_tools(draws: random.Random) -> BodyAndSchema:
    schema = _schema(draws)
    body = {
        "messages": [{"role": "user", "content": _text(draws, LONGEST_PROMPT_WITH_TOOLS)}],
        "tools": [{"type": "function", "function": {"name": "weigh", "parameters": schema, "strict": True}}],
        "tool_choice": draws.choice(["auto", "required", {"type": "function", "function": {"name": "weigh"}}]),
        "max_tokens": LONGEST_OUTPUT,
        "n": draws.choice([1, 1, 2]),
    }
    return body, schema


def _response(draws: random.Random) -> BodyAndSchema:
    body = {"input": _text(draws), "max_output_tokens": draws.choice([16, 32, LONGEST_OUTPUT])}
    return body | draws.choice(SAMPLERS), None


def _response_with_tools(draws: random.Random) -> BodyAndSchema:
    schema = _schema(draws)
    body = {
        "input": _text(draws, LONGEST_PROMPT_WITH_TOOLS),
        "tools": [{"type": "function", "name": "weigh", "parameters": schema, "strict": True}],
        "tool_choice": "required",
        "max_output_tokens": LONGEST_OUTPUT,
    }
    return body, schema


def _embeddings(draws: random.Random) -> BodyAndSchema:
    return {"input": [_text(draws) for _ in range(draws.choice([1, 1, 4]))]}, None


def _text(draws: random.Random, longest: int = LONGEST_PROMPT) -> str:
    length = min(draws.choice([8, 40, 120, LONGEST_PROMPT]), longest)
    text = SHARED_OPENING * draws.randint(0, 1) + " ".join(draws.choices(WORDS, k=length))
    return text.encode()[: draws.randint(length // 2, length)].decode(errors="ignore")


def _sampling(draws: random.Random) -> BodyAndSchema:
    """The fields that completions and chats share, and the schema among them."""
    body: Json = {"max_tokens": draws.choice([1, 8, 32, LONGEST_OUTPUT]), "n": draws.choice([1, 1, 1, 1, 3])}
    if draws.random() < 0.8:
        return body | draws.choice(SAMPLERS), None
    schema = _schema(draws)
    return body | {
        "response_format": {"type": "json_schema", "json_schema": {"name": "rock", "schema": schema}}
    }, schema


def _schema(draws: random.Random) -> Json:
    numbers = {"type": "integer", "minimum": 0, "maximum": draws.randint(1, 999)}
    fields = {draws.choice(WORDS): numbers, "kind": {"enum": draws.sample(WORDS, 3)}}
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


KINDS = {
    "completion": Kind(TEXT, _completion, 4),
    "chat": Kind(CHAT, _chat, 3),
    "chat with tools": Kind(CHAT, _chat_with_tools, 1),
    "response": Kind(RESPONSES, _response, 1),
    "response with tools": Kind(RESPONSES, _response_with_tools, 1),
    "embeddings": Kind(EMBEDDINGS, _embeddings, 1),
}
