"""Tools and reasoning through the engine, on a model that recites scripts."""

import dataclasses
import json

import pytest
from fixtures import scripted
from fixtures.scripted import THOUGHT, TOOLS, says

from pallasite import LLM, RequestError, SamplingParams, StructuredOutputsParams, run_batch

WHOLE_THOUGHT = "".join(THOUGHT).strip()
YES = StructuredOutputsParams(json={"const": {"ok": True}})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return scripted.write(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="module")
def model(folder):
    with LLM(folder, max_num_batched_tokens=64, max_num_seqs=4) as llm:
        yield llm


def answer(llm, content, chat=None, **sampling):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 99} | sampling)
    return llm.chat(says(content), params, **chat or {})[0].outputs[0]


def calls_of(output):
    return [(call.function.name, json.loads(call.function.arguments)) for call in output.tool_calls]


def test_a_task_of_two_calls_ends_in_an_answer(model):
    messages, seen = says("Weather at Zoë's?"), []
    while (output := model.chat(messages, tools=TOOLS)[0].outputs[0]).finish_reason == "tool_calls":
        seen += calls_of(output)
        messages.append({"role": "assistant", "content": output.text, "tool_calls": output.tool_calls})
        messages.append({"role": "tool", "tool_call_id": output.tool_calls[0].id, "content": "found"})
    assert seen == [("find_postcode", {"person": "Zoë"}), ("get_weather", {"postcode": "01310"})]
    assert (output.text, output.finish_reason, output.reasoning) == ("It is 17 degrees there.", "stop", None)


def test_each_of_n_samples_has_its_own_calls_and_all_logprobs(model):
    outputs = model.chat(says("twice"), SamplingParams(n=2, logprobs=0), tools=TOOLS)[0].outputs
    assert [(each.text, len(each.tool_calls), len(each.logprobs)) for each in outputs] == [("On it.", 2, 5)] * 2
    assert len({call.id for each in outputs for call in each.tool_calls}) == 4


def test_malformed_and_cut_off_calls_are_content_with_the_true_finish_reason(model):
    broken = answer(model, "broken", {"tools": TOOLS})
    assert (broken.text, broken.finish_reason, broken.tool_calls) == (
        "".join(scripted.SCRIPTS["<|broken|>"]),
        "stop",
        [],
    )
    cut = answer(model, "twice", {"tools": TOOLS}, max_tokens=3)
    assert (cut.text, cut.finish_reason) == ('On it.\n<tool_call>\n{"name": "get_weather", ', "length")
    assert calls_of(cut) == [("get_weather", {"postcode": "1"})]


def test_tool_choice_is_enforced(model):
    def chosen(content, **options):
        return [name for name, _ in calls_of(answer(model, content, {"tools": TOOLS, **options}))]

    assert chosen("chats") == [] and chosen("chats", tool_choice="required") != []
    assert chosen("task", tool_choice={"type": "function", "function": {"name": "get_weather"}}) == ["get_weather"]
    assert chosen("task", tool_choice="none") == []
    assert chosen("twice", parallel_tool_calls=False) == ["get_weather"]


def test_strict_tools_mend_a_call_and_leave_other_text_free(model):
    strict = {"tools": [scripted.function("get_weather", "postcode", strict=True)]}
    assert "<tool_call>" not in answer(model, "broken", strict).text
    assert answer(model, "chats", strict).text == "Hello there, <b>you</b> \n"
    assert len(answer(model, "twice", strict).tool_calls) == 2


def test_reasoning_stays_in_the_text_unless_the_request_asks(model, folder):
    plain = answer(model, "thinks", {"chat_template_kwargs": {"enable_thinking": True}}, skip_special_tokens=False)
    assert (plain.text, plain.reasoning) == ("".join(scripted.SCRIPTS["<|thinks|>"]), None)
    for content, chat in [
        ("thinks", {"tools": TOOLS}),
        ("thinks", {"reasoning_effort": "low"}),
        ("opened", {"tools": TOOLS}),
    ]:
        output = answer(model, content, chat)
        assert (output.reasoning, output.text) == (WHOLE_THOUGHT, "Sure. STOP here.")
        assert output.num_reasoning_tokens == len(THOUGHT)
    with LLM(folder, reasoning_parser="auto", max_num_batched_tokens=64, max_num_seqs=4) as llm:
        pieces = list(llm.stream(says("thinks")))
    assert "".join(piece.reasoning or "" for piece in pieces) == WHOLE_THOUGHT
    assert "".join(piece.text for piece in pieces) == "Sure. STOP here."


