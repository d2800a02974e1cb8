"""Tools and reasoning over HTTP, as the OpenAI SDK sees them."""

import json

import openai
import openai.lib.streaming.chat
import pydantic
import pytest
from fixtures import scripted
from fixtures.scripted import THOUGHT, TOOLS, says
from server.launch import serving

WHOLE_THOUGHT = "".join(THOUGHT).strip()


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = scripted.write(tmp_path_factory.mktemp("scripted"))
    flags = ["--max-num-batched-tokens", 64, "--max-num-seqs", 4, "--served-model-name", "m"]
    direct = openai.DefaultHttpxClient(trust_env=False)
    with (
        serving(folder, *flags) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, http_client=direct) as client,
    ):
        yield client.chat.completions


def added_up(chat, **request):
    """The SDK's own sum of a stream's deltas."""
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chat.create(stream=True, stream_options={"include_usage": True}, **request):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def essentials(choice):
    message = choice.message
    calls = [(call.type, call.function.name, call.function.arguments) for call in message.tool_calls or []]
    reasoning = [getattr(message, name, None) for name in ("reasoning", "reasoning_content")]
    return message.content, reasoning, calls, choice.finish_reason


@pytest.mark.parametrize("content", ["task", "twice", "thinks", "opened", "broken", "chats"])
@pytest.mark.parametrize("max_tokens", [3, 99])
def test_streamed_deltas_add_up_to_the_whole_answer(chat, content, max_tokens):
    request = {
        "model": "m",
        "messages": says(content),
        "tools": TOOLS,
        "max_tokens": max_tokens,
        "n": 2,
        "logprobs": True,
    }
    whole, streamed = chat.create(**request), added_up(chat, **request)
    assert list(map(essentials, streamed.choices)) == list(map(essentials, whole.choices))
    # The SDK counts the first logprob of each later choice twice.
    assert streamed.choices[0].logprobs.content == whole.choices[0].logprobs.content
    assert streamed.usage.completion_tokens_details == whole.usage.completion_tokens_details


def test_messages_go_back_as_the_sdk_returned_them(chat):
    class Person(pydantic.BaseModel):
        person: str

    class Place(pydantic.BaseModel):
        postcode: str

    tools = [
        openai.pydantic_function_tool(Person, name="find_postcode"),
        openai.pydantic_function_tool(Place, name="get_weather"),
    ]
    messages, seen = says("task"), []
    for ask in chat.parse, lambda **request: added_up(chat, **request):
        choice = ask(model="m", messages=messages, tools=tools).choices[0]
        (call,) = choice.message.tool_calls
        seen.append((choice.finish_reason, choice.message.content, json.loads(call.function.arguments)))
        messages += [
            choice.message.model_dump(warnings=False),
            {"role": "tool", "tool_call_id": call.id, "content": "found"},
        ]
    assert seen == [("tool_calls", None, {"person": "Zoë"}), ("tool_calls", None, {"postcode": "01310"})]
    assert (
        chat.create(model="m", messages=messages, tools=tools).choices[0].message.content == "It is 17 degrees there."
    )


def test_reasoning_is_separated_counted_and_accepted_back(chat):
    def ask(messages, **fields):
        return chat.create(model="m", messages=messages, extra_body=fields)

    assert "weigh" in ask(says("thinks"), chat_template_kwargs={"enable_thinking": True}).choices[0].message.content
    answer = ask(says("thinks"), enable_thinking=True)
    message = answer.choices[0].message
    assert (message.reasoning, message.reasoning_content) == (WHOLE_THOUGHT, WHOLE_THOUGHT)
    assert answer.usage.completion_tokens_details.reasoning_tokens == len(THOUGHT)
    assert ask(says("thinks"), thinking_token_budget=2).choices[0].message.reasoning == "Let me"
    hidden = ask(says("thinks"), include_reasoning=False).choices[0].message
    assert hidden.content == message.content and not hasattr(hidden, "reasoning")

    def prompt_tokens(earlier, **fields):
        return ask([*says("thinks"), earlier, *says("chats")], **fields).usage.prompt_tokens

    bare = {"role": "assistant", "content": message.content}
    assert prompt_tokens(message) == prompt_tokens(bare) + len(WHOLE_THOUGHT)
    assert prompt_tokens(bare, enable_thinking=False) == prompt_tokens(bare) + len(["<think>", "</think>"])


@pytest.mark.parametrize("fields", [{"content": "a" * 3000}, {"content": "a" * 300_000}, {"max_tokens": 2040}])
def test_an_overlong_prompt_has_the_code_on_which_clients_trim(chat, fields):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat.create(model="m", messages=says(fields.get("content", "chats")), max_tokens=fields.get("max_tokens"))
    assert refusal.value.code == "context_length_exceeded"


def test_what_is_wrong_with_a_tool_or_a_call_is_a_400_that_names_it(chat):
    def refusal(**request):
        with pytest.raises(openai.BadRequestError) as raised:
            chat.create(**{"model": "m", "messages": says("task"), **request})
        return raised.value.param, raised.value.body["message"]

    tool = scripted.function("f", "x", strict=True)
    tool["function"]["parameters"]["properties"]["x"] = {"type": "array", "uniqueItems": True}
    param, message = refusal(tools=[tool])
    assert param == "tools" and "'f' cannot enforce uniqueItems" in message
    tool["function"]["parameters"]["properties"]["x"] = {"type": "rock"}
    assert "the schema of the tool 'f'" in refusal(tools=[tool])[1]
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{"}}
    param, message = refusal(messages=[*says("task"), {"role": "assistant", "tool_calls": [call]}])
    assert param == "messages" and "messages[1].tool_calls[0]" in message
