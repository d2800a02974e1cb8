"""Exports, against the checkpoints of cases.py, which transformers is known to open."""

import json

import jax
import numpy as np
import pytest
import tiny
from fixtures import cases
from safetensors.numpy import load_file

from pallasite import LLM, OptionError
from pallasite.model.checkpoints import export as exporting
from pallasite.model.checkpoints import saved
from pallasite.model.checkpoints.export import export
from pallasite.model.checkpoints.loading import Blueprint
from pallasite.model.checkpoints.stored_layout import tensor_axes
from pallasite.model.training.named_tensors import NamedTensors
from pallasite.model.training.pruning import keep_layers
from pallasite.model.weights import WeightFormats

PROMPT = tiny.random_prompt(20)


def tensors_in(folder):
    return {key: tensor for path in folder.glob("*.safetensors") for key, tensor in load_file(path).items()}


def tensors_of(blueprint):
    axes = tensor_axes(blueprint.config)
    return {name: blueprint.source.read(name, *own.sizes) for name, own in axes.items()}


def save_pruned(original, kept, folder):
    weights = keep_layers(NamedTensors(original.config, tensors_of(original)), kept)
    formats, origin = WeightFormats(original.stored_dtype), saved.Origin("original", None, kept)
    saved.save(folder, list(weights.tensors), weights.tensors.get, formats, origin, original.files_to_save)
    return Blueprint.find(folder)


@pytest.mark.parametrize("case", cases.CASES)
def test_an_export_has_the_tensors_that_the_family_publishes(case, tmp_path):
    original = Blueprint.find(cases.write(tmp_path / "original", case))
    export(original, None, tmp_path / "export")
    assert Blueprint.find(tmp_path / "export").config == original.config
    ours, published = tensors_in(tmp_path / "export"), tensors_in(tmp_path / "original")
    if case.startswith("gpt2"):  # the first GPT-2 was published with no prefix
        published = {f"transformer.{key}": tensor for key, tensor in published.items()}
    if case in ("qwen3_5", "qwen3_5_moe"):  # the multimodal cases have the prefix of the text models
        ours = {key.replace("model.language_model.", "model."): tensor for key, tensor in ours.items()}
    assert ours.keys() == published.keys()
    for key, tensor in published.items():
        assert ours[key].shape == tensor.shape
        np.testing.assert_allclose(ours[key].astype("f"), tensor.astype("f"), rtol=0, atol=2e-7, err_msg=key)


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in cases.FAMILIES if case != "gemma4"])
def test_a_pruned_model_is_exported_with_the_layers_that_are_left(case, tmp_path):
    original = Blueprint.find(cases.write(tmp_path / "original", case))
    if original.config.has_experts:
        pytest.skip("compress does not prune experts")
    pruned = save_pruned(original, tuple(range(1, len(original.config.layers))), tmp_path / "pruned")
    export(pruned, None, tmp_path / "export")
    exported = Blueprint.find(tmp_path / "export")
    assert exported.config == pruned.config
    for ours, theirs in zip(*(jax.tree.leaves(tensors_of(each)) for each in (exported, pruned)), strict=True):
        np.testing.assert_allclose(ours.astype("f"), theirs.astype("f"), rtol=0, atol=2e-7)


@pytest.mark.parametrize("case", ["gpt2_scaled_by_layer", "gemma4"])
def test_pruning_that_no_config_describes_is_refused(case, tmp_path):
    original = Blueprint.find(cases.write(tmp_path / "original", case))
    with pytest.raises(OptionError, match="describes what pruning left"):
        export(save_pruned(original, (1,), tmp_path / "pruned"), None, tmp_path / "export")
    assert not (tmp_path / "export").exists()


def test_an_export_has_the_updated_weights_and_the_tokenizer(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "SHARD_BYTES", 100_000)
    llm = LLM(tiny_folder, max_num_batched_tokens=64, max_num_seqs=64)
    [before] = llm.score(PROMPT)
    llm.update_weights(jax.tree.map(lambda weight: weight * 1.01, llm.model))
    llm.export(tmp_path / "export")
    assert len(list((tmp_path / "export").glob("model-0000?-of-0000?.safetensors"))) > 1
    exported = LLM(tmp_path / "export", max_num_batched_tokens=64, max_num_seqs=64)
    np.testing.assert_array_equal(exported.score(PROMPT), llm.score(PROMPT))
    assert not np.allclose(exported.score(PROMPT), before, atol=1e-3)
    chat = [{"role": "user", "content": "Hi"}]
    assert exported.get_tokenizer().apply_chat_template(chat) == llm.get_tokenizer().apply_chat_template(chat)


@pytest.mark.slow
def test_a_quantized_model_is_exported_in_float32_with_no_second_rounding(tiny_folder, tmp_path):
    llm = LLM(tiny_folder, quantization="int4")
    llm.export(tmp_path / "export")
    assert json.loads((tmp_path / "export/config.json").read_text())["dtype"] == "float32"
    jax.tree.map(np.testing.assert_array_equal, LLM(tmp_path / "export").model, llm.model)


def test_a_part_that_is_never_loaded_is_carried_over(tmp_path):
    tower = {"vision_tower.patch.weight": np.arange(6, dtype=np.float32).reshape(1, 2, 3)}
    original = Blueprint.find(cases.write(tmp_path / "original", "gemma3", lambda tensors: tensors | tower))
    with pytest.warns(UserWarning, match="vision tower"):
        export(original, None, tmp_path / "export")
    np.testing.assert_equal(tensors_in(tmp_path / "export")["vision_tower.patch.weight"], *tower.values())


def test_only_an_earlier_export_is_replaced_and_only_when_asked(llm, tiny_folder, tmp_path):
    llm.export(tmp_path)
    with pytest.raises(OptionError, match="already holds a model"):
        llm.export(tmp_path)
    llm.export(tmp_path, dtype="float16", overwrite=True)
    assert tensors_in(tmp_path)["lm_head.weight"].dtype == np.float16
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(OptionError, match=r"holds notes\.txt"):
        llm.export(tmp_path, overwrite=True)
    with pytest.raises(OptionError, match="model's own folder"):
        llm.export(tiny_folder, overwrite=True)
    with pytest.raises(OptionError, match="dtype is 'int4'"):
        llm.export(tmp_path / "new", dtype="int4")


def test_a_full_disk_leaves_the_earlier_export_whole(llm, tmp_path, monkeypatch):
    def fail(*arguments, **keywords):
        raise OSError(28, "No space left on device")

    llm.export(tmp_path / "export")
    before = tensors_in(tmp_path / "export")
    monkeypatch.setattr(exporting, "save_file", fail)
    with pytest.raises(OptionError, match="No space left"):
        llm.export(tmp_path / "export", dtype="float32", overwrite=True)
    np.testing.assert_equal(tensors_in(tmp_path / "export"), before)
    assert [path.name for path in tmp_path.iterdir()] == ["export"]
