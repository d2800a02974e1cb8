"""Prompts made of columns, from every kind of input. No model is loaded."""

import datetime
import decimal
import gzip
import json
import random

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from pallasite import BatchError, OptionError
from pallasite.batch import json_array
from pallasite.batch.prompt_template import PromptTemplate
from pallasite.batch.source import open_source
from pallasite.batch.survey import survey_of

ROWS = [{"title": "{body}", "body": 'a, "b"\nc', "stars": 5}, {"title": "}{ {{é}}", "body": None, "stars": 1}]
CSV = 'title,body,stars\n{body},"a, ""b""\nc",5\n}{ {{é}},,1\n'


@pytest.fixture
def entries(tmp_path):
    def entries(template, content, name="a.csv"):
        if isinstance(content, pyarrow.Table):
            pyarrow.parquet.write_table(content, tmp_path / name, row_group_size=1)
        elif not isinstance(content, list):
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        input = content if isinstance(content, list) else tmp_path / name
        with open_source(input, template=template and PromptTemplate.read(template)) as source:
            survey_of(source)
            return list(source)

    return entries


def prompts(entries):
    return [entry.problem or entry.asked()["prompt"] for entry in entries]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV.GZ", gzip.compress(CSV.encode())),
        ("a.csv", "Reviews of May;;\n\n" + 'Title ;BODY;Stars\n{body};"a, ""b""\nc";5\n}{ {{é}};;1\n'),
        ("a.jsonl", "".join(json.dumps(row) + "\n" for row in ROWS)),
        ("a.json", json.dumps(ROWS)),
        ("a.json.gz", gzip.compress(json.dumps(ROWS, indent=2).encode())),
        ("a.parquet", pyarrow.Table.from_pylist(ROWS)),
        ("part-0", pyarrow.Table.from_pylist(ROWS)),
        ("list", ROWS),
        ("data frame", [ROWS[0] | {"stars": np.int64(5)}, ROWS[1] | {"body": float("nan")}]),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_every_kind_of_input_fills_a_template_alike_and_a_cells_braces_stay_text(entries, name, content):
    found = prompts(entries("{stars}: {title}|{body}", content, name))
    assert found == ['5: {body}|a, "b"\nc', "1: }{ {{é}}|"]


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{a}{a} { a }", "11 1"),
        ("{{a}} {{{a}}}", "{a} {1}"),
        ('{a} as {"x": {"y": 1}} or {}', '1 as {"x": {"y": 1}} or {}'),
        ('{{"x": {{"y": {a}}}}}', '{"x": {"y": 1}}'),
        ('{\n  "x": {a}}', '{\n  "x": 1}'),
        ("{user.name[0]} {Buyer's note} {buyer's_note}", "2 3 3"),
    ],
)
def test_a_templates_own_braces_and_odd_column_names(entries, template, prompt):
    assert prompts(entries(template, "a,user.name[0],Buyer's note\n1,2,3\n")) == [prompt]


def test_a_template_file_reads_the_same_however_it_is_saved(entries, tmp_path):
    path = tmp_path / "template.txt"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_text("Révise:\n{a}\n", encoding, newline="\r\n")
        assert prompts(entries(str(path), "a\n1\n")) == prompts(entries(path, "a\n1\n")) == ["Révise:\n1"]


def test_with_a_template_no_column_is_a_setting_and_ids_may_repeat(entries):
    found = entries("{Temperature} at {stop}", "id,Temperature,stop,prompt\n7,-3 °C,Bern,x\n7,21,Chur,y\n")
    assert [entry.asked() for entry in found] == [{"prompt": "-3 °C at Bern"}, {"prompt": "21 at Chur"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", CSV), ("a.csv", "Reviews\ntitle;body;stars\na;b;1\n"), ("a.json", json.dumps(ROWS)), ("list", ROWS)],
    ids=["csv", "title row", "json", "list"],
)
def test_an_unknown_column_is_refused_with_the_names_that_there_are(entries, name, content):
    with pytest.raises(BatchError, match=r"has \{titel\}, .* are 'title', 'body', 'stars'. Did you mean \{title\}"):
        entries("{titel}", content, name)


@pytest.mark.parametrize("template", ["absent.txt", "{{ title }}", ""])
def test_a_template_that_names_no_column_is_refused(template):
    with pytest.raises(OptionError, match="names no column"):
        PromptTemplate.read(template)


def test_a_row_that_cannot_fill_the_template_spoils_only_itself(entries):
    found = prompts(entries("{a}", [{"a": "x"}, {"b": 1}, {"a": " "}, 7, {"a": ["é", True]}]))
    assert (found[0], found[4]) == ("x", '["é", true]')
    assert "no field 'a'" in found[1] and "empty" in found[2] and "the row is 7" in found[3]


def test_parquets_own_types_become_text_and_only_a_tables_settings_are_read(entries):
    columns = {
        "prompt": ["a"],
        "max_tokens": [2.0],
        "n": [9],
        "day": [datetime.date(2024, 5, 1)],
        "time": pyarrow.array([10**18 + 1], pyarrow.timestamp("ns")),
        "price": [decimal.Decimal("1.50")],
    }
    table = pyarrow.table(columns)
    assert prompts(entries("{day} {time} {price}", table, "a.parquet")) == ["2024-05-01 2001-09-09 01:46:40 1.50"]
    assert entries(None, table, "a.parquet")[0].asked() == {"prompt": "a", "max_tokens": 2}


def test_an_array_reads_as_the_json_module_reads_it_wherever_the_pieces_end(entries, monkeypatch):
    generator = random.Random(0)
    rows = [{"prompt": "".join(generator.choices('a"\\],{é\n', k=9)), "x": [index, 1.5e10]} for index in range(20)]
    for piece in range(1, 12):
        monkeypatch.setattr(json_array, "PIECE", piece)
        found = entries(None, json.dumps([*rows, 123456, "last"], indent=piece % 3 or None), "a.json")
        assert [entry.fields for entry in found] == [*rows, {}, {"prompt": "last"}] and "123456" in found[-2].problem
