"""A table of answers: in the input's order, whole or absent, and resumed like any other job."""

import csv
import datetime
import json
import resource
import shutil
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pydantic
import pytest
from typer.testing import CliRunner

from pallasite import BatchError, OptionError, SamplingParams, StructuredOutputsParams, run_batch
from pallasite.batch.answer_shape import answer_columns, is_whole_answer
from pallasite.cli import app

RELEASED = Path(__file__).parent / "released"
SHORT = SamplingParams(max_tokens=3, temperature=0)
OWN = ["generated_text", "finish_reason", "num_input_tokens", "num_generated_tokens", "error"]
FIELDS = {"label": {"enum": ["good", "bad"]}, "stars": {"type": "integer", "minimum": 1, "maximum": 5}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}


@pytest.fixture
def job(job):
    job.input, job.output = job.folder / "in.csv", job.folder / "out.csv"
    job.journal = job.folder / "out.csv.records"
    return job.write(["Title,label", *(f"Iron {index},x{index}" for index in range(6))])


def table(path):
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="," if path.suffix == ".csv" else "\t"))


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet"])
def test_rows_come_in_input_order_with_their_cells_as_written(job, seeded, suffix):
    job.write(["ID;Prompt;Max Tokens;error", "007;Iron;9;a", "008;;1;b", '009;"Gold\n""é""";1,0;c'])
    job.output = job.output.with_suffix(suffix)
    with pytest.warns(UserWarning, match="Line 3"):
        summary = job.run(SHORT)
    rows = table(job.output)
    assert list(rows[0]) == ["ID", "Prompt", "Max Tokens", "input_error", *OWN]
    assert [list(row.values())[:4] for row in rows] == [
        ["007", "Iron", "9", "a"],
        ["008", "", "1", "b"],
        ["009", 'Gold\n"é"', "1,0", "c"],
    ]
    (expected,) = seeded.generate("Iron", SamplingParams(max_tokens=9, temperature=0))
    assert rows[0]["generated_text"].removeprefix("'") == expected.outputs[0].text.removeprefix("'")
    assert [bool(row["error"]) for row in rows] == [False, True, False]
    assert summary.num_cut_off == job.run(SHORT).num_cut_off == 2 and "2 cut off by max_tokens" in str(summary)


def test_a_cell_that_a_spreadsheet_would_run_stays_text(job):
    formulas, harmless = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =A1", "\tx"], ["-5", "+1.5e3", "-", "a=b"]
    job.input = [{"=name": cell} for cell in formulas + harmless]
    job.run(SamplingParams(max_tokens=9), template="Is {=name}", choices=["=a", "=b"])
    rows = table(job.output)
    assert [row["'=name"] for row in rows] == ["'" + cell for cell in formulas] + harmless
    assert {row["generated_text"] for row in rows} <= {"'=a", "'=b"}


def test_a_table_from_excel_gets_the_mark_that_excel_needs(job):
    job.input.write_text("prompt\né\n", "utf-8-sig")
    job.run(SHORT)
    assert job.output.read_bytes().startswith("prompt,".encode("utf-8-sig"))


def test_answers_cut_inside_the_schema_fail_and_a_retry_with_more_tokens_makes_columns_of_them(job):
    def run(max_tokens, **keywords):
        return job.run(SamplingParams(max_tokens=max_tokens), template="{title}", json_schema=SCHEMA, **keywords)

    summary = run(4)
    assert (summary.num_errors, summary.num_cut_off) == (6, 6)
    assert all("--retry-errors" in row["error"] and not row["label"] for row in table(job.output))
    assert all(row["generated_text"].startswith("{") for row in table(job.output))
    with pytest.raises(BatchError, match=r"max_tokens was 4, not 90.*add --retry-errors"):
        run(90)
    with pytest.raises(BatchError, match="max_tokens was 4, not 3"):
        run(3, retry_errors=True)
    assert run(90, retry_errors=True, limit=2).num_errors == 4
    mended = table(job.output)[:2]
    summary = run(90, retry_errors=True)
    assert (summary.num_errors, summary.num_cut_off, summary.num_resumed) == (0, 0, 2)
    rows = table(job.output)
    assert rows[:2] == mended and list(rows[0]) == ["Title", "input_label", "label", "stars", *OWN]
    for index, row in enumerate(rows):
        assert json.loads(row["generated_text"]) == {"label": row["label"], "stars": int(row["stars"])}
        assert row["input_label"] == f"x{index}"
    assert run(90).num_resumed == 6


