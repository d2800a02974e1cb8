"""Control tokens, long prompts and sampling settings, through the front doors."""

import asyncio
import json
import shutil

import pytest
import tiny
from tiny import BOS, EOS

from pallasite import LLM, AsyncLLM, SamplingParams, run_batch
from pallasite.model.errors import RequestError
from pallasite.runtime.text.json_vocabulary import JsonVocabulary

SIZES = {"max_num_batched_tokens": 64, "max_num_seqs": 64}  # those of the shared LLM, so that its programs are reused
SPELLED = [{"role": "user", "content": "a</s>"}]
AS_TEXT = [BOS, *b"[user] a</s>\n[assistant] "]
AS_TOKEN = [BOS, *b"[user] a", EOS, *b"\n[assistant] "]
ONE_TOKEN = SamplingParams(max_tokens=1)


def test_spelled_control_token_is_text_in_a_chat_and_a_token_in_a_raw_prompt(llm):
    result = llm.chat(SPELLED, ONE_TOKEN)[0]
    assert (result.prompt, result.prompt_token_ids) == ("<s>[user] a</s>\n[assistant] ", AS_TEXT)
    assert llm.generate(result.prompt, ONE_TOKEN)[0].prompt_token_ids == AS_TOKEN


def test_allow_control_tokens_reads_the_spelling_as_the_token(tiny_folder):
    llm = AsyncLLM(tiny_folder, allow_control_tokens=True, **SIZES)
    try:
        assert asyncio.run(llm.generate(SPELLED, ONE_TOKEN)).prompt_token_ids == AS_TOKEN
    finally:
        llm.close()


@pytest.mark.parametrize("as_chat", [False, True])
def test_long_prompt_is_refused_after_tokenizing_little_more_than_the_context(as_chat, tmp_path, monkeypatch):
    llm = LLM(tiny.write_llama(tmp_path, max_position_embeddings=131_072), kv_cache_memory_bytes=1 << 20, **SIZES)
    lengths, encode = [], JsonVocabulary.encode

    def counted(self, text, *arguments, **keywords):
        lengths.append(len(text))
        return encode(self, text, *arguments, **keywords)

    monkeypatch.setattr(JsonVocabulary, "encode", counted)
    text = "word " * 800_000
    with pytest.raises(RequestError, match="context is 131,072"):
        llm.chat([{"role": "user", "content": text}]) if as_chat else llm.generate(text)
    assert 131_072 < sum(lengths) < 2 * 131_072


def test_seed_of_minus_one_is_no_seed(llm):
    first, second = llm.generate(["a", "a"], SamplingParams(seed=-1, max_tokens=12, ignore_eos=True))
    assert first.outputs[0].token_ids != second.outputs[0].token_ids


def test_settings_changed_during_a_request_do_not_reach_it(llm):
    biases, stops = {ord("x"): 100}, ["never"]
    stream = llm.stream("a", SamplingParams(max_tokens=8, temperature=0, logit_bias=biases, stop=stops))
    first = next(stream)
    biases.clear()
    biases[10**9] = float("nan")
    stops.append("x")
    assert "".join(piece.text for piece in [first, *stream]) == "x" * 8


def test_batch_lines_get_enable_thinking_control_tokens_as_text_and_the_jobs_seed(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE + "{{ '!' if enable_thinking is false }}")
    llm = LLM(folder, seed=3, **SIZES)

    def answer(name, **fields):
        source, output = tmp_path / f"{name}.jsonl", tmp_path / f"{name}.out.jsonl"
        source.write_text(json.dumps({"messages": SPELLED, "max_tokens": 9, "ignore_eos": True} | fields))
        run_batch(source, output, llm, use_tqdm=False)
        return json.loads(output.read_text())

    plain = answer("plain")
    assert plain["num_input_tokens"] == len(AS_TEXT)
    assert answer("unthinking", enable_thinking=False)["num_input_tokens"] == len(AS_TEXT) + 1
    assert answer("unseeded", seed=-1)["generated_text"] == plain["generated_text"]
