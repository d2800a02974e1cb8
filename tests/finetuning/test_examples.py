"""Training data: reading it, which tokens are learned, and packing."""

import gzip
import json
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tiny

from pallasite import OptionError
from pallasite.finetuning.examples import Example, ExampleEncoder
from pallasite.finetuning.packing import Packer, Schedule
from pallasite.finetuning.records import read_records
from pallasite.runtime.text.tokenizer import Tokenizer

PROMPT = "{% if add_generation_prompt %}assistant:{% endif %}"
ENDED = "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>\n{% endfor %}" + PROMPT
DROPS_PAST_REASONING = ENDED.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")
MOVES_THE_SYSTEM = (
    "{% for m in messages[1:] %}{{ m.role }}:{% if loop.last and m.role == 'user' %}{{ messages[0].content }} "
    "{% endif %}{{ m.content }}</s>{% endfor %}" + PROMPT
)


def chat(*contents, **last):
    messages = [{"role": ("user", "assistant")[index % 2], "content": each} for index, each in enumerate(contents)]
    return {"messages": [*messages[:-1], messages[-1] | last]}


@pytest.fixture
def shown(tmp_path):
    """Each example as text, with braces around what is learned."""

    def show(records, template=ENDED, max_length=200):
        tiny.write_tokenizer(tmp_path)
        tiny.edit_json(tmp_path / "tokenizer_config.json", chat_template=template)
        tokenizer = Tokenizer(tmp_path)
        texts = []
        for example in ExampleEncoder(tokenizer, {tiny.EOS}, max_length).encode(read_records(records)):
            pairs = zip(example.token_ids.tolist(), example.is_learned, strict=True)
            pieces = (("{%s}" if is_learned else "%s") % tokenizer.decode([token]) for token, is_learned in pairs)
            texts.append("".join(pieces).replace("}{", ""))
        return texts

    return show


def test_only_replies_are_learned_up_to_their_end_token(shown):
    assert shown([chat("a", "b", "c", "d")]) == ["user:a</s>\nassistant:{b</s>}\nuser:c</s>\nassistant:{d</s>}"]


def test_a_reply_of_weight_zero_or_in_the_prompt_is_not_learned(shown):
    assert shown([chat("a", "b", "c", "d", weight=0)]) == ["user:a</s>\nassistant:{b</s>}"]
    *prompt, completion = chat("a", "b", "c", "d")["messages"]
    expected = "user:a</s>\nassistant:b</s>\nuser:c</s>\nassistant:{d</s>}"
    assert shown([{"prompt": prompt, "completion": [completion]}]) == [expected]


def test_a_template_with_no_end_token_gets_one(shown):
    assert shown([chat("a", "b")], tiny.TEMPLATE) == ["<s>[user] a\n[assistant] {b\n</s>}"]


def test_a_reply_that_the_template_rewrites_later_is_learned_as_it_was_written(shown):
    assert shown([chat("a", "why|b", "c", "how|d")], DROPS_PAST_REASONING) == [
        "user:a</s>\nassistant:b</s>\nuser:c</s>\nassistant:{how|d</s>}",
        "user:a</s>\nassistant:{why|b</s>}",
    ]


def test_a_prompt_that_the_template_rewrites_later_is_kept_as_generation_sees_it(shown):
    messages = [{"role": "system", "content": "Be brief."}, *chat("question", "answer")["messages"]]
    assert shown([{"messages": messages}], MOVES_THE_SYSTEM) == ["user:Be brief. question</s>assistant:{answer</s>}"]


def test_a_control_token_in_a_users_message_stays_text(tmp_path):
    tiny.write_tokenizer(tmp_path)
    [example] = ExampleEncoder(Tokenizer(tmp_path), {tiny.EOS}, 99).encode(read_records([chat("a</s>", "b")]))
    assert example.token_ids.tolist().count(tiny.EOS) == 1


def test_texts_are_learned_whole_and_completions_without_their_prompt(shown):
    assert shown([{"text": "abc", "id": 7}, {"prompt": "a=", "completion": "b"}]) == ["<s>{abc</s>}", "<s>a={b</s>}"]
    assert shown([{"text": "abcdefg"}], max_length=4) == ["<s>{abc}", "<s>{def}", "<s>{g</s>}"]


