"""`pallasite eval`, against the probabilities that the engine gives."""

import json
import shutil

import numpy as np
import pytest
import tiny

from pallasite import LLM, OptionError, SamplingParams
from pallasite.runtime.text.tokenizer import Tokenizer
from pallasite.text_file import first_windows, read_text, sampled_windows

WINDOWS = "--windows", 2, "--window-size", 48


def test_perplexities_and_agreement_are_those_of_the_engine(command, tmp_path, text_file):
    folder = tiny.write_llama(tmp_path, vocab_size=258)  # top logprobs list only ids that the tokenizer has
    data = list(text_file.read_bytes())
    prompts = [{"prompt_token_ids": [tiny.BOS, *data[start : start + 47]]} for start in (0, 47)]
    options = {"quantization": "int4", "kv_cache_dtype": "fp8", "max_num_batched_tokens": 16}
    perplexities, best = [], []
    for each in (LLM(folder, max_num_seqs=1, **options), LLM(folder, max_num_seqs=1)):
        perplexities.append(np.exp(-np.mean([scores[24:] for scores in each.score(prompts)])))
        results = each.generate(prompts, SamplingParams(max_tokens=0, prompt_logprobs=1))
        best.append([max(step, key=lambda id: step[id].logprob) for r in results for step in r.prompt_logprobs[25:]])
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    report = json.loads(command("eval", folder, "--text", text_file, "--json", *WINDOWS, *flags).stdout)
    assert report["scored_tokens"] == 46
    assert [report["perplexity"], report["original_perplexity"]] == pytest.approx(perplexities, rel=1e-4)
    assert report["perplexity_ratio"] == pytest.approx(perplexities[0] / perplexities[1], rel=1e-4)
    assert report["top1_agreement"] == pytest.approx(np.mean(np.equal(*best)))


def test_divergence_is_from_the_originals_distribution():
    from scipy.special import softmax
    from scipy.stats import entropy

    from pallasite.evaluation import _measure

    own, original = np.random.RandomState(0).standard_normal((2, 3, 50)).astype(np.float32) * [[[1]], [[3]]]
    expected = entropy(softmax(original, 1), softmax(own, 1), axis=1)
    np.testing.assert_allclose(_measure(own, original, np.zeros(3, np.int32))[2], expected, rtol=1e-5)


def test_a_saved_model_whose_original_is_gone_still_gets_its_perplexity(command, text_file, tmp_path):
    original = tiny.write_llama(tmp_path / "original", num_hidden_layers=1)
    command("compress", original, "-o", tmp_path / "out", "--quantization", "int8")
    shutil.rmtree(original)
    with pytest.warns(UserWarning, match="--against"):
        report = command("eval", tmp_path / "out", "--text", text_file, *WINDOWS).stdout
    assert "Perplexity" in report and "ratio" not in report


def test_windows_that_cannot_be_scored_are_refused(command, tiny_folder, text_file, tmp_path):
    (tmp_path / "empty.txt").touch()
    with pytest.raises(OptionError, match="shorter than one window"):
        command("eval", tiny_folder, "--text", tmp_path / "empty.txt")
    with pytest.raises(OptionError, match="the context is 640"):
        command("eval", tiny_folder, "--text", text_file, "--window-size", 641)
    with pytest.raises(OptionError, match="different tokens"):
        command("eval", tiny_folder, "--text", text_file, "--against", tiny.write_llama(tmp_path, vocab_size=300))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_text_reads_the_same_however_it_was_saved(encoding, newline, tmp_path):
    (tmp_path / "text").write_text("Café\nnoir 🌠\n", encoding, newline=newline)
    assert read_text(tmp_path / "text") == "Café\nnoir 🌠\n"


@pytest.mark.parametrize("data", ["Café".encode("latin-1"), "Cafe".encode("utf-16-le"), b"\x1f\x8b\x08\x00"])
def test_a_file_whose_encoding_would_be_a_guess_is_refused(data, tmp_path):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(OptionError, match="save it as UTF-8"):
        read_text(tmp_path / "text")


def test_records_given_as_text_draw_a_warning(command, tiny_folder, tmp_path):
    (tmp_path / "train.JSONL").write_text('{"text": "a"}')
    with pytest.warns(UserWarning, match="read as plain text"), pytest.raises(OptionError, match="shorter than one"):
        command("eval", tiny_folder, "--text", tmp_path / "train.JSONL")


def test_eval_reads_the_start_of_a_long_text_and_calibration_all_over_it(tiny_folder):
    text, tokenizer = "a" * 70_000 + "b" * 70_000, Tokenizer(tiny_folder)
    assert first_windows(text, tokenizer, 10, 2).tolist() == [[tiny.BOS, *b"a" * 9]] * 2
    assert set(sampled_windows(text, tokenizer, 10, 20).ravel()) == {tiny.BOS, *b"ab"}
