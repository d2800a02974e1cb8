"""No stored tensor goes unread in silence."""

import json
import warnings

import numpy as np
import pytest
import tiny
from fixtures import cases
from tiny import LLAMA
from typer.testing import CliRunner

from pallasite import LLM, CheckpointError
from pallasite.cli import app

TIED = LLAMA | {"tie_word_embeddings": True}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SIZES = {"max_num_batched_tokens": 64, "max_num_seqs": 64}  # those of the shared LLM, whose programs then serve


def scores(llm):
    return llm.score(tiny.random_prompt(16))[0].tolist()


@pytest.fixture
def own_head(tmp_path):
    """The shared LLM's tensors, under a config that calls them tied."""
    return tiny.write_checkpoint(tmp_path / "own head", TIED, tiny.llama_tensors(LLAMA), shards=2)


def test_a_stored_head_that_differs_is_used_and_saved(own_head, llm, tmp_path):
    loaded = LLM(own_head, **SIZES)
    assert scores(loaded) == scores(llm)
    np.testing.assert_array_equal(loaded.model.decoder.head[...], llm.model.decoder.head[...])
    loaded.save(tmp_path / "saved")
    assert scores(LLM(tmp_path / "saved", **SIZES)) == scores(llm)


def test_a_stored_head_that_differs_is_planned_for(own_head, tiny_folder):
    def planned(folder):
        result = CliRunner().invoke(app, ["plan", str(folder), "--hardware", "t4", "--json"])
        return json.loads(result.stdout.replace(json.dumps(str(folder)), '"model"'))

    assert planned(own_head) == planned(tiny_folder)


@pytest.mark.slow
def test_a_stored_head_that_differs_is_sharded(own_head, llm):
    sharded = LLM(own_head, tensor_parallel_size=2, pipeline_parallel_size=2, **SIZES)
    np.testing.assert_allclose(scores(sharded), scores(llm), atol=0.02)


@pytest.mark.parametrize("change", [0, 1])
def test_a_head_of_another_type_is_tied_unless_even_its_last_value_differs(tmp_path, change):
    config = TIED | {"vocab_size": 2100}
    tensors = tiny.llama_tensors(config)
    tensors[HEAD] = tensors[EMBEDDING].astype(np.float32)
    tensors[HEAD][-1, -1] += change
    assert (LLM(tiny.write_checkpoint(tmp_path, config, tensors)).model.decoder.head is None) == (not change)


def test_a_tied_checkpoint_may_store_only_its_head(tmp_path):
    tensors = tiny.llama_tensors(TIED)
    table = tensors[HEAD] = tensors.pop(EMBEDDING)
    model = LLM(tiny.write_checkpoint(tmp_path, TIED, tensors)).model
    assert model.decoder.head is None
    np.testing.assert_array_equal(model.decoder.embedding[...], table.astype(np.float32))


def warnings_of_loading(folder, family, extra):
    cases.write(folder, family, lambda tensors: tensors | extra)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        LLM(folder).close()
    return [str(warning.message) for warning in caught if str(folder) in str(warning.message)]


@pytest.mark.parametrize(
    ("family", "key"),
    [
        ("mistral", "model.layers.1.self_attn.q_proj.bias"),
        ("mistral", "model.layers.0.self_attn.q_norm.weight"),
        ("mistral", "lm_head.bias"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.5.w1.weight"),
    ],
)
def test_an_unread_tensor_that_would_change_the_answers_is_refused(tmp_path, family, key):
    with pytest.raises(CheckpointError, match=f"{key}.*correct config.json"):
        warnings_of_loading(tmp_path, family, {key: np.ones(8, np.float32)})


@pytest.mark.parametrize(
    ("key", "value"),
    [("v_head.summary.weight", 1), ("model.layers.10.mlp.up_proj.weight", 1), ("model.layers.1.mlp.up_proj.bias", 0)],
)
def test_an_unread_tensor_that_changes_nothing_is_named_in_a_warning(tmp_path, key, value):
    [warning] = warnings_of_loading(tmp_path, "mistral", {key: np.full(8, value, np.float32)})
    assert key in warning


@pytest.mark.parametrize(
    ("family", "key"),
    [("mixtral", "model.layers.0.self_attn.rotary_emb.inv_freq"), ("gpt2", "transformer.h.1.attn.bias")],
)
def test_a_known_buffer_is_passed_over(tmp_path, family, key):
    assert warnings_of_loading(tmp_path, family, {key: np.ones(8, np.uint8)}) == []


def test_a_vision_tower_is_mentioned_once(tmp_path):
    keys = [
        "vision_tower.vision_model.encoder.layers.0.mlp.fc1.weight",
        "multi_modal_projector.mm_soft_emb_norm.weight",
    ]
    [warning] = warnings_of_loading(tmp_path, "gemma3", dict.fromkeys(keys, np.ones(8, np.float32)))
    assert "has a vision tower" in warning and "fc1" not in warning
