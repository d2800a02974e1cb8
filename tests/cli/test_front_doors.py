"""The command line, and the shape of the package."""

import ast
import dataclasses
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tiny import random_prompt
from typer.testing import CliRunner

from pallasite import LLM, SamplingParams
from pallasite.cli import app
from pallasite.cpu_kernels import library
from pallasite.runtime.config.options import EngineOptions

ROOT = Path(__file__).parents[2]
GREEDY = SamplingParams(temperature=0, max_tokens=9)


def python(tmp_path, *arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=tmp_path, timeout=120)


@pytest.fixture
def run(tiny_folder):
    flags = f"-m {tiny_folder} --temperature 0 --max-tokens 9 --max-num-batched-tokens 64 --max-num-seqs 64".split()
    return lambda *arguments, input=None: CliRunner().invoke(app, [*arguments, *flags], input, catch_exceptions=False)


def answer(llm, *turns):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
    return llm.chat(messages, GREEDY)[0].outputs[0].text


def test_generate_prints_the_answer_to_stdout_and_the_speed_to_stderr(run, llm):
    result = run("generate", "Hi")
    assert result.stdout_bytes.decode() == answer(llm, "Hi") + "\n" and "tokens/s" in result.stderr
    assert run("generate", "Hi", "--raw").stdout_bytes.decode() == llm.generate("Hi", GREEDY)[0].outputs[0].text + "\n"
    assert run("generate", "-", input="Hi".encode("utf-16")).stdout == result.stdout


def test_chat_remembers_its_turns_until_cleared_and_outlives_a_mistake(run, llm):
    result = run("chat", input=f"Hi\n\n{'x' * 700}\nMore\n/clear\nMore\n")
    first = answer(llm, "Hi")
    assert result.stdout_bytes.decode() == f"{first}\n{answer(llm, 'Hi', first, 'More')}\n{answer(llm, 'More')}\n"
    assert "the context is 640" in result.stderr


def test_doctor_names_the_kernels_and_the_reason():
    report = CliRunner().invoke(app, ["doctor"]).stdout
    assert f"native CPU kernels ({library.fastest_instruction_set()}," in report and "can run: portable" in report


def test_without_the_native_library_plain_xla_serves_and_says_so(tiny_folder, llm, monkeypatch):
    def missing(name):
        raise library.UnavailableError("no compiler")

    monkeypatch.setattr(library, "open_build", missing)
    with pytest.warns(UserWarning, match="plain XLA.*no compiler") as caught:
        plain = LLM(tiny_folder, max_num_batched_tokens=32)
        np.testing.assert_allclose(plain.score(random_prompt(90)), llm.score(random_prompt(90)), atol=2e-3)
    assert len(caught) == 1 and "no compiler" in CliRunner().invoke(app, ["doctor"]).stdout


def test_a_mistake_is_one_line_and_no_traceback(tmp_path):
    result = python(tmp_path, "-m", "pallasite", "generate", "Hi", "--top-p", "7")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == "error: top_p is 7.0, but must be a number from 0 to 1\n"


def test_help_answers_without_importing_jax(tmp_path):
    result = python(tmp_path, "-X", "importtime", "-m", "pallasite", "generate", "--help")
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "quantization" in result.stdout
    assert "typer" in imported and "jax" not in imported


def test_the_reference_documents_every_setting():
    reference = (ROOT / "docs/reference.md").read_text()
    names = [field.name for settings in (EngineOptions, SamplingParams) for field in dataclasses.fields(settings)]
    assert [name for name in names if f"`{name}`" not in reference] == []


def test_imports_run_down_the_folders_and_never_up():
    levels = {"pallasite": 0, "runtime": 1, "model": 2, "sharding": 3, "pallas_kernels": 4, "cpu_kernels": 4}
    for folder, level in levels.items():
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    for alias in node.names:
                        package, *rest = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
                        target = rest[0] if rest and rest[0] in levels else "pallasite"
                        assert package != "pallasite" or target == folder or levels[target] > level, path
