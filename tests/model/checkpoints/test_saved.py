"""Saved models come back bit for bit, appear whole or not at all, and are refused by name when they are damaged."""

import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import tiny
from fixtures import cases

from pallasite import LLM, CheckpointError, OptionError, SamplingParams
from pallasite.model import weights
from pallasite.model.checkpoints import saved
from pallasite.model.checkpoints.loading import Blueprint
from pallasite.sharding.mesh import DeviceGroup

# Written by release 0.1 and never to be written again: a new format version adds a folder beside it.
RELEASED = Path(__file__).with_name("released")
SMALL = {"max_num_batched_tokens": 16, "max_num_seqs": 1}


def load(folder, **options):
    return Blueprint.find(folder).load([DeviceGroup.first()], **options)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def plain_bytes(model):
    plain = {name: model.plain(name) for name in model.names}
    return {
        name: [(a.dtype, a.shape, np.asarray(a).tobytes()) for a in jax.tree.leaves(t)] for name, t in plain.items()
    }


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(RELEASED / "version_1", tmp_path / "copy")


@pytest.fixture(scope="module")
def released():
    return LLM(RELEASED / "version_1", dtype="float32", kernels="xla", **SMALL)


def test_a_model_saved_by_the_first_release_still_gives_its_output(released):
    expected = json.loads((RELEASED / "version_1.json").read_text())
    params = SamplingParams(temperature=0, max_tokens=len(expected["token_ids"]), logprobs=0)
    output = released.chat(expected["messages"], params)[0].outputs[0]
    assert output.token_ids == expected["token_ids"]
    assert output.cumulative_logprob == pytest.approx(expected["cumulative_logprob"], abs=1e-3)


@pytest.mark.parametrize(
    ("family", "quantization"), [("mixtral", "int4"), ("gemma3", "fp8"), ("mpt", "int8"), ("qwen2", None)]
)
def test_weights_come_back_bit_for_bit_on_other_kernels_unrounded(family, quantization, tmp_path, monkeypatch):
    model = load(cases.write(tmp_path / "original", family), quantization=quantization)
    Blueprint.find(tmp_path / "original").save(model, tmp_path / "saved")
    shutil.rmtree(tmp_path / "original")
    monkeypatch.delattr(weights, "quantize")
    again = load(tmp_path / "saved", kernels="xla")
    assert (again.config, again.formats) == (model.config, model.formats)
    assert plain_bytes(again) == plain_bytes(model)


def test_compress_without_a_text_saves_what_loading_makes_and_the_small_files(command, tmp_path):
    original = tiny.write_llama(tmp_path / "original", num_hidden_layers=1)
    tiny.write_json(original / "generation_config.json", {"temperature": 0.5})
    (original / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (tmp_path / "saved").mkdir()  # an empty folder holds nothing to lose
    command("compress", original, "-o", tmp_path / "saved", "--quantization", "int4")
    assert plain_bytes(load(tmp_path / "saved")) == plain_bytes(load(original, quantization="int4"))
    small = {name: data for name, data in contents(original).items() if name.suffix != ".safetensors"}
    assert small.items() <= contents(tmp_path / "saved").items()


def test_nothing_is_overwritten_unasked_and_other_folders_never(released, copy, tmp_path):
    other = tiny.write_llama(tmp_path / "other")
    (copy / "note.txt").write_text("old")
    before = contents(tmp_path)
    with pytest.raises(OptionError, match="already holds a saved model"):
        released.save(copy)
    for folder in (other, other / "config.json"):
        with pytest.raises(OptionError, match="never replaced"):
            released.save(folder, overwrite=True)
    with pytest.raises(OptionError, match="not a writable folder"):
        released.save(other / "config.json" / "below")
    assert contents(tmp_path) == before
    LLM(copy).save(copy, overwrite=True)
    assert not (copy / "note.txt").exists() and sorted(tmp_path.iterdir()) == [copy, other]
    assert Blueprint.find(copy).origin == Blueprint.find(RELEASED / "version_1").origin


@pytest.mark.parametrize(("error", "raised"), [(KeyboardInterrupt, KeyboardInterrupt), (OSError, OptionError)])
def test_a_failed_save_leaves_the_old_model_and_no_litter(error, raised, released, copy, tmp_path, monkeypatch):
    before, rename = contents(tmp_path), Path.rename

    def fail_at_the_last_moment(path, target):
        if path.name == "new":
            raise error
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", fail_at_the_last_moment)
    with pytest.raises(raised):
        released.save(copy, overwrite=True)
    assert contents(tmp_path) == before and list(tmp_path.iterdir()) == [copy]


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [flip, Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:40])])
@pytest.mark.parametrize("name", ["pallasite.json", "tokenizer.json", "weights/embedding"])
def test_a_damaged_file_is_refused_by_name(name, damage, copy):
    path = max([*(copy / name).glob("*/d/*")] or [copy / name], key=lambda file: file.stat().st_size)
    damage(path)
    with pytest.raises(CheckpointError, match=re.escape(str(path))):
        load(copy)


def test_a_newer_format_is_refused_with_the_way_out(copy):
    tiny.edit_json(copy / "pallasite.json", format_version=saved.FORMAT_VERSION + 1)
    with pytest.raises(CheckpointError, match=r"pallasite\.json has format version 3.*upgrade"):
        LLM(copy)


def test_options_that_conflict_with_a_saved_model_are_refused(command, tmp_path, tiny_folder):
    with pytest.raises(OptionError, match=r"'int8', but .* was saved in int4"):
        LLM(RELEASED / "version_1", quantization="int8")
    with pytest.raises(OptionError, match="already in int4; compress its original"):
        command("compress", RELEASED / "version_1", "-o", tmp_path / "out", "--quantization", "int8")
    with pytest.raises(OptionError, match="random"):
        LLM(tiny_folder, load_format="dummy").save(tmp_path / "out")
    assert not list(tmp_path.iterdir())
