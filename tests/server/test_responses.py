"""Responses, as the OpenAI SDK sees them. Its types are the specification."""

import json
import typing

import openai
import pydantic
import pytest
from fixtures import scripted
from fixtures.scripted import THOUGHT, says
from openai.types.responses import Response, ResponseStreamEvent
from server.launch import serving

from pallasite import run_batch
from pallasite.llm import engine_of
from pallasite.protocol import RESPONSES_URL, ApiError, prepare
from pallasite.protocol.endpoints import events_of
from pallasite.protocol.responses.as_chat import chat_body
from pallasite.protocol.responses.body import ResponsesBody
from pallasite.runtime.requests.outputs import CompletionOutput

TOOLS = [{"type": "function", **tool["function"]} for tool in scripted.TOOLS]
EVENT_TYPES = {
    typing.get_args(kind.model_fields["type"].annotation)[0]: kind
    for kind in typing.get_args(typing.get_args(ResponseStreamEvent)[0])
}


@pytest.fixture(scope="module")
def sdk(tmp_path_factory):
    folder = scripted.write(tmp_path_factory.mktemp("scripted"))
    flags = ["--max-num-batched-tokens", 64, "--max-num-seqs", 4, "--served-model-name", "m"]
    direct = openai.DefaultHttpxClient(trust_env=False)
    with (
        serving(folder, *flags, "--override-generation-config", '{"temperature": 0}') as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, http_client=direct) as client,
    ):
        yield client


def checked_events(text):
    """The SDK itself checks no event against its type."""
    events = []
    for number, block in enumerate(text.removesuffix("\n\n").split("\n\n")):
        name, data = block.split("\n")
        event = EVENT_TYPES[name.removeprefix("event: ")].model_validate_json(data.removeprefix("data: "))
        assert event.sequence_number == number
        events.append(event)
    return events


def text_of(item):
    return item.arguments if item.type == "function_call" else "".join(part.text for part in item.content)


def essentials(response):
    """A stream puts text that follows a call in a message of its own."""
    texts = {
        item.type: "".join(text_of(each) for each in response.output if each.type == item.type)
        for item in response.output
    }
    return list(texts.items()), response.status, response.usage.output_tokens, response.usage.output_tokens_details


@pytest.mark.parametrize("script", ["task", "twice", "thinks", "opened", "broken", "chats"])
@pytest.mark.parametrize("max_output_tokens", [3, 99])
@pytest.mark.slow
def test_typed_events_add_up_to_the_whole_response(sdk, script, max_output_tokens):
    request = {"model": "m", "input": script, "tools": TOOLS, "max_output_tokens": max_output_tokens}
    whole = Response.model_validate_json(sdk.responses.with_raw_response.create(**request).http_response.text)
    with sdk.responses.with_streaming_response.create(stream=True, **request) as stream:
        events = checked_events(stream.text())
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    assert events[-1].type == f"response.{whole.status}"
    streamed = events[-1].response
    assert essentials(streamed) == essentials(whole)
    for index, item in enumerate(streamed.output):
        added, *between, done = [event for event in events if getattr(event, "output_index", None) == index]
        assert (added.item.id, added.item.status, done.item) == (item.id, "in_progress", item)
        assert "".join(getattr(event, "delta", "") for event in between) == text_of(item)
        assert {event.item_id for event in between} == {item.id}


@pytest.mark.parametrize("sent_back", [lambda item: item, lambda item: item.model_dump(warnings=False)])
@pytest.mark.slow
def test_a_task_of_two_calls_with_items_sent_back_as_they_came(sdk, sent_back):
    class Person(pydantic.BaseModel):
        person: str

    def streamed(**request):
        with sdk.responses.stream(**request) as stream:
            return stream.get_final_response()

    tools = [openai.pydantic_function_tool(Person, name="find_postcode"), TOOLS[1]]
    items, seen = says("task"), []
    for ask in sdk.responses.parse, streamed:
        [call] = ask(model="m", input=items, tools=tools, store=True, include=["reasoning.encrypted_content"]).output
        seen.append((call.name, json.loads(call.arguments)))
        items += [sent_back(call), {"type": "function_call_output", "call_id": call.call_id, "output": "found"}]
    assert seen == [("find_postcode", {"person": "Zoë"}), ("get_weather", {"postcode": "01310"})]
    answer = streamed(model="m", input=items, tools=tools)
    assert answer.output_text == "It is 17 degrees there."
    assert sdk.responses.create(model="m", input=[*items, *map(sent_back, answer.output), *says("chats")]).output_text


@pytest.mark.slow
def test_reasoning_is_an_item_and_the_prompt_is_that_of_the_same_chat(sdk):
    answer = sdk.responses.create(model="m", input="thinks")
    reasoning, message = answer.output
    assert (text_of(reasoning), text_of(message)) == ("".join(THOUGHT).strip(), "Sure. STOP here.")
    assert answer.usage.output_tokens_details.reasoning_tokens == len(THOUGHT)

    later = sdk.responses.create(
        model="m", instructions="Be brief.", input=[*answer.output, *says("chats")], reasoning={"effort": "low"}
    )
    turn = {"role": "assistant", "content": text_of(message), "reasoning": text_of(reasoning)}
    messages = [{"role": "system", "content": "Be brief."}, turn, *says("chats")]
    chat = sdk.chat.completions.create(model="m", messages=messages, reasoning_effort="low")
    assert later.usage.input_tokens == chat.usage.prompt_tokens


