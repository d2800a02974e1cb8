import jax
import numpy as np
import pytest
from fixtures import cases

from pallasite.model.checkpoints.loading import Blueprint
from pallasite.model.errors import CheckpointError
from pallasite.sharding.mesh import DeviceGroup


def load(folder, **options):
    return Blueprint.find(folder).load([DeviceGroup.first()], kernels="xla", **options)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gemma3"])
def test_tensors_as_transformers_5_saves_them_give_the_same_weights(name, tmp_path):
    published = load(cases.write(tmp_path / "published", name))
    config = cases.expected(name)["saved_config"]
    saved = load(cases.write(tmp_path / "saved", name, cases.as_in_transformers_5, config))
    for ours, theirs in zip(jax.tree.leaves(published.decoder), jax.tree.leaves(saved.decoder), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_missing_expert_is_named_as_it_is_published(tmp_path):
    lost = "layers.1.block_sparse_moe.experts.3.w3.weight"
    cases.write(tmp_path, "mixtral", lambda tensors: {k: v for k, v in tensors.items() if k != f"model.{lost}"})
    with pytest.raises(CheckpointError, match=lost):
        load(tmp_path)


def test_stack_with_too_few_experts_is_refused_by_name(tmp_path):
    def cut(tensors):
        return {k: v[1:] if k.endswith("down_proj") else v for k, v in cases.as_in_transformers_5(tensors).items()}

    with pytest.raises(CheckpointError, match=r"experts\.down_proj has the shape \(4, 72, 100\)"):
        load(cases.write(tmp_path, "mixtral", cut))


@pytest.mark.parametrize("name", ["qwen3_moe", "gemma2", "gpt2"])
def test_progress_ends_at_its_total(name, tmp_path):
    reports = []
    load(cases.write(tmp_path, name), progress=lambda *report: reports.append(report))
    assert reports[-1] == (len(reports), len(reports))


def test_code_in_a_checkpoint_is_never_run(tmp_path):
    config = cases.CASES["mpt"] | {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (cases.write(tmp_path, "mpt", config=config) / "own.py").write_text("raise SystemExit('it ran')")
    assert load(tmp_path).config.layers[0].mixer.qkv_limit == 2


def test_pickle_is_refused_with_the_way_to_convert_it(tmp_path):
    for file in cases.write(tmp_path, "mpt").glob("model*"):
        file.unlink()
    (tmp_path / "pytorch_model.bin").write_bytes(b"")
    with pytest.raises(CheckpointError, match=r"never loaded.*save_pretrained"):
        load(tmp_path)
