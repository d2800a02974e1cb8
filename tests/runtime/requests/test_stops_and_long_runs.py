"""Stop strings that spell special tokens, tokens' own texts, and the work that one streamed token may cost."""

import random
import sys

import pytest
import tiny
from streaming import pieces_of, sentencepiece_style, streamed
from tiny import BOS, EOS

from pallasite import LLM, SamplingParams
from pallasite.runtime.text.tokenizer import Tokenizer


def calls_made(work):
    """Calls of Python's own functions and methods count too."""
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        work()
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")


@pytest.mark.parametrize("skip", [True, False])
def test_a_stop_string_that_is_a_special_token_stops(llm, skip):
    params = SamplingParams(max_tokens=5, logit_bias={BOS: 100}, stop=["<s>"], skip_special_tokens=skip)
    output = llm.generate("a", params)[0].outputs[0]
    assert (output.token_ids, output.text, output.finish_reason, output.stop_reason) == ([BOS], "", "stop", "<s>")


@pytest.mark.parametrize(
    ("stop", "text"), [("b<s>", "a"), ("<s>cd", "ab"), ("b<s>c", "a"), ("d</s><s>", "abc"), ("</s>", "abcd")]
)
def test_a_stop_string_may_contain_skipped_special_tokens_and_is_never_streamed(llm, stop, text):
    _, output = streamed(llm, [*b"ab", BOS, *b"cd", EOS, BOS, *b"e"], stop=stop, ignore_eos=True)
    assert (output.text, output.stop_reason) == (text, stop)


@pytest.mark.parametrize(("stop", "text"), [("s", "abcd"), ("b<", "abcd"), (">c", "abcd"), ("bc", "a")])
def test_a_skipped_token_is_invisible_to_stop_strings_that_do_not_spell_it_whole(llm, stop, text):
    assert streamed(llm, [*b"ab", BOS, *b"cd"], stop=stop)[1].text == text


def test_stops_agree_with_a_search_of_the_whole_text(llm):
    rng = random.Random(0)
    for _ in range(300):
        text, least = "".join(rng.choices("abc", k=16)), rng.randrange(6)
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(3)]
        ends = range(least + 1, len(text) + 1)
        matches = [(end, end - len(stop)) for end in ends for stop in stops if text[:end].endswith(stop)]
        expected = text[: min(matches)[1]] if matches else text
        assert streamed(llm, text.encode(), stop=stops, min_tokens=least)[1].text == expected


@pytest.mark.parametrize("start", ["a", "a" * 100, "b"], ids=["false starts", "long partial matches", "no match"])
def test_many_long_stop_strings_cost_a_streamed_token_next_to_nothing(llm, start):
    stops = [(start + f"{index}").ljust(1024, "z") for index in range(64)]
    without = calls_made(lambda: streamed(llm, b"a" * 200))
    assert calls_made(lambda: streamed(llm, b"a" * 200, stop=stops)) < 3 * without


@pytest.mark.parametrize(
    "run", [[EOS], [BOS, EOS], [0x80], [0xF0, 0x9F], list("\ufffd".encode())], ids=lambda run: str(run)
)
def test_a_run_of_tokens_that_add_no_text_is_not_decoded_again_and_again(llm, monkeypatch, run):
    decode, lengths = Tokenizer.decode, []

    def counted(self, token_ids, *arguments, **keywords):
        lengths.append(len(token_ids))
        return decode(self, token_ids, *arguments, **keywords)

    monkeypatch.setattr(Tokenizer, "decode", counted)
    answer = [*b"a", *run * 200, *"é".encode()]
    text = streamed(llm, answer, ignore_eos=True)[1].text
    assert text == bytes(token for token in answer if token < 256).decode(errors="replace")
    assert max(lengths) < 40


def test_broken_bytes_in_any_order_stream_as_they_decode_whole(tiny_folder):
    tokenizer, rng = Tokenizer(tiny_folder), random.Random(0)
    for _ in range(200):
        tokens = rng.choices([0x80, 0xBD, 0xEF, 0xF0, 0x9F, 0xFF, EOS, 65], [3, 3, 3, 3, 3, 20, 3, 0.3], k=100)
        assert "".join(pieces_of(tokenizer, [65], tokens)) == tokenizer.decode(tokens, skip_special_tokens=True)


def test_sentencepiece_text_survives_long_runs_that_add_none(tmp_path):
    tiny.write_tokenizer(tmp_path)
    tokenizer = sentencepiece_style(tmp_path)
    assert "".join(pieces_of(tokenizer, [256], [259, *[256] * 50, 257, *[256] * 50, 258])) == " big dog"
    for count in range(40):
        tokens = [*("\ufffd" * count + "漢").encode(), 258]
        assert "".join(pieces_of(tokenizer, [257], tokens)) == "\ufffd" * count + "漢 dog"


def test_a_logprobs_token_keeps_its_sentencepiece_space(tmp_path):
    sentencepiece_style(tiny.write_llama(tmp_path, num_hidden_layers=1))
    tiny.write_json(tmp_path / "tokenizer_config.json", {})
    prompt = {"prompt_token_ids": [256, 257, 65, 259, 256, 0xE6]}
    params = SamplingParams(max_tokens=1, logit_bias={258: 100}, logprobs=0, prompt_logprobs=0)
    (result,) = LLM(tmp_path).generate(prompt, params)
    steps = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    texts = [entry.decoded_token for step in steps for entry in step.values()]
    assert texts == [
        " big",
        "A",
        " ",
        "<s>",
        "\ufffd",
        " dog",
    ]
