"""What all commands have in common. No model is loaded."""

import functools
import re

import pytest
import typer.main
from typer.testing import CliRunner

from pallasite import OptionError
from pallasite.cli import app, batch, bench, compress, doctor, evaluate, generate, plan, serve
from pallasite.cli.flags import with_settings
from pallasite.runtime.config.options import DEFAULT_MODEL

REST = {
    generate.generate: ["Hi there"],
    generate.chat: [],
    serve.serve: [],
    batch.batch: ["in.csv", "-o", "out.csv"],
    bench.bench: [],
    plan.plan: ["--hardware", "a10"],
    compress.compress: ["-o", "small"],
    evaluate.evaluate: ["--text", "a.txt"],
    doctor.doctor: [],
}


def received(command, *arguments):
    """The keywords that the command would be called with."""
    calls, lone = [], typer.Typer()
    lone.command()(with_settings(functools.wraps(command)(lambda **values: calls.append(values))))
    result = CliRunner().invoke(lone, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return calls[0]


@pytest.mark.parametrize("command", REST, ids=lambda command: command.__name__)
def test_every_command_takes_its_model_both_ways(command):
    as_argument = received(command, "my/model", *REST[command])
    assert as_argument["model"] == "my/model"
    assert as_argument == received(command, *REST[command], "--model", "my/model")
    with pytest.raises(OptionError, match="two models"):
        received(command, "one", *REST[command], "-m", "other")


def test_a_lone_argument_is_the_prompt_and_a_missing_model_is_named():
    values = received(generate.generate, "Hi")
    assert (values["prompt"], values["model"]) == ("Hi", DEFAULT_MODEL)
    with pytest.raises(OptionError, match="in quotes"):
        received(generate.generate, "Hi", "there", "-m", "my/model")
    with pytest.raises(OptionError, match="model is missing"):
        received(serve.serve)


@pytest.mark.parametrize("line", ["doctor", "eval model --text a.txt"])
@pytest.mark.parametrize("flag", ["--tool-call-parser", "--generation-config"])
def test_a_flag_that_a_command_would_ignore_is_refused(line, flag):
    result = CliRunner().invoke(app, [*line.split(), flag, "2"])
    assert result.exit_code == 2 and "No such option" in result.output


@pytest.mark.parametrize(("name", "command"), [("doctor", doctor.doctor), ("eval", evaluate.evaluate)])
def test_a_flag_that_the_first_release_ignored_is_hidden_and_warned_of(name, command):
    without = received(command, "my/model", *REST[command])
    with pytest.warns(UserWarning, match="--max-num-seqs does not apply"):
        assert received(command, "my/model", *REST[command], "--max-num-seqs", "2") == without
    assert "--max-num-seqs" not in CliRunner().invoke(app, [name, "--help"], env={"COLUMNS": "200"}).output


def test_help_shows_the_common_flags_before_the_others():
    text = CliRunner().invoke(app, ["batch", "--help"], env={"COLUMNS": "200"}).output
    flags = re.findall(r"^\W+(--[a-z-]+)", text, re.MULTILINE)
    common, rare = ("--template", "--max-tokens", "--quantization"), ("--ray", "--min-p", "--process-id")
    assert max(map(flags.index, common)) < min(map(flags.index, rare))