def test_a_retry_keeps_the_other_records_of_a_jsonl_job_to_the_byte(job):
    job.input, job.output = [{"prompt": "a"}, {"prompt": "b", "top_p": 7}, {"prompt": "c"}], job.folder / "out.jsonl"
    job.run(SHORT)
    before = job.output.read_bytes().splitlines()
    summary = job.run(SHORT, retry_errors=True)
    assert (summary.num_resumed, summary.num_errors, summary.num_generated_tokens) == (2, 1, 0)
    assert sorted(job.output.read_bytes().splitlines()) == sorted(before)


def test_a_limit_tries_the_first_rows_and_the_full_job_goes_on_from_there(job):
    params = SamplingParams(max_tokens=3)
    run_batch(job.input, unbroken := job.folder / "unbroken.csv", job.model, params, template="{Title}")
    summary = job.run(params, template="{Title}", limit=2)
    assert table(job.output) == table(unbroken)[:2] and summary.num_remaining == 4 and "4 left" in str(summary)
    assert job.run(params, template="{Title}").num_resumed == 2
    job.run(params, template="{Title}", limit=1)
    assert job.output.read_bytes() == unbroken.read_bytes()
    with pytest.raises(BatchError, match=r"template was .*delete this one and out\.csv\.records"):
        job.run(params, template="{Title}!")


def test_parquet_keeps_the_inputs_types_and_gives_the_answers_theirs(job):
    columns = {
        "text": pyarrow.array(["a", "b", "a"]).dictionary_encode(),
        "label": pyarrow.array([1, None, 3], pyarrow.int8()),
        "time": pyarrow.array([1, 2, 3], pyarrow.timestamp("ns", "UTC")),
        "nested": [{"day": datetime.date(2024, 5, 1), "data": b"\xff"}] * 3,
    }
    job.input, job.output = job.folder / "in.parquet", job.folder / "out.parquet"
    pyarrow.parquet.write_table(original := pyarrow.table(columns), job.input)
    for limit in (2, 3):
        job.run(SamplingParams(max_tokens=90), template="{text}", json_schema=SCHEMA, limit=limit)
        written = pyarrow.parquet.read_table(job.output)
        assert written.select(range(4)).rename_columns(list(columns)).equals(original.slice(0, limit))
    assert written.column_names[:6] == ["text", "input_label", "time", "nested", "label", "stars"]
    assert written["stars"].to_pylist() == [json.loads(text)["stars"] for text in written["generated_text"].to_pylist()]
    assert written["error"].type == pyarrow.string()


def test_a_parquet_columns_type_holds_all_its_values(job):
    job.output = job.folder / "out.parquet"
    job.input = [
        {"prompt": "a", "number": 1, "mixed": 1, "tags": [], "huge": 2**70, "odd": "\ud800"},
        {"prompt": "b", "number": 0.5, "mixed": {"a": 1}, "tags": ["x"], "late": True},
    ]
    job.run(SHORT)
    written = pyarrow.parquet.read_table(job.output).drop_columns(["prompt", *OWN]).to_pydict()
    assert written == {
        "number": [1.0, 0.5],
        "mixed": ["1", '{"a": 1}'],
        "tags": [[], ["x"]],
        "huge": [str(2**70), None],
        "odd": ["\\ud800", None],
        "late": [None, True],
    }


def test_openai_requests_make_a_table_too(job, seeded):
    job.input = [{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "Iron"}}]
    job.output = job.folder / "out.parquet"
    assert job.run(SHORT).num_cut_off == 1
    assert table(job.output)[0]["generated_text"] == seeded.generate("Iron", SHORT)[0].outputs[0].text


