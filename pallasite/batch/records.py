"""The records of the output, in its two dialects. They are a stored format; docs/batch.md describes it."""

import dataclasses
import json
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from pallasite.batch.answer_shape import is_whole_answer
from pallasite.batch.entries import Entry
from pallasite.protocol import ApiError
from pallasite.protocol.logprobs import LOWEST
from pallasite.runtime.config.structured_params import StructuredOutputsParams
from pallasite.runtime.requests.outputs import CompletionOutput, Logprob, RequestOutput

ID_PREFIX = "batch_req_"
OPENINGS = (b'{"line": ', b'{"id": "' + ID_PREFIX.encode())
ANSWER_FIELDS = ("generated_text", "finish_reason", "num_input_tokens", "num_generated_tokens")
OWN_FIELDS = frozenset({"line", *ANSWER_FIELDS, "outputs", "prompt_token_logprobs", "error"})
CUT_BY_LENGTH = "the answer ran out of tokens before it was whole; use --retry-errors with a larger --max-tokens"
CUT_BY_STOP = "a stop string or a stop token ended the answer before it was whole; leave it out"
# Lone surrogates have no UTF-8, and some readers take the other three for line ends.
_UNSAFE = re.compile("[\x85\u2028\u2029\ud800-\udfff]")
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False)


class Record(NamedTuple):
    line: int
    data: bytes  # with its line end
    failed: bool
    input_tokens: int = 0
    generated_tokens: int = 0
    cut_off: bool = False


def echo(entry: Entry, dialect: str) -> dict[str, Any]:
    """The part of a record that comes from the input."""
    if dialect == "openai":
        return {"id": f"{ID_PREFIX}{entry.line}", "custom_id": entry.fields.get("custom_id")}
    names = renamed(entry.fields, OWN_FIELDS, "input_")
    return {"line": entry.line} | dict(zip(names, entry.fields.values(), strict=True))


def renamed(names: Collection[str], taken: Collection[str], prefix: str) -> list[str]:
    """Each name that is taken gets the prefix, as often as it needs to be free."""
    result: list[str] = []
    for name in names:
        free = name
        while free in taken or (free != name and (free in names or free in result)):
            free = prefix + free
        result.append(free)
    return result


def answer_fields(result: RequestOutput) -> dict[str, Any]:
    first, generated = result.outputs[0], sum(len(output.token_ids) for output in result.outputs)
    values = first.text, first.finish_reason, len(result.prompt_token_ids), generated
    fields: dict[str, Any] = dict(zip(ANSWER_FIELDS, values, strict=True))
    if len(result.outputs) > 1 or first.logprobs is not None or first.reasoning or first.tool_calls:
        fields["outputs"] = list(map(_output, result.outputs))
    if result.prompt_logprobs is not None:
        fields["prompt_token_logprobs"] = _logprobs(result.prompt_token_ids, result.prompt_logprobs)
    return fields


def simple_record(entry: Entry, result: RequestOutput, shape: StructuredOutputsParams | None) -> Record:
    """An answer that ends inside its `shape` is an error, which keeps the text that there is."""
    record = echo(entry, "simple") | answer_fields(result) | {"error": None}
    for output in result.outputs:
        if not output.tool_calls and not is_whole_answer(shape, output.text, output.finish_reason):
            cause, param = (CUT_BY_LENGTH, "max_tokens") if output.finish_reason == "length" else (CUT_BY_STOP, "stop")
            record["error"] = {"code": "incomplete_answer", "message": cause, "param": param, "line": entry.line}
    return _with_answer(entry, record)


def openai_record(entry: Entry, body: dict[str, Any]) -> Record:
    response = {"status_code": 200, "request_id": body["id"], "body": body}
    return _with_answer(entry, echo(entry, "openai") | {"response": response, "error": None})


