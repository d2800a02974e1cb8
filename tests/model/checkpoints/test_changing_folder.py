"""A training run writes its next checkpoint into the folder that a model was loaded from."""

import json
import shutil

import pytest
import tiny
from safetensors.numpy import save_file

from pallasite import LLM, BatchError, CheckpointError, SamplingParams, run_batch
from pallasite.model.checkpoints.loading import Blueprint
from pallasite.runtime.engine import Engine
from pallasite.sharding.mesh import DeviceGroup

SIZES = {"max_num_batched_tokens": 64, "max_num_seqs": 64}  # those of the shared LLM, whose programs then serve
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"


@pytest.fixture
def folder(tmp_path):
    folder = tiny.write_llama(tmp_path / "model")
    (folder / TOOL_TEMPLATE).parent.mkdir()
    (folder / TOOL_TEMPLATE).write_text("tools")
    return folder


def write_next_weights(folder):
    save_file({key: -value for key, value in tiny.llama_tensors(tiny.LLAMA).items()}, folder / "model.safetensors")


def run_job(tmp_path, model, **options):
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "a"}) + "\n")
    return run_batch(tmp_path / "in.jsonl", tmp_path / "out.jsonl", model, SamplingParams(max_tokens=1), **options)


def small_files(folder):
    paths = (path for path in folder.rglob("*") if path.suffix in (".json", ".jinja") and path.name != "pallasite.json")
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def test_save_writes_the_files_that_were_loaded(folder, tmp_path):
    loaded, before = LLM(folder), small_files(folder)
    tiny.edit_json(folder / "config.json", rope_theta=5)
    tiny.edit_json(folder / "generation_config.json", temperature=2)
    (folder / TOOL_TEMPLATE).write_text("other")
    loaded.save(tmp_path / "saved")
    assert small_files(tmp_path / "saved") == before

    shutil.rmtree(folder)
    loaded.save(tmp_path / "saved", overwrite=True)
    (tmp_path / "saved" / TOOL_TEMPLATE).write_text("templates may be edited")
    assert LLM(tmp_path / "saved").get_tokenizer().eos_token_id == tiny.EOS


def test_a_job_belongs_to_the_model_that_was_loaded(folder, tmp_path):
    loaded, original = LLM(folder, **SIZES), shutil.copytree(folder, tmp_path / "original")
    write_next_weights(folder)
    run_job(tmp_path, loaded)
    with pytest.raises(BatchError, match="another model"):
        run_job(tmp_path, folder)
    assert run_job(tmp_path, original).num_resumed == 1

    (original / TOOL_TEMPLATE).write_text("other")
    with pytest.raises(BatchError, match="other chat templates"):
        run_job(tmp_path, original)


def test_a_job_stops_if_its_model_changes_before_it_is_loaded(folder, tmp_path, monkeypatch):
    load = Engine.__init__

    def load_later(*arguments, **options):
        write_next_weights(folder)
        load(*arguments, **options)

    monkeypatch.setattr(Engine, "__init__", load_later)
    with pytest.raises(CheckpointError, match="changed while the job was starting"):
        run_job(tmp_path, folder, **SIZES)


def test_weights_that_change_while_they_load_are_refused(folder):
    def progress(loaded, total):
        if loaded == 3:
            write_next_weights(folder)

    with pytest.raises(CheckpointError, match=r"model\.safetensors changed while the model was loading"):
        Blueprint.find(folder).load([DeviceGroup.first()], progress=progress)
