"""Each line is answered exactly once, whatever stops the job; and no two jobs ever share an output."""

import contextlib
import json
import os
import resource
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import tiny
from safetensors.numpy import save_file
from typer.testing import CliRunner

from pallasite import BatchError, OptionError, SamplingParams, run_batch
from pallasite.batch.output import Output
from pallasite.cli import app
from pallasite.interrupts import keep_dropped_interrupts
from pallasite.runtime.engine import Engine

PARAMS = SamplingParams(max_tokens=3)
RELEASED = Path(__file__).parent / "released" / "version_1"
OPENAI = [{"custom_id": "é" + id, "url": "/v1/completions", "body": {"prompt": "a"}} for id in "12"]


def prompts(count):
    return [{"id": index, "prompt": f"é {index}"} for index in range(count)]


@pytest.fixture
def no_loading(monkeypatch):
    return lambda: monkeypatch.setattr(Engine, "__init__", lambda *arguments: pytest.fail("a model was loaded"))


def test_a_write_torn_at_any_byte_resumes_to_the_same_records(job):
    job.write(prompts(2)).run(SamplingParams(max_tokens=1))
    whole = job.output.read_bytes()
    for cut in range(len(whole) + 1):
        job.output.write_bytes(whole[:cut] + b"\0" * 9 * (cut % 5 == 1))  # a power cut may leave NULs
        assert job.run(SamplingParams(max_tokens=1)).num_resumed == whole[:cut].count(b"\n")
        assert job.output.read_bytes() == whole


def test_an_openai_record_torn_at_any_byte_is_dropped(job):
    job.write(OPENAI).run(PARAMS)
    whole = job.output.read_bytes()
    for cut in range(len(whole) + 1):
        job.output.write_bytes(whole[:cut])
        with contextlib.closing(Output(job.output, "start over")) as output:
            output.recover(last_line=2)
        assert [line in output.done for line in (1, 2)] == [whole[:cut].count(b"\n") >= line for line in (1, 2)]
        assert job.output.read_bytes() == whole[: whole.rfind(b"\n", 0, cut) + 1]


def test_a_kill_while_the_job_file_is_written_does_no_harm(job):
    job.output.touch()
    job.job_file.write_text('{"format_ver')
    assert job.write(prompts(2)).run(PARAMS).num_records == job.run(PARAMS).num_resumed == 2


@pytest.mark.slow
def test_killed_and_stopped_processes_end_with_the_records_of_an_unbroken_run(job, tiny_folder):
    job.write(prompts(1500)).run(PARAMS)
    expected, flags = job.records(), ("--max-tokens=3", "--seed=7")
    job.output.unlink()
    for stop, status in ((signal.SIGKILL, -9), (signal.SIGTERM, 143)):
        before = job.output.read_bytes().count(b"\n") if job.output.exists() else 0
        process = job.start(tiny_folder, *flags)
        job.wait_for_records(before + 100)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(BatchError, match="another job is writing"):
            job.run(PARAMS)
        process.send_signal(stop)
        process.send_signal(signal.SIGCONT)
        assert process.wait(60) == status
    assert "the same command resumes" in process.stderr.read()
    assert 200 <= job.run(PARAMS).num_resumed < 1500 and job.records() == expected


def test_a_stop_that_lands_in_a_finalizer_is_not_lost(job, tiny_folder, monkeypatch):
    class Unlucky:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("sys.unraisablehook", sys.__unraisablehook__)  # pytest may have replaced the package's
    keep_dropped_interrupts()
    monkeypatch.setattr("pallasite.run_batch", lambda *arguments, **keywords: (bool(Unlucky()), time.sleep(30)))
    assert CliRunner().invoke(app, job.arguments(tiny_folder)).exit_code == 143


