"""Sending one call, and reading its answer into one form, whether it came whole or streamed."""

import json
import ssl
from dataclasses import dataclass, field

import httpx
import jsonschema
from calls import EMBEDDINGS, RESPONSES, Call, Json

LONGEST_SILENCE = 600  # seconds that a call may wait for its next byte, the queue included


class Fault(Exception):
    pass


@dataclass
class Choice:
    text: str = ""
    tool_arguments: list[str] = field(default_factory=list)
    numbers: dict[str, list] = field(default_factory=dict)  # logprobs, or an embedding
    finish_reason: str | None = None


Answer = dict[int, Choice]


def connect(url: str, unused_tls: ssl.SSLContext = ssl.create_default_context()) -> httpx.AsyncClient:  # noqa: B008
    return httpx.AsyncClient(base_url=url, timeout=LONGEST_SILENCE, trust_env=False, verify=unused_tls)


async def ask(http: httpx.AsyncClient, call: Call, stream: bool, leave_after: int | None = None) -> Answer:
    """With `leave_after`, the client leaves after so many chunks."""
    stream = stream and call.path != EMBEDDINGS
    merge = {EMBEDDINGS: _merge_embeddings, RESPONSES: _merge_response}.get(call.path, _merge_choices)
    answer = Answer()
    awaits_done = stream and call.path != RESPONSES
    async with http.stream("POST", call.path, json=call.body | ({"stream": True} if stream else {})) as response:
        if response.status_code != 200:
            raise Fault(f"a valid {call.kind} got {response.status_code}: {(await response.aread()).decode()[:200]}")
        async for line in response.aiter_lines():
            if line == "data: [DONE]":
                awaits_done = False
            elif line and not line.startswith("event: "):
                chunk = json.loads(line.removeprefix("data: "))
                if chunk.get("error"):
                    raise Fault(f"a stream failed: {chunk['error']['message'][:200]}")
                merge(answer, chunk)
                if leave_after is not None and (leave_after := leave_after - 1) < 0:
                    return answer
    num_choices = len(call.body["input"]) if call.path == EMBEDDINGS else call.body.get("n", 1)
    if awaits_done or len(answer) != num_choices or not all(choice.finish_reason for choice in answer.values()):
        raise Fault(f"the answer to a {call.kind} was cut short")
    for choice in answer.values():
        _check_schema(call, choice)
    return answer


def _check_schema(call: Call, choice: Choice) -> None:
    is_whole = choice.finish_reason not in ("length", "incomplete")
    if call.body.get("tool_choice", "auto") != "auto" and is_whole and not choice.tool_arguments:
        raise Fault("a reply that had to call a tool called none")
    shaped = [choice.text] if "response_format" in call.body and is_whole else choice.tool_arguments
    for text in shaped:
        jsonschema.validate(json.loads(text), call.schema)


def _merge_choices(answer: Answer, chunk: Json) -> None:
    for part in chunk["choices"]:
        choice = answer.setdefault(part["index"], Choice())
        message = part.get("delta") or part.get("message") or {"content": part["text"]}
        choice.text += message["content"] or ""
        choice.tool_arguments += [call["function"]["arguments"] for call in message.get("tool_calls", [])]
        choice.finish_reason = part["finish_reason"]
        for name, values in (part["logprobs"] or {}).items():
            choice.numbers.setdefault(name, []).extend(values)


def _merge_response(answer: Answer, chunk: Json) -> None:
    """A stream is read from its deltas, so that they must add up to the response that is not streamed."""
    choice = answer.setdefault(0, Choice())
    match chunk:
        case {"object": "response", "output": items, "status": status}:
            messages = [item for item in items if item["type"] == "message"]
            choice.text = "".join(part["text"] for message in messages for part in message["content"])
            choice.tool_arguments = [item["arguments"] for item in items if item["type"] == "function_call"]
            choice.finish_reason = status
        case {"type": "response.output_text.delta", "delta": text}:
            choice.text += text
        case {"type": "response.function_call_arguments.delta", "delta": arguments}:
            choice.tool_arguments.append(arguments)
        case {"type": "response.completed" | "response.incomplete", "response": {"status": status}}:
            choice.finish_reason = status


def _merge_embeddings(answer: Answer, chunk: Json) -> None:
    for item in chunk["data"]:
        answer[item["index"]] = Choice(numbers={"embedding": item["embedding"]}, finish_reason="stop")
