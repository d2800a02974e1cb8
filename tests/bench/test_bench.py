"""Benchmarks of the real engine, their files and their reports. No test here judges a speed."""

import base64
import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest
import tiny
from matplotlib.figure import Figure
from typer.testing import CliRunner

from pallasite import OptionError, PallasiteError, RequestError, SamplingParams
from pallasite.bench import benchmark, plots
from pallasite.bench.files import read_workload
from pallasite.bench.in_process import EngineTarget
from pallasite.bench.load import Batching, run_load
from pallasite.bench.page import as_html
from pallasite.bench.tables import as_text
from pallasite.bench.workloads import drawn_job
from pallasite.cli import app

SMALL = {"input_tokens": 80, "output_tokens": 8, "num_requests": 8}


@pytest.fixture(scope="module")
def report(llm):
    return json.loads(json.dumps(benchmark(llm, batching="all", concurrency=[1, 4], rate=500, price=1, **SMALL)))


def axes():
    return Figure().add_subplot()


def test_every_run_has_the_same_requests_and_none_finds_them_in_the_prefix_cache(report):
    runs = report["runs"]
    assert len(runs) == 9 and report["complete"] and report["peaks"]["source"] == "measured"
    assert len({(*run["input_tokens"], *run["output_tokens"]) for run in runs}) == 1
    assert sum(runs[0]["input_tokens"]) == 8 * 80 and sum(runs[0]["output_tokens"]) == 8 * 8
    assert {run["cached_tokens"] for run in runs} == {0}
    assert runs[0]["decode"]["batch_size"] == pytest.approx(1) and runs[0]["prefill"] and not runs[1]["prefill"]


@pytest.mark.parametrize(("name", "overtakes"), [("static", False), ("dynamic", False), ("continuous", True)])
def test_only_continuous_batching_lets_a_request_join_a_running_one(llm, name, overtakes):
    target = EngineTarget(llm._engine)
    requests = target.prepare([drawn_job(4, tokens) for tokens in (30, 2, 2)])
    long, _, late = run_load(target, requests, [0, 0, 0], Batching(name, 2, patience=0))
    assert (late.end < long.end) == overtakes and len(long.token_times) == 30


def test_a_files_shared_prefix_is_cached_within_each_run_alike(llm, tmp_path):
    lines = [{"prompt": "x" * 70 + end, "max_tokens": 3, "ignore_eos": True} for end in "abc"]
    (path := tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, lines)))
    runs = benchmark(llm, workload=path, concurrency=1, batching="static,continuous")["runs"]
    assert [(run["input_tokens"], run["output_tokens"]) for run in runs] == [([72] * 3, [3] * 3)] * 2
    assert [run["cached_tokens"] for run in runs] == [2 * 64] * 2


@pytest.mark.parametrize(
    ("name", "content", "prompt"),
    [
        ("a.txt", "Iron, é\r\n\r\n".encode("utf-16"), "Iron, é"),
        ("a.csv", '\ufeffPrompt;max_tokens\r\n"a\r\nb";7\r\n'.encode(), "a\nb"),
        ("a.csv", b"n,prompt,max_completion_tokens\n1,a,x\n", "a"),
        ("a.jsonl", b'{"prompt": "a", "max_tokens": 7.0}', "a"),
        ("a.jsonl", b'{"prompt": "a", "max_tokens": 9, "max_completion_tokens": 7}', "a"),
        ("a.jsonl", b'{"prompt_token_ids": [1, 2]}', [1, 2]),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "a"}]}', [{"role": "user", "content": "a"}]),
        ("a.jsonl", b'{"custom_id": "1", "url": "/v1/completions", "body": {"prompt": "a", "max_tokens": 7}}', "a"),
    ],
)
def test_files_of_batch_jobs_are_workloads(tmp_path, name, content, prompt):
    (path := tmp_path / name).write_bytes(content)
    [job] = read_workload(path, 50).jobs(9)
    assert (job.prompt, job.settings) == (prompt, {"max_tokens": 7 if b"max_tokens" in content else 50})