def test_one_turns_items_become_one_message():
    def call(id):
        return {"type": "function_call", "call_id": id, "name": "f", "arguments": "{}"}

    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]}
    result = {"type": "function_call_output", "call_id": "2", "output": [{"type": "input_text", "text": "17"}]}
    items = [
        {"role": "developer", "content": "b"},
        thought,
        {"role": "assistant", "content": "c"},
        call("1"),
        call("2"),
    ]
    system, turn, tool = chat_body(ResponsesBody.read({"instructions": "a", "input": [*items, result]}))["messages"]
    assert system == {"role": "system", "content": "a\n\nb"}
    assert (turn["reasoning"], turn["content"], [each["id"] for each in turn["tool_calls"]]) == ("hm", "c", ["1", "2"])
    assert tool == {"role": "tool", "tool_call_id": "2", "content": "17"}


@pytest.mark.slow
def test_a_format_and_a_named_tool_are_enforced(sdk):
    class Verdict(pydantic.BaseModel):
        kind: typing.Literal["pallasite"]

    assert sdk.responses.parse(model="m", input="chats", text_format=Verdict).output_parsed.kind == "pallasite"
    tool = {"type": "function", "name": "judge", "parameters": Verdict.model_json_schema(), "strict": True}
    choice = {"type": "function", "name": "judge"}
    *before, call = sdk.responses.create(model="m", input="chats", tools=[*TOOLS, tool], tool_choice=choice).output
    assert {item.type for item in before} <= {"reasoning"}
    assert (call.name, json.loads(call.arguments)) == ("judge", {"kind": "pallasite"})


@pytest.mark.slow
def test_logprobs_are_those_of_the_same_chat(sdk):
    request = {"model": "m", "input": "chats", "include": ["message.output_text.logprobs"], "top_logprobs": 2}
    chat = sdk.chat.completions.create(model="m", messages=says("chats"), logprobs=True, top_logprobs=2)
    theirs = [(each.token, each.logprob, len(each.top_logprobs)) for each in chat.choices[0].logprobs.content]
    deltas = [event for event in sdk.responses.create(stream=True, **request) if event.type.endswith("text.delta")]
    whole = sdk.responses.create(**request).output[0].content[0].logprobs
    for scores in whole, [each for event in deltas for each in event.logprobs]:
        assert [(each.token, each.logprob, len(each.top_logprobs)) for each in scores] == theirs


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores no responses"),
        ({"conversation": "conv_1"}, "conversation", "stores no responses"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "stores no responses"),
        ({"background": True}, "background", "stores no responses"),
        ({"input": [{"id": "msg_1"}]}, "input", "item_reference"),
        ({"input": [{"type": "web_search_call"}]}, "input", "web_search_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input", "input_image"),
        ({"input": [{"type": "function_call_output", "call_id": "1", "output": ""}]}, "input", "send the call too"),
        ({"input": [{"type": "function_call", "call_id": "1"}]}, "input.0.function_call.name", "missing"),
        ({"input": "a" * 3000}, "input", "context"),
        ({"max_output_tokens": 3000}, "max_output_tokens", "lower max_output_tokens"),
        ({"tools": [{"type": "web_search"}]}, "tools", "web_search"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "other"}}, "tool_choice", "not among"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "rock"}}}}, "text.format", "rock"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort", "one of"),
        ({"truncation": "auto"}, "truncation", "disabled"),
    ],
)
@pytest.mark.slow
def test_what_cannot_be_done_is_refused_by_name(sdk, fields, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        sdk.responses.create(**{"model": "m", "input": "chats", **fields})
    assert refusal.value.param == param


@pytest.mark.slow
def test_no_response_can_be_fetched_later(sdk):
    with pytest.raises(openai.NotFoundError, match="stores no responses"):
        sdk.responses.retrieve(sdk.responses.create(model="m", input="chats").id)


def test_a_stream_that_fails_ends_with_what_there_was(llm):
    events = events_of(prepare(engine_of(llm), RESPONSES_URL, {"input": "iron", "stream": True}, ["m"]))
    text = events.chunks([(0, CompletionOutput(0, "Ir", [1], None))]) + events.failure(ApiError("a step failed", 500))
    last = checked_events(text)[-1]
    assert (last.type, last.response.error.message) == ("response.failed", "a step failed")
    assert (last.response.output_text, last.response.output[0].status) == ("Ir", "incomplete")


def test_a_batch_line_gets_the_answer_of_the_same_chat(llm, tmp_path):
    settings = {"seed": 1, "ignore_eos": True}
    lines = [
        {"custom_id": "a", "url": RESPONSES_URL, "body": {"input": "iron", "max_output_tokens": 5, **settings}},
        {
            "custom_id": "b",
            "url": "/v1/chat/completions",
            "body": {"messages": says("iron"), "max_tokens": 5, **settings},
        },
    ]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(map(json.dumps, lines)))
    run_batch(source, output, model=llm)
    bodies = {each["custom_id"]: each["response"]["body"] for each in map(json.loads, output.read_text().splitlines())}
    response = Response.model_validate(bodies["a"])
    assert (response.status, response.usage.output_tokens) == ("incomplete", 5)
    assert response.output_text == bodies["b"]["choices"][0]["message"]["content"]