def test_reasoning_effort_reaches_the_template(model):
    prompts = [model.chat(says("chats"), reasoning_effort=effort)[0].prompt for effort in ("high", "none")]
    assert prompts == ["[effort] high[user] chats<|chats|>", "[effort] none[user] chats<think></think><|chats|>"]


def test_stop_strings_and_schemas_hold_only_for_the_answer(model):
    stopped = answer(model, "thinks", {"reasoning_effort": "low"}, stop=["weigh", " STOP"])
    assert (stopped.reasoning, stopped.text, stopped.stop_reason) == (WHOLE_THOUGHT, "Sure.", " STOP")
    for shape, text in [(YES, '{"ok": true}'), (StructuredOutputsParams(regex="[0-9]{3}"), "000")]:
        shaped = answer(model, "opened", {"reasoning_effort": "low"}, structured_outputs=shape)
        assert (shaped.reasoning, shaped.text) == (WHOLE_THOUGHT, text)
    assert calls_of(answer(model, "task", {"tools": TOOLS}, structured_outputs=YES)) == [
        ("find_postcode", {"person": "Zoë"})
    ]


@pytest.mark.parametrize("content", ["thinks", "opened"])
@pytest.mark.parametrize("budget", [0, 3, 50])
def test_a_budget_ends_the_thinking(model, content, budget):
    for shape, text in [(None, "Sure. STOP here."), (YES, '{"ok": true}')]:
        output = answer(model, content, thinking_token_budget=budget, structured_outputs=shape)
        assert (output.reasoning or "", output.text) == ("".join(THOUGHT[:budget]).strip(), text)
        assert output.num_reasoning_tokens == min(budget, len(THOUGHT))


@pytest.mark.slow
def test_speculation_changes_no_budget_and_no_call(model, folder):
    speculation = {"model": str(folder), "num_speculative_tokens": 4}
    cases = [("thinks", {}, {"thinking_token_budget": 2}), ("thinks", {"tools": TOOLS, "tool_choice": "required"}, {})]
    with LLM(folder, speculative_config=speculation, max_num_batched_tokens=64, max_num_seqs=4) as llm:
        (drafter,) = [each.drafter for each in llm._engine._loop.features if hasattr(each, "drafter")]
        drafter.cost = 0  # a draft model as large as its target would never be asked
        for content, chat, sampling in cases:
            result = llm.chat(says(content), SamplingParams(temperature=0, max_tokens=99, **sampling), **chat)[0]
            assert result.outputs[0] == answer(model, content, chat, **sampling)
            assert result.metrics.num_accepted_tokens > 0


def test_batch_lines_of_both_dialects_call_tools(model, tmp_path):
    body = {"messages": says("twice"), "tools": TOOLS}
    lines = {
        "simple": body,
        "openai": {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body},
    }
    records = {}
    for dialect, line in lines.items():
        (tmp_path / f"{dialect}.jsonl").write_text(json.dumps(line) + "\n")
        run_batch(tmp_path / f"{dialect}.jsonl", tmp_path / f"{dialect}-out.jsonl", model=model)
        records[dialect] = json.loads((tmp_path / f"{dialect}-out.jsonl").read_text())
    expected = [dataclasses.asdict(call.function) for call in answer(model, "twice", {"tools": TOOLS}).tool_calls]
    for message in records["simple"]["outputs"][0], records["openai"]["response"]["body"]["choices"][0]["message"]:
        assert [call["function"] for call in message["tool_calls"]] == expected != []


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"tools": TOOLS[0]}, "must be a list"),
        ({"tools": [len]}, "not plain JSON"),
        ({"tools": [{"type": "web_search"}]}, "only functions"),
        ({"tools": TOOLS * 2}, "two tools are named"),
        ({"tools": [scripted.function("a b", "x")]}, "letters, digits"),
        ({"tools": [scripted.function("a", "x", strict="yes")]}, "strict is 'yes'"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice is 'any'"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}}, "not among the tools"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"reasoning_effort": "some"}, "reasoning_effort is 'some'"),
    ],
)
def test_bad_tools_are_refused_by_name(model, options, named):
    with pytest.raises(RequestError, match=named):
        model.chat(says("chats"), **options)


def test_a_model_whose_template_has_no_tools_says_so(llm):
    with pytest.raises(RequestError, match="chat template has no tools"):
        llm.chat(says("Hi"), tools=TOOLS)