def test_settings_that_a_benchmark_leaves_out_are_named(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"prompt": "a", "n": 2, "chat_template_kwargs": {"think": false}}')
    with pytest.warns(UserWarning, match="n, chat_template_kwargs"):
        read_workload(path, 50)


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ('{"prompt": "a"}\n{"prompt": ', {}, "line 2 of .*not JSON"),
        ('{"text": "a"}', {}, "line 1 of .*needs a prompt"),
        ('{"prompt": "a", "max_tokens": -1}', {}, "line 1 of .*max_tokens is -1"),
        ('{"prompt": "a", "max_tokens": 9999}', {}, "line 1 of .*context is 640"),
        ('{"prompt": "a"}', {"num_requests": 2}, "has 1; lower it"),
        ("", {}, "no prompts"),
    ],
)
def test_a_bad_file_is_refused_before_anything_runs(llm, tmp_path, content, settings, message):
    (path := tmp_path / "own.jsonl").write_text(content)
    with pytest.raises(PallasiteError, match=message):
        benchmark(llm, workload=path, **settings)


def test_mistakes_are_named_and_leave_the_model_usable(llm):
    with pytest.raises(RequestError, match=r"context is 640.*input_tokens"):
        benchmark(llm, workload="short-short,long-short")
    with pytest.raises(OptionError, match="neither a file nor one of short-short"):
        benchmark(llm, workload="shrot-short")
    with pytest.raises(OptionError, match="runs on a cpu"):
        benchmark(llm, hardware="h100")
    with pytest.raises(OptionError, match="no setting 'users'"):
        benchmark(llm, users=2)
    assert llm.generate("a", SamplingParams(max_tokens=2, ignore_eos=True))[0].outputs[0].finish_reason == "length"


def test_the_plots_show_the_reports_own_figures(report):
    static = [run for run in report["runs"] if run["batching"] == "static" and run["concurrency"]]
    curve = plots.throughput_latency(report, axes()).lines[0].get_xydata().tolist()
    assert curve == [[run["output_tokens_per_second"], run["latency"]["median"]] for run in static]
    points, *_, roof = plots.roofline(report, axes()).lines
    assert list(points.get_ydata()) == [run["decode"]["flops_per_second"] for run in static]
    (left, low), (_, ridge), (_, top) = roof.get_xydata()
    assert [low / left, ridge, top] == pytest.approx(
        [report["peaks"][f"{n}_per_second"] for n in ("bytes", "flops", "flops")]
    )
    assert np.nansum(plots.lengths(report, axes()).collections[0].get_array()) == 8


def test_the_page_is_self_contained_and_users_text_stays_text(report):
    name = r"_<script>$\nothing$.csv"
    page = as_html(report | {"model": name, "runs": [run | {"workload": name} for run in report["runs"][:2]]})
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(sources) == 4 and "<script" not in page and "&lt;script&gt;" in page
    for source in sources:
        picture = base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"))
        assert ElementTree.fromstring(picture).tag.endswith("svg")


def test_the_table_has_a_column_for_each_run_and_says_where_the_peaks_come_from(report):
    text = as_text(report)
    assert len(re.findall(r"1 at once +4 at once +500 a second", text)) == 3
    assert "measured on this machine" in text and "Cost of 1M output tokens" in text


@pytest.mark.slow
def test_the_command_prints_json_and_writes_a_page_for_a_model_that_is_only_a_config(tmp_path):
    tiny.write_json(tmp_path / "config.json", tiny.LLAMA)
    sizes = "--max-num-batched-tokens 3 --max-num-seqs 3 --max-model-len 70"  # as in a plan's test, to compile once
    flags = f"--load-format dummy {sizes} --input-tokens 5 --output-tokens 1 --concurrency 2 --json"
    result = CliRunner().invoke(app, f"bench {tmp_path} {flags} --html {tmp_path}/a.html", catch_exceptions=False)
    [run] = json.loads(result.stdout)["runs"]
    assert result.exit_code == 0 and run["output_tokens"] == [1] * 8 and run["bandwidth_utilization"] is None
    assert "random weights" in (tmp_path / "a.html").read_text()


def test_a_page_that_cannot_be_written_is_refused_before_the_model_is_looked_for(tmp_path):
    with pytest.raises(OptionError, match="cannot be written"):
        CliRunner().invoke(app, f"bench {tmp_path} --html {tmp_path}/no/a.html", catch_exceptions=False)
