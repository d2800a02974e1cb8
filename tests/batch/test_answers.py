"""What the records say. `LLM` is the reference for their text, and OpenAI's own types for their shape."""

import json
import random

import pytest
import tiny
from openai.types import Completion
from openai.types.chat import ChatCompletion
from safetensors.numpy import save_file
from typer.testing import CliRunner

from pallasite import BatchError, OptionError, RequestError, SamplingParams, StructuredOutputsParams
from pallasite.batch import window
from pallasite.batch.entries import Entry
from pallasite.batch.instructions import Instructions
from pallasite.cli import app

GREEDY = SamplingParams(temperature=0, max_tokens=6)
HELLO = [{"role": "user", "content": "Hello"}]


def text(results):
    return results[0].outputs[0].text


def request(id, url="/v1/completions", **body):
    return {"custom_id": id, "method": "POST", "url": url, "body": body}


def test_simple_lines_get_the_answers_of_llm_with_their_own_settings_and_fields(job, seeded):
    sampled = {"temperature": 0.9, "seed": 3, "max_tokens": 9}
    carried = {"id": 5, "line": "mine", "input_line": "also", "tags": ["\u2028", "\ud800", {"é": None}]}
    summary = job.write(
        [
            {"prompt": "Iron", **carried},
            {"messages": HELLO, "max_tokens": None},
            {"prompt": "Iron", **sampled},
            {"prompt_token_ids": [1, 2], "max_tokens": 2.0, "logit_bias": {"65": 100}},
            {"prompt": "Iron", "structured_outputs": {"choice": ["rock"]}},
        ]
    ).run(GREEDY)
    records = job.records()
    assert [record["generated_text"] for record in records] == [
        text(seeded.generate("Iron", GREEDY)),
        text(seeded.chat(HELLO, GREEDY)),
        text(seeded.generate("Iron", SamplingParams(**sampled))),
        "AA",
        "rock",
    ]
    del records[0]["generated_text"]
    counts = {"finish_reason": "length", "num_input_tokens": 5, "num_generated_tokens": 6, "error": None}
    assert records[0] == {"prompt": "Iron", **carried, "line": 1, "input_input_line": "mine", **counts}
    assert (summary.num_records, summary.num_errors, summary.num_resumed) == (5, 0, 0)
    assert summary.num_generated_tokens == sum(record["num_generated_tokens"] for record in records)


def test_a_tables_other_columns_are_only_carried_whatever_their_names(job, seeded):
    job.input.write_text("n,prompt,messages,logprobs,max_tokens\n3,Iron,12,none,6\n")
    job.run(SamplingParams(temperature=0), format="csv")
    (record,) = job.records()
    assert record["generated_text"] == text(seeded.generate("Iron", GREEDY)) and "outputs" not in record
    assert (record["n"], record["messages"], record["logprobs"]) == ("3", "12", "none")


def test_max_completion_tokens_limits_a_simple_line_as_it_does_a_call(job):
    job.write([{"messages": HELLO, "max_completion_tokens": 2, "ignore_eos": True}]).run(GREEDY)
    assert job.records()[0]["num_generated_tokens"] == 2


def test_names_that_would_mislead_are_pointed_out(job):
    with pytest.raises(OptionError, match="served_model_name is for OpenAI"):
        job.write([{"prompt": "a"}]).run(GREEDY, served_model_name="gpt-4o")
    job.output = job.folder / "out.xlsx"
    with pytest.warns(UserWarning, match="JSON lines, whatever its name"):
        job.run(GREEDY)


def test_several_samples_and_logprobs_are_listed(job, seeded):
    settings = {"n": 2, "logprobs": 1, "prompt_logprobs": 0, "seed": 1, "max_tokens": 3}
    job.write([{"prompt": "Iron", **settings}]).run()
    (record,), (expected,) = job.records(), seeded.generate("Iron", SamplingParams(**settings))
    for found, output in zip(record["outputs"], expected.outputs, strict=True):
        assert [step[0]["token_id"] for step in found["logprobs"]] == found["token_ids"] == output.token_ids
        assert sum(step[0]["logprob"] for step in found["logprobs"]) == output.cumulative_logprob
    scores = [step and step[0]["logprob"] for step in record["prompt_token_logprobs"]]
    assert scores == [None, *seeded.score("Iron")[0].tolist()]


def test_system_makes_a_conversation_of_each_prompt_and_yields_to_a_lines_own(job, seeded):
    ours, own = ({"role": "system", "content": content} for content in ("Be brief", "Be long"))
    job.write([{"prompt": "Hello"}, {"messages": HELLO}, {"messages": [own, *HELLO]}]).run(GREEDY, system="Be brief")
    expected = [text(seeded.chat([system, *HELLO], GREEDY)) for system in (ours, ours, own)]
    assert [record["generated_text"] for record in job.records()] == expected and expected[0] != expected[2]


def test_a_seeded_job_samples_each_line_apart_and_alike_in_any_format(job):
    params = SamplingParams(max_tokens=8)
    job.write([{"prompt": "Iron"}] * 5).run(params)
    texts = [record["generated_text"] for record in job.records()]
    job.input, job.output = job.folder / "in.csv", job.folder / "second.jsonl"
    job.write(["Prompt", "", *["Iron"] * 5]).run(params)
    assert [record["generated_text"] for record in job.records()] == texts and len(set(texts)) == 5


