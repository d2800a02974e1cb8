"""Detokenizing, stop strings, special tokens and chat templates."""

import random

import pytest
import tiny
from streaming import pieces_of, sentencepiece_style, streamed
from tiny import BOS, EOS

from pallasite import LLM, RequestError, SamplingParams
from pallasite.runtime.text.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def folder(tmp_path):
    tiny.write_tokenizer(tmp_path)
    return tmp_path


@pytest.mark.parametrize("make", [Tokenizer, sentencepiece_style])
def test_characters_split_over_tokens_stream_whole_also_across_the_end_of_the_prompt(folder, make):
    tokenizer, rng = make(folder), random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices("a.é漢字🌠🦜", k=12))
        tokens = list(text.encode())
        cut = rng.randrange(1, len(tokens))
        pieces = pieces_of(tokenizer, [256, *tokens[:cut]], tokens[cut:])
        assert "".join(pieces) == text[len(bytes(tokens[:cut]).decode(errors="ignore")) :]
        assert max(map(len, pieces)) == 1 and pieces[-1] == ""


def test_sentencepiece_spaces_survive_also_the_first_after_the_prompt(folder):
    tokenizer = sentencepiece_style(folder)
    assert pieces_of(tokenizer, [256, 65], [257, 256, 258, 259, 258]) == [" big", "", " dog", " ", " dog", ""]


def test_an_unfinished_character_is_flushed_at_the_end(llm):
    assert streamed(llm, "a🌠".encode()[:-1])[1].text == "a\N{REPLACEMENT CHARACTER}"


def test_stop_string_split_across_tokens_is_never_streamed(llm):
    pieces, output = streamed(llm, b"a ENx ENDING", stop=["END", "zz"])
    assert pieces == ["a", " ", "", "", "ENx", " ", "", "", ""]
    assert (output.finish_reason, output.stop_reason) == ("stop", "END")


def test_held_back_text_is_flushed_if_the_stop_never_completes(llm):
    pieces, output = streamed(llm, b"aaab", stop="aabc")
    assert pieces == ["", "", "a", "aab"] and output.finish_reason == "length"


def test_a_stop_string_that_ends_inside_a_token_cuts_it(llm):
    assert streamed(llm, [65, BOS, 66], stop="A<s", skip_special_tokens=False)[0] == ["", ""]


def test_special_tokens_are_skipped_unless_asked_for(llm):
    texts = [streamed(llm, [65, BOS, 66], skip_special_tokens=skip)[1].text for skip in (True, False)]
    assert texts == ["AB", "A<s>B"]


def test_there_is_exactly_one_bos_and_token_prompts_get_none(llm):
    params = SamplingParams(max_tokens=1)
    (chat,) = llm.chat(HELLO, params)
    text, templated, ids = llm.generate(["Hi", chat.prompt, {"prompt_token_ids": [65]}], params)
    assert chat.prompt_token_ids == templated.prompt_token_ids == [BOS, *b"[user] Hi\n[assistant] "]
    assert (text.prompt_token_ids, ids.prompt_token_ids) == ([BOS, *b"Hi"], [65])


def test_generation_config_gives_end_tokens_and_defaults_and_only_chat_needs_a_template(tmp_path):
    tiny.write_llama(tmp_path)
    tiny.write_json(tmp_path / "generation_config.json", {"eos_token_id": [EOS, 10], "top_k": 1})
    tiny.edit_json(tmp_path / "tokenizer_config.json", chat_template=None)
    llm = LLM(tmp_path, max_num_batched_tokens=4)
    for end in (EOS, 10):
        params = [SamplingParams(max_tokens=3, logit_bias={end: 100}, ignore_eos=ignore) for ignore in (False, True)]
        stopped, ignored = (result.outputs[0] for result in llm.generate(["a", "a"], params))
        assert (stopped.token_ids, stopped.finish_reason, stopped.text) == ([end], "stop", "")
        assert (ignored.token_ids, ignored.finish_reason) == ([end] * 3, "length")
    params = [SamplingParams(max_tokens=9, seed=0, **given) for given in ({}, {"temperature": 0}, {"top_k": 0})]
    default, greedy, overridden = (result.outputs for result in llm.generate(["a"] * 3, params))
    assert default == greedy != overridden
    with pytest.raises(RequestError, match="no chat template"):
        llm.chat(HELLO)


def test_the_template_is_found_in_its_own_file_or_in_a_list(folder):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=named)
    assert Tokenizer(folder).apply_chat_template(HELLO, tokenize=False) == "listed"
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }} {{ mood }}")
    assert Tokenizer(folder).apply_chat_template(HELLO, tokenize=False, mood="calm") == "Hi calm"


def test_a_template_saved_on_windows_reads_the_same_and_a_broken_one_is_named_with_its_line(folder):
    (folder / "chat_template.jinja").write_text("é\n{{ messages[0]['content'] }}\n", "utf-8-sig", newline="\r\n")
    assert Tokenizer(folder).apply_chat_template(HELLO, tokenize=False) == "é\nHi"
    (folder / "chat_template.jinja").write_text("é\n{{ messages[0][“content”] }}\n", "utf-8")
    with pytest.raises(RequestError, match=r"not valid Jinja at its line 2 \(unexpected char"):
        Tokenizer(folder).apply_chat_template(HELLO)


def test_a_template_cannot_reach_python_and_a_message_is_never_a_template(folder):
    message = [{"role": "user", "content": "{{ 7 * 7 }}"}]
    assert "{{ 7 * 7 }}" in Tokenizer(folder).apply_chat_template(message, tokenize=False)
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(RequestError, match="unsafe"):
        Tokenizer(folder).apply_chat_template(HELLO)
