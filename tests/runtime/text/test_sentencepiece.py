"""A lone tokenizer.model, against the sentencepiece library."""

import pytest
import sentencepiece
import tiny
from fixtures.sentencepiece_model import SIZE, train

from pallasite import LLM, SamplingParams
from pallasite.model.errors import CheckpointError
from pallasite.runtime.text.detokenizer import Detokenizer
from pallasite.runtime.text.tokenizer import Tokenizer

BOS, EOS, INST = 1, 2, 3
TEXTS = ["the big dog", " leading space", "two  spaces \n\tand a tab ", "dog 🐕 犬 é", ""]


@pytest.fixture(scope="module")
def pieces():
    return sentencepiece.SentencePieceProcessor(model_proto=train())


@pytest.fixture
def load(pieces, tmp_path):
    def load(**config):
        (tmp_path / "tokenizer.model").write_bytes(pieces.serialized_model_proto())
        if config:
            tiny.write_json(tmp_path / "tokenizer_config.json", config)
        return Tokenizer(tmp_path)

    return load


@pytest.mark.parametrize("text", TEXTS)
def test_text_gets_the_ids_of_sentencepiece_and_comes_back(text, load, pieces):
    tokenizer = load()
    ids = tokenizer.encode(text)
    assert ids == [BOS, *pieces.encode(text)]
    assert tokenizer.decode(ids, skip_special_tokens=True) == text


def test_model_that_adds_no_space_loses_none(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(train(add_dummy_prefix=False))  # as Gemma's
    tokenizer = Tokenizer(tmp_path)
    assert [tokenizer.decode(tokenizer.encode(text)) for text in TEXTS] == [f"<s>{text}" for text in TEXTS]


def test_config_says_whether_bos_and_eos_are_added(load, pieces):
    tokenizer = load(add_bos_token=False, add_eos_token=True, eos_token={"content": "[INST]"})
    assert (tokenizer.encode("dog"), tokenizer.eos_token_id) == ([*pieces.encode("dog"), INST], INST)
    assert tokenizer.encode("dog", add_special_tokens=False) == pieces.encode("dog")


@pytest.mark.parametrize(("legacy", "decoded"), [(True, "the[INST] dog</s>"), (False, "the[INST]dog</s>")])
def test_only_legacy_tokenizers_put_a_space_after_a_special_token(legacy, decoded, load):
    tokenizer = load(legacy=legacy)
    ids = tokenizer.encode("the[INST]dog</s>", add_special_tokens=False)
    assert (INST in ids, ids[-1], tokenizer.decode(ids)) == (True, EOS, decoded)


def test_added_tokens_are_whole_and_only_special_ones_are_skipped(load, pieces, tmp_path):
    tiny.write_json(tmp_path / "added_tokens.json", {"<end>": SIZE, "<end>x": SIZE + 1})
    listed = {str(SIZE + 3): {"content": "<turn>", "special": True, "lstrip": True, "rstrip": True}}
    tokenizer = load(added_tokens_decoder=listed, eos_token="<end>")
    ids = tokenizer.encode("dog <turn> <end>x<end>")
    assert ids == [BOS, *pieces.encode("dog"), SIZE + 3, SIZE + 1, SIZE]
    assert (len(tokenizer), tokenizer.eos_token_id) == (SIZE + 4, SIZE)
    assert tokenizer.decode([*ids, SIZE + 2, SIZE + 9], skip_special_tokens=True) == "dog<end>x"


def test_template_and_tokenizer_add_one_bos_between_them(load):
    tokenizer, messages = load(chat_template=tiny.TEMPLATE), [{"role": "user", "content": "dog"}]
    ids = tokenizer.apply_chat_template(messages)
    assert (ids[0], ids.count(BOS)) == (BOS, 1)
    assert tokenizer.encode(tokenizer.apply_chat_template(messages, tokenize=False)) == ids


def test_streaming_keeps_spaces_and_whole_characters_wherever_the_prompt_ends(load):
    tokenizer, text = load(), "the big dog 🐕犬 sees a cat"
    ids = tokenizer.encode(text)

    def decode(tokens):
        return tokenizer.decode(tokens, skip_special_tokens=True)

    for cut in range(1, len(ids)):
        stream = Detokenizer(decode, ids[:cut])
        streamed = "".join(map(stream.add, ids[cut:])) + stream.flush()
        assert decode(ids[:cut]).rstrip("\N{REPLACEMENT CHARACTER}") + streamed == text


@pytest.mark.parametrize("content", [b"", b"SGVsbG8= 0\nd29ybGQ= 1\n"], ids=["empty", "tiktoken"])
def test_file_that_is_no_sentencepiece_model_is_refused_by_name(content, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(CheckpointError, match=r"tokenizer\.model cannot be read"):
        Tokenizer(tmp_path)


def test_model_with_a_lone_tokenizer_model_generates_text(load, pieces, tmp_path):
    tiny.write_llama(tmp_path, vocab_size=SIZE + 20, eos_token_id=EOS)
    (tmp_path / "tokenizer.json").unlink()
    load(chat_template=tiny.TEMPLATE)
    llm = LLM(tmp_path, max_num_batched_tokens=1, max_num_seqs=1)
    words = dict.fromkeys(range(260, SIZE + 20), 30.0)  # past the bytes, and past the tokenizer's end
    [result] = llm.generate("the big", SamplingParams(max_tokens=20, seed=0, logit_bias=words), use_tqdm=False)
    output = result.outputs[0]
    assert result.prompt_token_ids == [BOS, *pieces.encode("the big")]
    assert "the big" + output.text == pieces.decode([*result.prompt_token_ids, *output.token_ids])
