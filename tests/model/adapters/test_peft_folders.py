"""Reading and writing PEFT's folders. What PEFT computes from them is in test_against_peft.py."""

import json
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
import tiny
from fixtures import adapters, cases
from safetensors.numpy import load_file

from pallasite import CheckpointError, OptionError
from pallasite.model.adapters.adapter import fuse
from pallasite.model.adapters.base import AdapterBase
from pallasite.model.adapters.initial import initial_adapter
from pallasite.model.adapters.reading import read_adapter
from pallasite.model.adapters.writing import write_adapter
from pallasite.model.checkpoints.loading import Blueprint

Q = "base_model.model.model.layers.0.self_attn.q_proj"


def base_of(folder):
    return AdapterBase.of(Blueprint.find(folder))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return base_of(adapters.write_base(tmp_path_factory.mktemp("base"), "all_linear"))


def assert_same_changes(first, second, base):
    assert first.terms.keys() == second.terms.keys()
    for name in first.terms:
        ours, theirs = (fuse(each.terms[name], base.matrices[name].shape(None)[0]) for each in (first, second))
        np.testing.assert_allclose(ours.b @ ours.a, theirs.b @ theirs.a, atol=1e-5)


@pytest.mark.parametrize("name", [name for name in adapters.ADAPTERS if name != "each_expert"])
def test_an_adapter_is_written_with_the_tensors_that_peft_saved(name, tmp_path):
    base = base_of(adapters.write_base(tmp_path / "base", name))
    adapter = read_adapter(adapters.write_peft(tmp_path / "theirs", name), base)
    write_adapter(adapter, base, tmp_path / "ours")
    np.testing.assert_equal(load_file(tmp_path / "ours/adapter_model.safetensors"), adapters.tensors_of(name))
    assert_same_changes(read_adapter(tmp_path / "ours", base), adapter, base)


@pytest.mark.parametrize("case", cases.FAMILIES)
def test_an_adapter_of_every_module_comes_back_from_its_folder(case, tmp_path):
    base = base_of(cases.write(tmp_path / "base", case))
    targets = [target for target in base.targets.values() if target.name.layer is not None and target.expert is None]
    adapter = initial_adapter(base, 2, 3, [base.path(target) for target in targets], seed=0)
    assert adapter.terms.keys() == {name for name in base.matrices if name.layer is not None}
    adapter = jax.tree.map(lambda array: np.random.RandomState(array.size).randn(*array.shape).astype("f"), adapter)
    write_adapter(adapter, base, tmp_path / "adapter")
    assert_same_changes(read_adapter(tmp_path / "adapter", base), adapter, base)