def test_a_full_disk_stops_the_job_with_whole_records_and_it_resumes(job):
    job.write(prompts(200)).run(PARAMS)
    expected, limits = job.records(), resource.getrlimit(resource.RLIMIT_FSIZE)
    job.output.unlink()
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))  # as a full disk does, it lets a part through
    try:
        with pytest.raises(BatchError, match=r"cannot be written.*make room"):
            job.run(PARAMS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert 0 < len(job.records()) == job.run(PARAMS).num_resumed < 200 and job.records() == expected


def test_deleting_records_has_just_those_lines_answered_again(job):
    job.write(prompts(6)).run(PARAMS)
    expected = job.records()
    job.output.write_bytes(b"".join(job.output.read_bytes().splitlines(keepends=True)[1::2]))
    assert job.run(PARAMS).num_resumed == 3 and job.records() == expected


def test_another_input_model_or_setting_is_refused_before_loading(job, tiny_folder, tmp_path, no_loading):
    job.write(prompts(2)).run(PARAMS)
    job.output.write_bytes(kept := job.output.read_bytes()[:-5])
    no_loading()
    tuned, tensors = shutil.copytree(tiny_folder, tmp_path / "tuned"), tiny.llama_tensors(tiny.LLAMA)
    tensors["model.layers.1.self_attn.v_proj.weight"] *= 2
    save_file(tensors, tuned / "model.safetensors")
    retemplated = shutil.copytree(tiny_folder, tmp_path / "retemplated")
    (retemplated / "chat_template.jinja").write_text("{{ messages }}")
    for change, cause in [
        ({"model": tuned}, "another model"),
        ({"model": retemplated}, "another model"),
        ({"seed": 8}, "seed was 7, not 8"),
        ({"quantization": "int8"}, 'quantization was the default, not "int8"'),
        ({"sampling_params": None}, "max_tokens was 3, not the default"),
        ({"chat": True}, "chat was the default, not true"),
    ]:
        with pytest.raises(BatchError, match=cause):
            job.run(**{"sampling_params": PARAMS, "model": tiny_folder, "seed": 7} | change)
    with pytest.raises(BatchError, match="another input"):
        job.write(prompts(3)).run(PARAMS)
    assert job.output.read_bytes() == kept


def test_harmless_changes_resume_and_a_complete_job_loads_no_model(job, tmp_path, no_loading):
    job.write(prompts(2)).run(PARAMS)
    no_loading()
    (moved := tmp_path / "moved").mkdir()
    (moved / "renamed.jsonl").write_text(job.input.read_text(), "utf-16", newline="\r\n")
    for path in (job.output, job.job_file):
        path.rename(moved / path.name)
    model, options = tiny.write_llama(moved / "model", shards=3), {"max_num_seqs": 2, "kernels": "xla", "seed": 7}
    assert run_batch(moved / "renamed.jsonl", moved / "out.jsonl", model, PARAMS, **options).num_resumed == 2


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"my notes", "line 1 of .* is no record"),
        (lambda data: data[:20] + b"\n" + data, "line 1 of .* is no record"),
        (lambda data: data.replace(b'"line": 2', b'"line": 99'), "is no record"),
        (lambda data: data + data, "line 3 of .* again"),
        (lambda data: data.replace("é".encode(), b"other"), "does not answer a line of"),
    ],
)
def test_an_output_with_foreign_content_is_refused_and_left_alone(job, damage, cause):
    job.write(prompts(2)).run(PARAMS)
    job.output.write_bytes(damaged := damage(job.output.read_bytes()))
    with pytest.raises(BatchError, match=cause):
        job.run(PARAMS)
    assert job.output.read_bytes() == damaged


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "no out.jsonl.job"), ("[", "damaged"), ('{"format_version": 3}', "upgrade")]
)
def test_an_output_needs_a_job_file_that_this_release_reads(job, content, cause):
    job.write(prompts(1)).output.write_text("precious\n")
    if content:
        job.job_file.write_text(content)
    with pytest.raises(BatchError, match=cause):
        job.run(PARAMS)
    assert job.output.read_text() == "precious\n"


def test_wrong_paths_and_options_are_refused_before_loading(job, tiny_folder, no_loading):
    no_loading()
    os.link(job.write(prompts(1)).input, link := job.folder / "link")
    os.mkfifo(pipe := job.folder / "pipe")
    for input, output, cause in [
        (job.input, link, "overwrite the input"),
        (job.input, job.folder, "not a regular file"),
        (job.input, job.folder / "absent" / "out.jsonl", "cannot be written"),
        (job.folder / "absent", job.output, "cannot be read"),
        (pipe, job.output, "not a regular file"),
    ]:
        with pytest.raises(BatchError, match=cause):
            run_batch(input, output, tiny_folder)
    for keywords, cause in [
        ({"model": tiny_folder, "replicas": 2}, "add --ray"),
        ({"model": tiny_folder, "ray": "local", "replicas": 0}, "at least 1"),
        ({"model": tiny_folder, "max_tokens": 2}, "no option 'max_tokens'"),
        ({"seed": 1}, "already loaded"),
    ]:
        with pytest.raises(OptionError, match=cause):
            job.run(**keywords)
    assert not job.output.exists()


def test_a_job_that_version_1_left_half_done_resumes(job):
    """Never regenerate these files: they stand for those on users' disks."""
    shutil.copytree(RELEASED, job.folder, dirs_exist_ok=True)
    job.input, before = job.folder / "in.csv", job.output.read_bytes()
    params = SamplingParams(max_tokens=4, temperature=0.8, stop=["zz"])
    with pytest.warns(UserWarning, match="Line 3"):
        summary = job.run(params, job.folder / "model", seed=11, dtype="float32", max_num_seqs=4)
    assert (summary.num_records, summary.num_errors, summary.num_resumed) == (6, 1, 3)
    assert job.output.read_bytes().startswith(before[: before.rindex(b"\n") + 1])
    assert job.records() == json.loads((job.folder / "expected.json").read_text())
