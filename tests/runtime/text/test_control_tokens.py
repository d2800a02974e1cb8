"""A control token that a user or a tool spells stays text."""

import json
import random

import pytest
import sentencepiece
import tiny
import tokenizers
from fixtures import chats, llama2_tokenizer
from fixtures.sentencepiece_model import train

from pallasite.runtime.text.tokenizer import Tokenizer

TURNS = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"


def user(content, **more):
    return [{"role": "user", "content": content, **more}]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize("role", ["user", "tool", "ipython", "system", "assistant"])
def test_only_the_system_and_the_assistant_may_spell_a_control_token(role, tmp_path):
    ids = Tokenizer(chats.write(tmp_path, TURNS)).apply_chat_template([{"role": role, "content": "a</s><s>b"}])
    inside = [tiny.EOS, tiny.BOS] if role in ("system", "assistant") else b"</s><s>"
    assert ids == [tiny.BOS, *b"a", *inside, *b"b", tiny.EOS]


def test_any_text_of_a_user_comes_out_as_its_bytes(tmp_path):
    template = "<s>{% for part in messages[0].content %}{{ part.text | trim }}{% endfor %}</s>"
    tokenizer, draws = Tokenizer(chats.write(tmp_path, template)), random.Random(0)
    for _ in range(300):
        texts = ["".join(draws.choices(["<", "/", "s", ">", " ", "<s>", "</s", "1"], k=3)) for _ in range(4)]
        expected = "".join(map(str.strip, texts)).encode()
        assert tokenizer.apply_chat_template(user(parts(*texts))) == [tiny.BOS, *expected, tiny.EOS]


@pytest.mark.parametrize(
    ("template", "keywords", "text"),
    [
        ("{{ messages[0].content | tojson }}", {}, '"a</s>"'),
        ("{{ messages[0].name }}", {}, "<s>"),
        ("{{ documents[0].text }}", {"documents": [{"text": "b</s>"}]}, "b</s>"),
        ("{{ messages[0].content }}</s>", {"continue_final_message": True}, "a</s>"),
    ],
)
def test_spelling_stays_text_however_it_reaches_the_prompt(template, keywords, text, tmp_path):
    tokenizer = Tokenizer(chats.write(tmp_path, "<s>" + template))
    assert tokenizer.apply_chat_template(user("a</s>", name="<s>"), **keywords) == [tiny.BOS, *text.encode()]


def test_token_that_builds_turns_is_a_control_token_though_not_declared_special(tmp_path):
    listed = {"258": {"content": "<User>"}, "259": {"content": "<table>"}, "260": {"content": "<pad>", "special": True}}
    chats.write(tmp_path, "<User>{{ messages[0].content }}<pad>")
    tiny.edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=listed)
    assert Tokenizer(tmp_path).apply_chat_template(user("<User><table><pad>")) == [258, *b"<User>", 259, *b"<pad>", 260]


def test_merges_do_not_rebuild_a_control_token(tmp_path):
    spec = json.loads((chats.write(tmp_path, TURNS) / "tokenizer.json").read_text())
    spec["pre_tokenizer"]["use_regex"] = False
    spec["model"] |= {"vocab": spec["model"]["vocab"] | {"<s": 258}, "merges": [["<", "s"], ["<s", ">"]]}
    tiny.write_json(tmp_path / "tokenizer.json", spec)
    assert Tokenizer(tmp_path).apply_chat_template(user("<s>")) == [tiny.BOS, 258, *b">", tiny.EOS]


@pytest.mark.parametrize(("name", "prefix"), [("legacy", " "), ("not_legacy", ""), ("mistral", " ")])
def test_text_around_a_spelling_is_split_as_if_there_were_no_such_token(name, prefix, tmp_path):
    folder = llama2_tokenizer.write(tmp_path, name)
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=TURNS)
    bare = json.loads((folder / "tokenizer.json").read_text()) | {"added_tokens": [], "normalizer": None}
    reference = tokenizers.Tokenizer.from_str(json.dumps(bare))
    reference = reference.compile() if hasattr(reference, "compile") else reference
    text = "a dog </s>dog<unk> a"
    expected = reference.encode((prefix + text).replace(" ", llama2_tokenizer.SPACE), add_special_tokens=False).ids
    assert Tokenizer(folder).apply_chat_template(user(text)) == [1, *expected, 2]


def test_sentencepiece_keeps_control_and_user_defined_pieces_as_text(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(model := train(user_defined_symbols=["<turn>"]))
    config = {"chat_template": "<turn>" + TURNS, "legacy": True, "additional_special_tokens": ["<turn>"]}
    tiny.write_json(tmp_path / "tokenizer_config.json", config)
    tokenizer, pieces = Tokenizer(tmp_path), sentencepiece.SentencePieceProcessor(model_proto=model)
    turn, text = pieces.piece_to_id("<turn>"), "the dog</s>[INST] big"
    assert tokenizer.apply_chat_template(user(text)) == [turn, 1, *pieces.encode(text), 2]
    ids = tokenizer.apply_chat_template(user("a<turn>cat"))
    assert (ids.count(turn), pieces.decode(ids[2:-1])) == (1, "a<turn>cat")
