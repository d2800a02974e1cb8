"""A program written against the first release still runs, and the reports that it stored are still read."""

import json

import pytest
from matplotlib.figure import Figure
from released import interface

from pallasite import LLM
from pallasite.bench import plots

RELEASED = json.loads(interface.STORED.read_text())
FAMILIES = [pytest.param(each, marks=() if each == "llama3" else pytest.mark.exhaustive) for each in interface.FAMILIES]
POSITIONAL = "POSITIONAL_OR_KEYWORD"
RESPELLED_DEFAULTS = {"LLM.chat": {"add_generation_prompt": "None"}}  # still true, unless a newer keyword is set


@pytest.fixture(scope="module")
def llm(tiny_folder):
    return LLM(tiny_folder, **interface.SMALL)


def key_paths(value, path=""):
    if isinstance(value, list):
        return {found for item in value for found in key_paths(item, f"{path}[]")}
    if isinstance(value, dict):
        return {path} | {found for key, item in value.items() for found in key_paths(item, f"{path}.{key}")}
    return {path}


def test_every_call_takes_what_it_took():
    now = interface.signatures()
    assert RELEASED["signatures"].keys() <= now.keys()
    for name, parameters in RELEASED["signatures"].items():
        positional = [each for each in parameters if each[1] == POSITIONAL]
        assert now[name][: len(positional)] == positional, name
        defaults = {keyword: default for keyword, _, default in parameters} | RESPELLED_DEFAULTS.get(name, {})
        assert defaults.items() <= {keyword: default for keyword, _, default in now[name]}.items(), name
        added = [each for each in now[name] if each[0] not in defaults]
        assert all(default is not None or kind.startswith("VAR_") for _, kind, default in added), name


def test_every_command_has_its_flags_and_their_defaults():
    now = interface.flags()
    for command, flags in RELEASED["flags"].items():
        assert flags.keys() <= now[command].keys(), command
        changed = {flag for flag in flags if flags[flag] != now[command][flag]}
        assert changed <= {"--model", "-m"}, command  # their default is applied later, as test_commands.py shows


@pytest.mark.parametrize("family", FAMILIES)
def test_the_parameters_of_the_flax_model_keep_their_paths_and_shapes(family, tmp_path):
    assert interface.parameter_shapes(tmp_path, family) == RELEASED["parameters"][family]


@pytest.mark.slow
def test_routes_fields_and_metrics_remain(tiny_folder):
    now = interface.http(tiny_folder)
    for name, parts in RELEASED["http"].items():
        assert set(parts) <= set(now[name]), name


@pytest.mark.slow
def test_a_seed_draws_the_same_tokens(llm):
    assert interface.seeded_tokens(llm) == RELEASED["seeded_tokens"]


def test_a_plan_has_the_keys_of_version_1():
    now = interface.plan_report()
    assert now["version"] == 1 and key_paths(RELEASED["plan_version_1"]) <= key_paths(now)


@pytest.mark.slow
def test_a_benchmark_has_the_keys_of_version_1_and_a_stored_one_is_plotted(llm):
    stored, now = RELEASED["bench_version_1"], interface.bench_report(llm)
    assert now["version"] == 1 and key_paths(stored) <= key_paths(now)
    for plot in (plots.throughput_latency, plots.roofline, plots.lengths):
        assert plot(stored, Figure().add_subplot()).has_data()
