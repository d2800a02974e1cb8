"""Files as people save them read like clean ones, or are refused by cause. No model is loaded."""

import csv
import gzip
import io
import json
import random

import pytest

from pallasite import BatchError
from pallasite.batch.entries import MAX_LINE
from pallasite.batch.source import open_source
from pallasite.batch.survey import survey_of

PROMPTS = ["Café, crème; brûlée", 'Say "hi"', "岩石 🪨\u2028end"]
CLEAN = {
    "a.jsonl": "".join(json.dumps({"prompt": prompt}, ensure_ascii=False) + "\n" for prompt in PROMPTS),
    "a.json": json.dumps([{"prompt": prompt} for prompt in PROMPTS], ensure_ascii=False, indent=1),
    "a.txt": "".join(prompt + "\n" for prompt in PROMPTS),
    "a.csv": f'id,prompt\n1,"{PROMPTS[0]}"\n2,"Say ""hi"""\n3,{PROMPTS[2]}\n',
    "a.tsv": "id\tprompt\n" + "".join(f"{id}\t{prompt}\n" for id, prompt in enumerate(PROMPTS)),
}
SAVED = {
    "clean": str.encode,
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \r\n")).encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "joined files": lambda text: b"".join(line.encode("utf-8-sig") + b"\n" for line in text.split("\n")) + b"\x1a",
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, format=None):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        with open_source(path, format) as source:
            survey_of(source)
            return list(source)

    return read


@pytest.mark.parametrize("name", CLEAN)
def test_every_way_of_saving_reads_like_the_clean_file(read, name):
    for way, save in SAVED.items():
        if (name, way) == ("a.json", "joined files"):  # an array cannot be joined from parts
            continue
        entries = read(name, save(CLEAN[name]))
        assert [(e.index, e.fields["prompt"], e.problem) for e in entries] == [
            (index, prompt, None) for index, prompt in enumerate(PROMPTS)
        ], way


@pytest.mark.parametrize(
    "text",
    [
        'prompt,temperature,max_tokens\n"a, b",0.5,3\nc,,\n',
        "PROMPT;Temperature;Max Tokens\na, b;0,5;3\n;;\nc;;\n",
        'sep=,\nMy prompts,,\n\n Prompt , temperature, max_tokens,\n"a, b", .5, 3.0,\nc\n',
        "prompt\ttemperature\tmax-tokens\na, b\t5e-1\t3\nprompt\ttemperature\tmax_tokens\nc\t\t\n",
    ],
)
def test_a_table_reads_the_same_in_every_spreadsheets_dialect(read, text):
    assert [entry.fields for entry in read("a.csv", text)] == [
        {"prompt": "a, b", "temperature": 0.5, "max_tokens": 3},
        {"prompt": "c", "temperature": None, "max_tokens": None},
    ]


def test_whatever_the_csv_module_writes_is_read_back_with_its_line_numbers(read):
    generator = random.Random(0)
    for delimiter in ",;\t|":
        prompts = ["x" + "".join(generator.choices('ab ,;\t|"\n', k=12)) for _ in range(50)] + ["long" * 50_000]
        csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("n", "prompt"), *enumerate(prompts)])
        entries = read("a.csv", text.getvalue())
        assert [entry.fields for entry in entries] == [{"n": str(n), "prompt": p} for n, p in enumerate(prompts)]
        assert [entry.line for entry in entries] == [2 + n + "".join(prompts[:n]).count("\n") for n in range(51)]


def test_a_role_may_be_typed_in_any_case_and_the_record_keeps_it_as_typed(read):
    messages = [{"role": role, "content": " User"} for role in ("System", " USER ", "Observation")]
    [entry] = read("a.jsonl", json.dumps({"messages": messages}))
    assert entry.asked()["messages"] == [
        {"role": role, "content": " User"} for role in ("system", "user", "Observation")
    ]
    assert entry.fields["messages"] == messages


def test_a_lone_column_and_tsv_need_no_quotes(read):
    prompts = ["a, b; c", '"Hi" he said']
    assert [entry.fields["prompt"] for entry in read("a.csv", "prompt\n" + "\n".join(prompts))] == prompts
    assert read("a.tsv", 'prompt\tid\n"Hi" he said\t1\n')[0].fields == {"prompt": prompts[1], "id": "1"}


