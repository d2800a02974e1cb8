import pytest
import tiny
from fixtures import cases, chats

from pallasite.model.errors import RequestError
from pallasite.runtime.text.tokenizer import Tokenizer


def render(folder, messages=chats.HELLO, **keywords):
    return Tokenizer(folder).apply_chat_template(messages, tokenize=False, **keywords)


@pytest.mark.parametrize("name", chats.CHATS)
def test_template_renders_as_in_transformers(name, tmp_path):
    template, messages, keywords = chats.CHATS[name]
    assert render(chats.write(tmp_path, template), messages, **keywords) == cases.expected("chats")[name]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_template_file_saved_on_windows_reads_like_a_clean_one(encoding, tmp_path):
    (chats.write(tmp_path) / "chat_template.jinja").write_text(chats.INDENTED, encoding, newline="\r\n")
    assert render(tmp_path) == cases.expected("chats")["indented"]


def test_template_of_a_multimodal_processor_is_found(tmp_path):
    tiny.write_json(chats.write(tmp_path, None) / "chat_template.json", {"chat_template": chats.INDENTED})
    assert render(tmp_path) == cases.expected("chats")["indented"]


def test_tools_choose_the_template_that_is_named_for_them(tmp_path):
    chats.write(tmp_path, [{"name": "tool_use", "template": "with"}, {"name": "default", "template": "without"}])
    assert (render(tmp_path, tools=[chats.TOOL]), render(tmp_path)) == ("with", "without")


def test_parts_are_joined_for_a_template_that_expects_text(tmp_path):
    assert render(chats.write(tmp_path), chats.PARTS) == "<s>[user] one \ntwo\n"


def test_a_message_cannot_be_both_continued_and_answered(tmp_path):
    with pytest.raises(RequestError, match="add_generation_prompt=False"):
        render(chats.write(tmp_path), continue_final_message=True, add_generation_prompt=True)


def test_template_cannot_reach_python_objects(tmp_path):
    with pytest.raises(RequestError, match="unsafe"):
        render(chats.write(tmp_path, "{{ messages.__class__.__mro__ }}"))


def test_token_listed_only_in_tokenizer_config_is_one_token(tmp_path):
    listed = {"258": {"content": "<tool>", "special": True}}
    tiny.edit_json(chats.write(tmp_path) / "tokenizer_config.json", added_tokens_decoder=listed)
    tokenizer = Tokenizer(tmp_path)
    assert (tokenizer.encode("a<tool>"), len(tokenizer)) == ([tiny.BOS, ord("a"), 258], 259)
