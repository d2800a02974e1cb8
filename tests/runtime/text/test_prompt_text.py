"""From a conversation or a text to the prompt that transformers makes of it."""

import json
from pathlib import Path

import pytest
import tiny
from fixtures import chats, continued_chats, llama2_tokenizer

from pallasite.model.errors import RequestError
from pallasite.runtime.text.tokenizer import Tokenizer

EXPECTED = json.loads(Path(chats.__file__).with_name("expected_text.json").read_text())


def render(folder, messages=chats.HELLO, **keywords):
    return Tokenizer(folder).apply_chat_template(messages, tokenize=False, **keywords)


@pytest.mark.parametrize("template", continued_chats.TEMPLATES)
def test_last_message_is_continued_or_refused_as_in_transformers(template, tmp_path):
    chats.write(tmp_path, continued_chats.TEMPLATES[template])
    prompts = {}
    for name, (messages, field) in continued_chats.cases(template).items():
        try:
            prompts[name] = render(tmp_path, messages, continue_final_message=field)
        except RequestError:
            prompts[name] = None
    assert prompts == EXPECTED[f"continued {template}"]


@pytest.mark.parametrize("name", llama2_tokenizer.SETTINGS)
def test_llama2_style_tokenizer_gives_the_ids_of_transformers(name, tmp_path):
    tokenizer = Tokenizer(llama2_tokenizer.write(tmp_path, name))
    ids = [tokenizer.encode(text, add_special_tokens=False) for text in llama2_tokenizer.TEXTS]
    assert {"ids": ids, "decoded": [tokenizer.decode(each) for each in ids]} == EXPECTED[f"llama2 {name}"]


def test_named_templates_are_read_from_their_folder(tmp_path):
    (chats.write(tmp_path, None) / "chat_template.jinja").write_text("plain")
    (named := tmp_path / "additional_chat_templates").mkdir()
    (named / "tool_use.jinja").write_text("with tools")
    (named / "rag.jinja").write_text("with documents", "utf-16")
    (named / "._rag.jinja").write_bytes(b"\0\5\26\7\xff")
    assert render(tmp_path, tools=[chats.TOOL]) == "with tools"
    assert (render(tmp_path), render(tmp_path, chat_template="rag")) == ("plain", "with documents")
    with pytest.raises(RequestError, match="default or rag or tool_use"):
        render(tmp_path, chat_template="other")


EACH_PART = "{% for part in body %}<{{ part.text }}>{% endfor %}"


@pytest.mark.parametrize(
    ("body", "from_parts", "from_string"),
    [
        (EACH_PART, "<one ><two>", "<one>"),
        ("{% if body is string %}{{ body }}{% else %}" + EACH_PART + "{% endif %}", "<one ><two>", "one"),
        ("{{ body | map(attribute='text') | join('+') }}", "one +two", "one"),
        ("{{ body[0].text }}", "one \ntwo", "one"),
        ("{{ body if body is string else body[0].text }}", "one \ntwo", "one"),
        ("{{ body if body is string else body | tojson }}", "one \ntwo", "one"),
        ("{{ body if body is string }}", "one \ntwo", "one"),
        ("{{ '' + body }}", "one \ntwo", "one"),
        ("{% if m.role == 'tool' %}{% for x in m.content %}{% endfor %}{% endif %}{{ body }}", "one \ntwo", "one"),
    ],
)
def test_content_reaches_a_template_in_a_form_that_it_reads(body, from_parts, from_string, tmp_path):
    chats.write(tmp_path, "{% for m in messages %}{% set body = m.content %}" + body + "{% endfor %}")
    assert render(tmp_path, chats.PARTS) == from_parts
    assert render(tmp_path, [{"role": "user", "content": "one"}]) == from_string


def test_each_role_gets_its_own_form_of_content(tmp_path):
    turns = "{% for part in messages[1].content %}<{{ part.text }}>{% endfor %}"
    chats.write(tmp_path, "{{ 'System: ' + messages[0].content }}" + turns)
    assert render(tmp_path, [chats.PARTS[0] | {"role": "system"}, *chats.PARTS]) == "System: one \ntwo<one ><two>"


def test_end_token_comes_from_the_model_where_the_tokenizer_names_none_as_in_gpt2(tmp_path):
    tiny.write_tokenizer(tmp_path)
    tiny.write_json(tmp_path / "tokenizer_config.json", {"model_max_length": 1024})
    tiny.write_json(tmp_path / "config.json", {"model_type": "gpt2", "eos_token_id": tiny.EOS})
    assert Tokenizer(tmp_path).eos_token_id == tiny.EOS