@pytest.mark.parametrize(
    ("name", "bad", "cause"),
    [
        ("a.jsonl", b'{"prompt": "cut', "not JSON"),
        ("a.jsonl", b'"text"', "not a JSON object"),
        ("a.jsonl", b'{"prompt": "caf\xe9"}', "not UTF-8"),
        ("a.jsonl", b'{"prompt": "a", "x": NaN}', "NaN"),
        ("a.jsonl", b'{"prompt": "a", "x": 1e999}', "1e999"),
        ("a.jsonl", b'{"x": ' + b"[" * 70 + b"]" * 70 + b"}", "nested"),
        ("a.jsonl", b"[" * 100_000, "nested"),
        ("a.jsonl", None, "16,777,216 characters"),
        ("a.txt", None, "16,777,216 characters"),
        ("a.csv", None, "16,777,216 characters"),
        ("a.csv", b"a, b,3", "in quotes"),
        ("a.csv", b'"a" b,3', "closing quote"),
        ("a.csv", b",3", "empty"),
        ("a.csv", b"a,1.000", "thousands separator"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_spoils_only_itself(read, name, bad, cause):
    first, good = (
        (b"", b'{"prompt": "ok"}') if name == "a.jsonl" else (b"prompt,max_tokens" * (name == "a.csv"), b"ok,1")
    )
    entries = read(name, b"\n".join([first, good, bad or b"x" * (2 * MAX_LINE + 9), good]))
    assert [(entry.line, bool(entry.problem)) for entry in entries] == [(2, False), (3, True), (4, False)]
    assert cause in entries[1].problem


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", " \n\n", "no prompts"),
        ("a.csv", "prompt\n", "no prompts"),
        ("a.csv", "question\nWhy?\n", "no column named prompt"),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns named 'prompt'"),
        ("a.csv", 'prompt,id\nok,1\n"open,2\nok,3\n', "opens on line 3 is not closed"),
        ("a.csv", 'prompt,id\n"open,2\n"next",3\n', "opens on line 2 is not closed"),
        ("a.csv", "ID,prompt\n7,a\n,b\n,c\n7,d\n", "lines 2 and 5 have the same id, '7'"),
        ("a.csv", "prompt\nok\ncafé\n".encode("cp1252"), "line 3 has bytes of another encoding"),
        ("a.txt", "text\n".encode("utf-16-le"), "no byte-order mark"),
        ("a.txt", "text\n".encode("utf-16")[:-1], "damaged"),
        ("a.txt", '{"prompt": "a"}\n', "--format jsonl or --format text"),
        ("a.txt", "id\tPrompt\n1\ta\n", "--format csv or --format text"),
        ("a.json", json.dumps({"data": [{"prompt": "a"}]}, indent=2), "one JSON object"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": "b"}\n{"prompt": "c"}]', "Expecting ',' or ']' on line 4"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": "cut', "Unterminated string on line 3"),
        ("a.json", '[{"prompt": "a"},', "Expecting value on line 1"),
        ("a.json", '[{"prompt": "a"}] more', "Text after the array"),
        ("a.json", '[{"prompt": "café"}]'.encode("cp1252"), "not UTF-8"),
        ("a.json", "[]", "no prompts"),
        ("a.parquet", "prompt\na\n", "cannot be read as Parquet"),
        ("a.jsonl", '{"question": "a"}\n', "line 1 has ..question.."),
        ("a.jsonl", "plain\ntext\n", "no usable line. Line 1: the line is not JSON"),
        ("a.jsonl", '{"custom_id": "x"}\n{"custom_id": "y"}\n{"custom_id": "x"}', "lines 1 and 3 .* custom_id, 'x'"),
        ("a.jsonl.gz", gzip.compress(b'{"prompt": "a"}\n' * 9, mtime=0)[:-9], "damaged gzip"),
        ("a.jsonl.zst", b"\x28\xb5\x2f\xfd....", "compressed with zstd"),
        ("a.xlsx", b"PK\x03\x04....", "workbook"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_an_ambiguous_or_unusable_file_is_refused_by_cause(read, name, content, cause):
    with pytest.raises(BatchError, match=cause):
        read(name, content)


def test_format_settles_what_the_name_does_not(read):
    line = '{"prompt": "a"}'
    assert read("a.txt", line, "jsonl")[0].fields == read("prompts", line)[0].fields == {"prompt": "a"}
    assert read("a.txt", line, "text")[0].fields == {"prompt": line}
    with pytest.raises(BatchError, match="one of jsonl, csv, text"):
        read("a.txt", line, "xml")


def test_an_input_that_is_edited_during_the_job_stops_it(tmp_path):
    (path := tmp_path / "a.txt").write_text("a\nb\n")
    with open_source(path) as source:
        next(entries := iter(source))
        path.write_text("other\nlines\n")
        with pytest.raises(BatchError, match="changed while"):
            next(entries)
