"""Checkpoints as they are really found: sharded, tied, spelled differently, or damaged."""

import json
import socket

import jax
import numpy as np
import pytest
import tiny
from tiny import LLAMA, random_prompt

from pallasite import LLM, CheckpointError


def scores(folder, **options):
    return LLM(folder, max_num_batched_tokens=16, **options).score(random_prompt(16))[0].tolist()


def test_sharded_and_single_files_are_the_same_model(tmp_path, tiny_folder):
    assert scores(tiny.write_llama(tmp_path, shards=3)) == scores(tiny_folder)


def test_tied_embeddings_load_with_or_without_a_head_and_are_held_once(tmp_path):
    tied = LLAMA | {"tie_word_embeddings": True}
    absent = tiny.llama_tensors(tied)
    present = absent | {"lm_head.weight": absent["model.embed_tokens.weight"].copy()}
    cases = {"absent": (tied, absent), "present": (tied, present), "untied": (LLAMA, present)}
    folders = [tiny.write_checkpoint(tmp_path / name, *case) for name, case in cases.items()]
    assert scores(folders[0]) == scores(folders[1]) == scores(folders[2])
    sizes = [sum(a.nbytes for a in jax.tree.leaves(LLM(folder)._engine.model.decoder)) for folder in folders]
    assert sizes[0] == sizes[1] <= sizes[2] - absent["model.embed_tokens.weight"].nbytes


def test_each_spelling_of_the_rotary_settings_is_the_same_model(tmp_path, tiny_folder):
    spellings = [
        {"rope_theta": 500, "rope_scaling": None, "torch_dtype": "bfloat16"},
        {"rope_theta": 500.0, "rope_scaling": {"type": "default"}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}, "dtype": "bfloat16"},
    ]
    results = [scores(tiny.write_llama(tmp_path / str(index), **each)) for index, each in enumerate(spellings)]
    assert results[0] == results[1] == results[2] != scores(tiny_folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_like_a_clean_one(tmp_path, tiny_folder, encoding):
    tiny.write_llama(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA, indent=1), encoding, newline="\r\n")
    assert scores(tmp_path) == scores(tiny_folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_scaling": {"type": "spiral", "factor": 2}}, "spiral"),
        ({"model_type": "rwkv"}, "rwkv.*llama"),
        ({"hidden_act": "mish"}, "mish"),
        ({"hidden_size": "72"}, "hidden_size"),
        ({"num_hidden_layers": 3}, r"layers\.2\."),
        ({"intermediate_size": 101}, r"gate_proj.*\(100, 72\).*\(101, 72\)"),
        ({"head_dim": None}, "q_proj"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "aqlm"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(tmp_path, changes, message):
    tiny.edit_json(tiny.write_llama(tmp_path) / "config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        LLM(tmp_path)


@pytest.mark.parametrize("name", ["model-00002-of-00003.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("cut_short", [True, False])
def test_a_file_that_is_missing_or_cut_short_is_named(tmp_path, name, cut_short):
    path = tiny.write_llama(tmp_path, shards=3) / name
    path.write_bytes(path.read_bytes()[:-9]) if cut_short else path.unlink()
    with pytest.raises(CheckpointError, match=name):
        LLM(tmp_path)


def test_a_tensor_of_integers_is_refused_by_name(tmp_path):
    tensors = tiny.llama_tensors(LLAMA) | {"model.layers.1.mlp.up_proj.weight": np.zeros((100, 72), np.int8)}
    with pytest.raises(CheckpointError, match=r"layers\.1\.mlp\.up_proj.*I8"):
        LLM(tiny.write_checkpoint(tmp_path, LLAMA, tensors))


def test_dummy_weights_need_no_weight_files(tmp_path):
    (tiny.write_llama(tmp_path) / "model.safetensors").unlink()
    assert np.std(scores(tmp_path, load_format="dummy")) > 0.1


def test_a_downloaded_model_loads_with_no_network(monkeypatch):
    LLM(tiny.SMOLLM).close()
    monkeypatch.setattr(socket.socket, "send", lambda *_: pytest.fail("it used the network"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("it asked the hub"))
    assert LLM(tiny.SMOLLM).get_tokenizer().eos_token_id == 2