def test_openai_requests_are_answered_in_openais_format(job, seeded, tiny_folder):
    lines = [
        request("chat", "/v1/chat/completions", model=str(tiny_folder), messages=HELLO, max_completion_tokens=4),
        request("text", prompt=["Iron", "Gold"]),
        request("tools", "/v1/chat/completions", messages=HELLO, tools=[{"type": "function"}]),
        request("other", model="other", prompt="Iron"),
        request("embed", "/v1/moderations", input="Iron"),
        request("get", prompt="Iron") | {"method": "GET"},
        {"prompt": "Iron"},
        "{broken",
    ]
    with pytest.warns(UserWarning, match="1 of 8 lines cannot be read.* Line 8"):
        assert job.write(lines).run(GREEDY).num_errors == 6
    chat, completion, *failed = records = job.records()
    assert all(list(record) == ["id", "custom_id", "response", "error"] for record in records)
    assert (chat["custom_id"], chat["response"]["status_code"], chat["error"]) == ("chat", 200, None)
    answer = ChatCompletion.model_validate(chat["response"]["body"]).choices[0].message.content
    assert answer == text(seeded.chat(HELLO, SamplingParams(temperature=0, max_tokens=4)))
    choices = Completion.model_validate(completion["response"]["body"]).choices
    assert [choice.text for choice in choices] == [text(seeded.generate(each, GREEDY)) for each in ("Iron", "Gold")]
    causes = ["tools", "'other'", "/v1/moderations", "POST", "custom_id", "not JSON"]
    for line, (record, cause) in enumerate(zip(failed, causes, strict=True), 3):
        assert record["response"] is None and record["error"]["line"] == line and cause in record["error"]["message"]


def test_a_mistake_that_would_fail_every_line_refuses_the_job(job):
    job.write([request("a", model="gpt-4o", prompt="Iron")])
    with pytest.raises(BatchError, match=r"'gpt-4o'.*--served-model-name"):
        job.run(GREEDY)
    with pytest.raises(RequestError, match="the context is 640"):
        job.run(SamplingParams(max_tokens=700), served_model_name="gpt-4o")
    with pytest.raises(OptionError, match="structured_outputs does not apply"):
        job.run(SamplingParams(structured_outputs=StructuredOutputsParams(regex="a")))
    assert job.run(GREEDY, served_model_name="gpt-4o").num_errors == 0
    assert job.records()[0]["response"]["body"]["model"] == "gpt-4o"


@pytest.mark.parametrize("dialect", ["simple", "openai"])
def test_no_value_in_any_field_stops_the_job(job, dialect):
    values = [None, True, -1, 0, 2, 2.5, 10**30, "", "x", "\ud800", [], ["x"], [1], [[]], [{}], {}, {"self": 1}, HELLO]
    values += [{"type": "json_schema"}, {"json": "{"}, {"regex": "("}, {"1": "x"}, [{"role": "user", "content": 1}]]
    names = [*vars(GREEDY), "prompt", "messages", "prompt_token_ids", "response_format", "chat_template_kwargs"]
    bases = [{"prompt": "a"}, {"messages": HELLO}]
    lines = [base | {name: value} for base in bases for name in [*names, "model"] for value in values]
    if dialect == "openai":
        urls = {False: "/v1/completions", True: "/v1/chat/completions"}
        lines = [request(f"id {id}", urls["messages" in line], **line) for id, line in enumerate(lines)]
        envelope = request(None, prompt="a")
        lines += [envelope | {"custom_id": f"{name} {value}", name: value} for name in envelope for value in values]
    summary = job.write(lines).run(SamplingParams(max_tokens=1))
    assert len(job.records()) == len(lines) and 0 < summary.num_errors < len(lines)


def test_a_line_that_fails_while_it_runs_gets_an_error_record(job, tmp_path):
    tensors = tiny.llama_tensors(tiny.LLAMA)
    tensors["model.embed_tokens.weight"][ord("!")] = float("nan")
    save_file(tensors, (folder := tiny.write_llama(tmp_path / "model")) / "model.safetensors")
    job.write([{"prompt": "a!"}, {"prompt": "a"}])
    result = CliRunner().invoke(app, job.arguments(folder, "--max-tokens", "1"), catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (3, "") and "1 answered, 1 failed" in result.stderr
    assert [record["error"] and record["error"]["code"] for record in job.records()] == ["generation_failed", None]
    again = CliRunner().invoke(app, job.arguments(folder, "--max-tokens", "1"))
    assert again.exit_code == 3 and "already complete" in again.stderr


def test_a_failed_step_blames_no_line(job, seeded, monkeypatch):
    job.write([{"prompt": "Iron"}] * 3)
    monkeypatch.setattr(seeded._engine._current_loop(), "step", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        job.run(GREEDY)
    assert job.records() == [] and job.run(GREEDY).num_errors == 0


@pytest.mark.parametrize(("size", "problem", "most"), [(1, None, 128), (1, "bad", 128), (2**26, None, 4)])
def test_the_window_is_bounded_in_lines_and_in_bytes_and_stays_full(seeded, size, problem, most):
    lengths, taken = random.Random(0), []

    def entries():
        for line in range(1, 3 * most):
            taken.append(line)
            yield Entry(line, line, size, {"prompt": "a", "max_tokens": lengths.randint(1, 4)}, problem)

    answered = 0
    for progress in window.answer(seeded._engine, Instructions("simple", GREEDY), entries()):
        assert len(taken) == min(answered + most, 3 * most - 1)
        answered += len([json.loads(record.data) for record in progress.records])
    assert answered == len(taken)


def test_a_lines_last_sample_does_not_hold_the_places_of_the_others(seeded):
    fields = {"prompt": "a", "n": 200, "max_tokens": 1}
    entries = iter([Entry(line, line, 1, fields) for line in (1, 2)])
    for progress in window.answer(seeded._engine, Instructions("simple", GREEDY), entries):
        if progress.records:
            break
    assert next(entries, None) is None
