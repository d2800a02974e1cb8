"""Token ids from a GGUF file's lists are those of the tokenizer that they were taken from."""

import json
from pathlib import Path

import pytest
import sentencepiece
import tiny

from pallasite.model.checkpoints.gguf.metadata import Metadata
from pallasite.model.checkpoints.gguf.pre_tokenizers import PRE_TOKENIZERS
from pallasite.model.checkpoints.gguf.vocabulary import Kind, Vocabulary
from pallasite.model.checkpoints.hub import find_folder
from pallasite.runtime.text.tokenizer import Tokenizer

TEXTS = [
    "Hello world",
    "  two spaces,\ttabs\n\n\nand   gaps  ",
    "It's 1234567 o'clock; I'LL pay $3.50!!\r\n",
    "naïve café 你好 🦙🔥 Привет",
    "def f(x):\n    return x  # <|im_end|><|endoftext|>",
]


def tokenizer_of(folder, **values):
    metadata = Metadata(Path("model.gguf"), {f"tokenizer.ggml.{key}": value for key, value in values.items()}, {})
    for name, content in Vocabulary(metadata).files().items():
        (folder / name).write_bytes(content)
    return Tokenizer(folder)


def byte_level_lists(folder):
    spec = json.loads((folder / "tokenizer.json").read_text())
    added = {token["content"]: token["id"] for token in spec["added_tokens"]}
    ids = spec["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in spec["model"]["merges"]]
    kinds = [Kind.CONTROL if token in added else Kind.NORMAL for token in tokens]
    return {"model": "gpt2", "tokens": tokens, "token_type": kinds, "merges": merges}


@pytest.mark.parametrize(("repo", "pre"), [(tiny.SMOLLM, "smollm"), ("openai-community/gpt2", "gpt-2")])
def test_byte_level_ids_are_the_originals(repo, pre, tmp_path):
    folder = find_folder(repo, weights=False)
    ours, theirs = tokenizer_of(tmp_path, pre=pre, **byte_level_lists(folder)), Tokenizer(folder)
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text)
        assert ours.decode(ours.encode(text)) == text


@pytest.mark.parametrize(
    ("name", "pieces"),
    [
        ("gpt-2", ["getURL", "'", "S", " 12345", "/", "\n"]),
        ("smollm", ["getURL", "'", "S", " ", "1", "2", "3", "4", "5", "/", "\n"]),
        ("llama-bpe", ["getURL", "'S", " ", "123", "45", "/\n"]),
        ("qwen2", ["getURL", "'S", " ", "1", "2", "3", "4", "5", "/\n"]),
        ("gpt-4o", ["get", "URL'S", " ", "123", "45", "/\n"]),
        ("tekken", ["get", "URL", "'S", " ", "1", "2", "3", "4", "5", "/\n"]),
        ("deepseek-v3", ["getURL", "'S", " ", "123", "45", "/\n"]),
    ],
)
def test_each_way_of_splitting_treats_case_contractions_and_digits_in_its_own_way(name, pieces, tmp_path):
    ids = {piece: id for id, piece in enumerate(dict.fromkeys(["<unk>", *pieces]))}  # any other piece is unknown
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in PRE_TOKENIZERS[name].patterns
    ]
    spec = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits},
        "model": {"type": "WordLevel", "vocab": ids, "unk_token": "<unk>"},
    }
    tiny.write_json(tmp_path / "tokenizer.json", spec)
    assert Tokenizer(tmp_path).encode("".join(pieces)) == [ids[piece] for piece in pieces]


@pytest.mark.parametrize("adds_space", [True, False])
@pytest.mark.parametrize("has_scores", [True, False])
def test_sentencepiece_ids_are_the_originals(adds_space, has_scores, tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS * 5),
        model_prefix=str(tmp_path / "original"),
        model_type="bpe",
        vocab_size=350,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=adds_space,
        minloglevel=2,
    )
    theirs = sentencepiece.SentencePieceProcessor(str(tmp_path / "original.model"))
    ids = range(len(theirs))
    kinds = [Kind.CONTROL if id < 3 else Kind.BYTE if theirs.is_byte(id) else Kind.NORMAL for id in ids]
    ours = tokenizer_of(
        tmp_path,
        model="llama",
        tokens=[*map(theirs.id_to_piece, ids), "<turn>", "[PAD351]"],
        token_type=[*kinds, Kind.CONTROL, Kind.UNUSED],
        scores=[theirs.get_score(id) if has_scores else -1000.0 for id in ids] + [-1000.0] * 2,
        add_space_prefix=adds_space,
        bos_token_id=1,
    )
    assert len(ours) == 351
    for text in [*TEXTS, "unseen ∑ words"]:
        assert ours.encode(f"{text}<turn>") == [1, *theirs.encode(text), 350]
        assert ours.decode(theirs.encode(text)) == text


@pytest.mark.parametrize(
    ("tags", "ends"),
    [
        (["<|end_of_text|>", "<|start_header_id|>", "<|eot_id|>"], [1, 3]),
        (["<|endoftext|>", "<|end|>"], [1, 2]),
        (["<|return|>", "<|end|>", "<|call|>"], [1, 3]),
    ],
)
def test_end_tokens_that_the_file_does_not_state_are_known_by_spelling(tags, ends, tmp_path):
    kinds = [Kind.NORMAL] + [Kind.CONTROL] * len(tags)
    tokenizer_of(tmp_path, model="gpt2", pre="gpt-2", tokens=["a", *tags], token_type=kinds, eos_token_id=1)
    assert json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"] == ends