def test_a_full_disk_leaves_the_earlier_table_whole_and_loses_no_answer(job):
    job.run(SHORT, template="{Title}", limit=2)
    earlier, earlier_job = job.output.read_bytes(), (job.folder / "out.csv.job").read_bytes()
    job.run(SHORT, template="{Title}")
    whole, limits = job.output.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    job.output.write_bytes(earlier)
    (job.folder / "out.csv.job").write_bytes(earlier_job)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole) - 9, limits[1]))
    try:
        with pytest.raises(BatchError, match="answers are kept"):
            job.run(SHORT, template="{Title}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert job.output.read_bytes() == earlier and not list(job.folder.glob(".*"))
    assert job.run(SHORT, template="{Title}").num_resumed == 6 and job.output.read_bytes() == whole


def test_a_table_that_someone_wrote_or_corrected_is_never_overwritten(job):
    job.output.write_text("precious")
    with pytest.raises(BatchError, match="no job wrote it"):
        job.run(SHORT, template="{Title}")
    job.output.unlink()
    job.run(SHORT, template="{Title}")
    whole = job.output.read_bytes()
    job.output.write_bytes(corrected := whole.replace(b"x1", b"y1"))
    with pytest.raises(BatchError, match="not as this job left it"):
        job.run(SHORT, template="{Title}")
    assert job.output.read_bytes() == corrected
    job.output.unlink()
    assert job.run(SHORT, template="{Title}").num_resumed == 6 and job.output.read_bytes() == whole


def test_a_job_of_version_1_goes_on_as_json_lines_though_it_is_named_like_a_table(job):
    shutil.copytree(RELEASED / "version_1", job.folder, dirs_exist_ok=True)
    for suffix in ("", ".job"):
        (job.folder / f"out.jsonl{suffix}").rename(job.folder / f"out.csv{suffix}")
    params = SamplingParams(max_tokens=4, temperature=0.8, stop=["zz"])
    with pytest.warns(UserWarning, match="JSON lines, whatever its name|Line 3"):
        job.run(params, job.folder / "model", seed=11, dtype="float32", max_num_seqs=4)
    assert job.records() == json.loads((job.folder / "expected.json").read_text())


def test_a_table_job_that_version_2_left_half_done_resumes(job):
    """Never regenerate these files: they stand for those on users' disks."""
    shutil.copytree(RELEASED / "version_2", job.folder, dirs_exist_ok=True)
    keywords = {"template": "Rate {Title}", "json_schema": SCHEMA, "dtype": "float32", "max_num_seqs": 4}
    summary = job.run(SamplingParams(max_tokens=50, temperature=0), RELEASED / "version_1" / "model", **keywords)
    assert (summary.num_records, summary.num_resumed, summary.num_errors) == (5, 3, 0)
    assert table(job.output) == table(job.folder / "expected.csv")


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"json_schema": "absent.json"}, "absent.json cannot be read"),
        ({"json_schema": '{"type": '}, "not JSON"),
        ({"json_schema": {"label": "good"}}, "no JSON schema"),
        ({"json_schema": SCHEMA, "choices": ["a", "b"]}, "only one of"),
        ({"limit": 0}, "at least 1"),
    ],
)
def test_a_wrong_shape_or_limit_is_refused_before_any_file_is_made(job, keywords, cause):
    with pytest.raises(OptionError, match=cause):
        job.run(template="{Title}", **keywords)
    assert list(job.folder.iterdir()) == [job.input]


def test_columns_are_found_through_references_and_alternatives():
    class Review(pydantic.BaseModel):
        score: float | None
        replies: list["Review"]

    expected = {"score": {"number", "null"}, "replies": {"array"}}
    assert answer_columns(StructuredOutputsParams(json=Review)) == expected


@pytest.mark.parametrize(
    ("shape", "text", "reason", "is_whole"),
    [
        ({"json": SCHEMA}, '{"a": 1}', "length", True),
        ({"json": SCHEMA}, '{"a": ', "stop", False),
        ({"json": {"type": "integer"}}, "12", "length", False),
        ({"choice": ["no", "none"]}, "no", "length", False),
        ({"choice": ["no", "none"]}, "no", "stop", True),
        ({"choice": ["no", "yes"]}, "no", "length", True),
    ],
)
def test_an_answer_is_whole_if_no_more_of_it_could_have_followed(shape, text, reason, is_whole):
    assert is_whole_answer(StructuredOutputsParams(**shape), text, reason) == is_whole


def test_the_command_takes_choices_with_commas_or_one_by_one(job, tiny_folder, monkeypatch):
    def run_on_loaded(input, output, model, sampling, *, template, choices, limit, **unused):
        return run_batch(input, output, job.model, sampling, template=template, choices=choices, limit=limit)

    monkeypatch.setattr("pallasite.run_batch", run_on_loaded)
    for flags, choices in [(["a, b"], {"a", "b"}), (["a, b", "--choices", "c, d"], {"a, b", "c, d"})]:
        job.output = job.folder / f"{len(flags)}.csv"
        result = CliRunner().invoke(app, job.arguments(tiny_folder, "--template={Title}", "--choices", *flags))
        assert result.exit_code == 0 and {row["generated_text"] for row in table(job.output)} <= choices


@pytest.mark.slow
def test_a_table_job_on_ray_gives_the_table_of_a_local_one(job, tiny_folder):
    keywords = {"template": "{Title} <|im_end|>", "json_schema": SCHEMA}
    run_batch(job.input, local := job.folder / "local.csv", job.model, SamplingParams(max_tokens=90), **keywords)
    job.run(SamplingParams(max_tokens=4), limit=2, **keywords)
    keywords |= {"retry_errors": True, "ray": "local", "seed": 7, "max_num_batched_tokens": 64, "max_num_seqs": 64}
    assert job.run(SamplingParams(max_tokens=90), tiny_folder, **keywords).num_errors == 0
    assert job.output.read_bytes() == local.read_bytes()