def test_long_chats_are_cut_with_a_warning(shown):
    with pytest.warns(UserWarning, match=r"2 of 2 examples are cut to 23 tokens.*data\[0\]"):
        assert shown([chat("a", "long reply"), chat("long question", "b")], max_length=23) == [
            "user:a</s>\nassistant:{long }"
        ]
    with pytest.raises(OptionError, match="no example has a reply within its first 9 tokens"):
        shown([chat("a", "b")], max_length=9)


@pytest.mark.parametrize(
    "saved",
    [
        lambda lines: ("\r\n\r\n".join(lines)).encode("utf-8-sig"),
        lambda lines: "\n".join(lines).encode("utf-16"),
        lambda lines: gzip.compress("\n".join(lines).encode()),
        lambda lines: json.dumps([json.loads(line) for line in lines], indent=1).encode(),
        lambda lines: "\n".join('{"tools": null, "completion": null, ' + line[1:] for line in lines).encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(shown, tmp_path, saved):
    records = [chat("é\u2028", "b"), {"text": "c"}]
    (tmp_path / "train.jsonl").write_bytes(saved([json.dumps(each, ensure_ascii=False) for each in records]))
    assert shown(tmp_path / "train.jsonl") == shown(records)


def test_parquet_reads_like_jsonl_though_each_row_has_every_field(shown, tmp_path):
    chats = [chat("é", "b"), chat("a", "b", "c", "d", weight=0)]
    columns = {"messages": [each["messages"] for each in chats] + [None], "text": [None, None, "c"]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "train.parquet")
    assert shown(tmp_path / "train.parquet") == shown([*chats, {"text": "c"}])


def test_a_workbook_is_told_to_become_jsonl(tmp_path):
    with zipfile.ZipFile(tmp_path / "train.xlsx", "w") as workbook:
        workbook.writestr("xl/workbook.xml", "")
    with pytest.raises(OptionError, match="is a workbook or a zip archive; give a JSONL file"):
        read_records(tmp_path / "train.xlsx")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a"', "not JSON"),
        ('"text"', "not a JSON object; write each line as"),
        ('{"text": "a", "score": NaN}', "NaN, which JSON cannot hold; write null"),
        ('{"instruction": "a", "output": "b"}', "an example looks like"),
        ('{"text": " "}', "no text to learn"),
        ('{"messages": [{"role": "user"}]}', "a message looks like"),
        (json.dumps(chat("a")), "no reply of the assistant"),
        (json.dumps(chat("a", "b", role="gpt")), "role 'gpt'"),
        (json.dumps(chat("a", "b", weight=0.5)), "weight 0.5"),
        (json.dumps(chat("a", "\ud800")), "lone surrogate"),
    ],
)
def test_a_bad_line_is_refused_by_its_number(shown, tmp_path, line, message):
    (tmp_path / "train.jsonl").write_text(f'{{"text": "a"}}\n\n{line}\n')
    with pytest.raises(OptionError, match=f"train.jsonl, line 3: .*{message}"):
        shown(tmp_path / "train.jsonl")


@pytest.mark.parametrize("shares_rows", [True, False])
def test_an_epoch_has_every_example_once_in_batches_of_one_shape(shares_rows):
    lengths = np.random.RandomState(0).randint(10, 120, 200)
    examples = [Example.of([number] * length, 1) for number, length in enumerate(lengths, 1)]
    packer = Packer.fitted(examples, 8, 640, shares_rows)
    steps = Schedule(packer, examples, 8, seed=0).steps(0)
    batches = [batch for rows in steps for batch in packer.batches(rows)]
    assert 22 <= len(steps) <= 25
    assert len({batch.token_ids.shape for batch in batches}) == 1
    token_ids, positions = (np.concatenate([batch[field] for batch in batches]) for field in (0, 1))
    for number, length in enumerate(lengths, 1):
        assert positions[token_ids == number].tolist() == list(range(length))
    if shares_rows:
        assert (token_ids == 0).mean() < 0.08
    else:
        assert all(len(set(row) - {0}) <= 1 for row in token_ids)