def test_the_digest_follows_the_content_alone(base, tmp_path):
    def digest(folder, **changes):
        return read_adapter(adapters.write_peft(tmp_path / folder, "all_linear", **changes), base).digest()

    def in_bfloat16(tensors):
        return {key: tensor.astype(ml_dtypes.bfloat16) for key, tensor in tensors.items()}

    def one_changed(tensors):
        tensors[f"{Q}.lora_B.weight"][-1, -1] += 1
        return tensors

    assert digest("a") == digest("b", lora_dropout=0.1, use_dora=False, modules_to_save=None, qalora_group_size=16)
    changed = digest("a", lora_alpha=7), digest("a", edit=one_changed), digest("a", edit=in_bfloat16)
    assert len({digest("a"), *changed}) == 4


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("use_dora", True),
        ("modules_to_save", ["lm_head"]),
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        ("bias", "all"),
        ("lora_bias", True),
        ("init_lora_weights", "pissa_niter_4"),
        ("trainable_token_indices", [3]),
        ("use_a_later_variant", True),
        ("r", "4"),
        ("use_rslora", "false"),
        ("lora_alpha", float("nan")),
        ("rank_pattern", {"(": 4}),
        ("alpha_pattern", ["q_proj"]),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(base, tmp_path, setting, value):
    with pytest.raises(CheckpointError, match=f"has {setting}="):
        read_adapter(adapters.write_peft(tmp_path, "all_linear", **{setting: value}), base)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{Q}.lora_magnitude_vector": np.ones(3)}, "holds .*lora_magnitude_vector"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": np.ones((4, 258))}, "holds .*lora_embedding_A"),
        ({"base_model.model.lm_head.base_layer.weight": np.ones((260, 72))}, "another base.*its head"),
        ({f"{Q}.lora_A.weight": np.ones((5, 72))}, "gives .*q_proj the rank 4"),
        ({f"{Q}.lora_A.weight": np.full((4, 72), np.nan)}, "NaN or infinity for .*q_proj"),
        ({f"{Q}.lora_A.weight": None}, "only lora_B"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(base, tmp_path, changes, message):
    def edit(tensors):
        return {key: tensor for key, tensor in (tensors | changes).items() if tensor is not None}

    with pytest.raises(CheckpointError, match=message):
        read_adapter(adapters.write_peft(tmp_path, "all_linear", edit), base)


@pytest.mark.parametrize("changes", [{"hidden_size": 48}, {"num_hidden_layers": 1}, {"num_key_value_heads": 6}])
def test_an_adapter_of_another_base_is_refused_with_both_names(base, tmp_path, changes):
    other = base_of(tiny.write_llama(tmp_path / "other", **changes))
    folder = adapters.write_peft(tmp_path / "adapter", "all_linear", base_model_name_or_path="owner/original")
    with pytest.raises(CheckpointError, match=r"for another base than .*other: .*trained on owner/original"):
        read_adapter(folder, other)
    with pytest.raises(OptionError, match="for another base"):
        other.check(read_adapter(folder, base))


def test_a_base_of_the_same_shapes_and_another_name_is_warned_of(base, tmp_path, recwarn):
    named = AdapterBase("owner/Model-1B-Instruct", base.family, base.config)
    copy = "unsloth/model-1b-instruct-bnb-4bit"
    read_adapter(adapters.write_peft(tmp_path, "all_linear", base_model_name_or_path=copy), named)
    assert not recwarn
    with pytest.warns(UserWarning, match="trained on owner/Model-1B, not owner/Model-1B-Instruct"):
        read_adapter(adapters.write_peft(tmp_path, "all_linear", base_model_name_or_path="owner/Model-1B"), named)


def test_a_damaged_or_pickled_adapter_is_refused(base, tmp_path):
    weights = adapters.write_peft(tmp_path, "all_linear") / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(CheckpointError, match="cut short"):
        read_adapter(tmp_path, base)
    weights.rename(tmp_path / "adapter_model.bin")
    with pytest.raises(CheckpointError, match="Pickled"):
        read_adapter(tmp_path, base)
    with pytest.raises(CheckpointError, match="neither a folder nor a hub id"):
        read_adapter(str(tmp_path / "missing"), base)


def test_a_hub_id_is_fetched_once_and_then_read_from_the_cache(base, tmp_path, monkeypatch):
    source, repository = adapters.write_peft(tmp_path / "source", "patterns"), tmp_path / "cache/models--owner--name"
    downloads = []

    def download(repo, allow_patterns):
        downloads.append((repo, sorted(allow_patterns)))
        snapshot = shutil.copytree(source, repository / "snapshots" / ("0" * 40))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(snapshot.name)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert len({read_adapter(each, base).digest() for each in ("owner/name", "owner/name", source)}) == 1
    assert downloads == [("owner/name", ["adapter_config.json", "adapter_model.safetensors"])]


def test_target_modules_are_written_as_short_names_where_those_are_exact(base, tmp_path):
    def written(*names):
        write_adapter(initial_adapter(base, 2, None, names, seed=0), base, tmp_path)
        return json.loads((tmp_path / "adapter_config.json").read_text())["target_modules"]

    assert written("v_proj", "q_proj") == ["q_proj", "v_proj"]
    assert written("1.mlp.up_proj") == ["model.layers.1.mlp.up_proj"]
    with pytest.raises(OptionError, match=r"'c_attn'.*choose from q_proj, k_proj"):
        written("c_attn")