def error_record(entry: Entry, dialect: str, error: ApiError) -> Record:
    code = error.code or ("invalid_request" if error.status < 500 else "generation_failed")
    described = {"code": code, "message": str(error), "param": error.param, "line": entry.line}
    blank = dict.fromkeys(["response"] if dialect == "openai" else ANSWER_FIELDS)
    return Record(entry.line, _encoded(echo(entry, dialect) | blank | {"error": described}), True)


def line_of(record: Any) -> int:
    return int(str(record["line"] if "line" in record else record["id"]).removeprefix(ID_PREFIX))


def answer_in(record: dict[str, Any]) -> dict[str, Any]:
    """The answer's fields as the simple dialect names them, whichever the record has. `error` is its message."""
    answer = {name: record[name] for name in record.keys() & OWN_FIELDS - {"line"}}
    if "line" not in record and record["response"]:
        answer |= _answer_in_body(record["response"]["body"])
    return answer | {"error": record["error"] and record["error"]["message"]}


def is_cut_off(record: dict[str, Any]) -> bool:
    """Whether any of its samples ran out of tokens. A prompt that was only scored has no answer to cut."""
    answer = answer_in(record)
    reasons = [sample.get("finish_reason") for sample in answer.get("outputs", [answer])]
    return "length" in reasons and bool(answer["num_generated_tokens"])


def could_begin_record(data: bytes) -> bool:
    return any(data.startswith(opening) or opening.startswith(data) for opening in OPENINGS)


def _answer_in_body(body: dict[str, Any]) -> dict[str, Any]:
    usage = body["usage"]
    if "data" in body:  # embeddings
        return dict(zip(ANSWER_FIELDS, ("", None, usage["prompt_tokens"], 0), strict=True)) | {"outputs": body["data"]}
    if "output" in body:  # from /v1/responses
        items = body["output"]
        text = "".join(part["text"] for item in items if item["type"] == "message" for part in item["content"])
        ending = "tool_calls" if any(item["type"] == "function_call" for item in items) else "stop"
        reason = "length" if body["status"] == "incomplete" else ending
        return dict(zip(ANSWER_FIELDS, (text, reason, usage["input_tokens"], usage["output_tokens"]), strict=True))
    choices = body["choices"]
    texts = [each["message"]["content"] if "message" in each else each["text"] for each in choices]
    values = texts[0] or "", choices[0]["finish_reason"], usage["prompt_tokens"], usage["completion_tokens"]
    return dict(zip(ANSWER_FIELDS, values, strict=True)) | ({"outputs": choices} if len(choices) > 1 else {})


def _with_answer(entry: Entry, record: dict[str, Any]) -> Record:
    answer = answer_in(record)
    tokens = answer["num_input_tokens"], answer["num_generated_tokens"]
    return Record(entry.line, _encoded(record), record["error"] is not None, *tokens, is_cut_off(record))


def _output(output: CompletionOutput) -> dict[str, Any]:
    scores = {} if output.logprobs is None else {"logprobs": _logprobs(output.token_ids, output.logprobs)}
    fields = {"text": output.text, "token_ids": output.token_ids, "finish_reason": output.finish_reason, **scores}
    separated = {"reasoning": output.reasoning, "tool_calls": [dataclasses.asdict(call) for call in output.tool_calls]}
    return fields | {name: value for name, value in separated.items() if value}


def _logprobs(token_ids: list[int], steps: Sequence[dict[int, Logprob] | None]) -> list[list[dict[str, Any]] | None]:
    """For each position, the token that is there and then the likeliest others."""

    def listed(token: int, step: dict[int, Logprob]) -> list[dict[str, Any]]:
        ordered = sorted(step.items(), key=lambda pair: (pair[0] != token, pair[1].rank))
        return [
            {"token_id": id, "token": each.decoded_token, "logprob": max(each.logprob, LOWEST), "rank": each.rank}
            for id, each in ordered
        ]

    return [listed(token, step) if step else None for token, step in zip(token_ids, steps, strict=True)]


def _encoded(record: dict[str, Any]) -> bytes:
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", _ENCODER.encode(record)).encode() + b"\n"
