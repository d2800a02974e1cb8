"""The hub client is replaced here; nothing touches the network."""

import shutil
from fnmatch import fnmatch
from unittest.mock import Mock

import huggingface_hub
import pytest
from fixtures import cases
from huggingface_hub import constants, errors

from pallasite.model.checkpoints.hub import find_folder
from pallasite.model.errors import CheckpointError


@pytest.fixture
def remote(tmp_path, monkeypatch):
    """A folder that plays the hub's copy of every repository."""
    remote, cache = cases.write(tmp_path / "remote", "mistral"), tmp_path / "cache"
    cache.mkdir()

    def download(repo, allow_patterns, **_):
        for file in remote.iterdir():
            if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, cache)
        return str(cache)

    def cached(repo, name, **_):
        return str(cache / name) if (cache / name).exists() else None

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr("pallasite.model.checkpoints.hub._commit_of", lambda repo, revision, cache_dir: revision)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    return remote


def names(folder):
    return {file.name for file in folder.iterdir()}


def test_lone_tokenizer_model_is_fetched_once_and_code_and_pickles_never(remote, monkeypatch):
    (remote / "tokenizer.json").rename(remote / "tokenizer.model")
    for name in ("added_tokens.json", "generation_config.json"):
        (remote / name).write_text("{}")
    wanted = names(remote)
    for name in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py"):
        (remote / name).touch()
    folder = find_folder("some/model")
    assert names(folder) == wanted
    monkeypatch.setattr(huggingface_hub, "snapshot_download", Mock(side_effect=OSError("offline")))
    assert find_folder("some/model") == folder


def test_interrupted_download_is_finished(remote):
    next(find_folder("some/model").glob("model-00002*")).unlink()
    assert names(find_folder("some/model")) == names(remote)


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (errors.GatedRepoError, "accept its terms at https://huggingface.co/some/model, then run `hf auth login`"),
        (errors.RepositoryNotFoundError, "check the name, or run `hf auth login` if it is private"),
        (errors.RevisionNotFoundError, "no revision 'v9'"),
        (OSError, "check the name and network"),
    ],
)
def test_failed_download_says_what_to_do_next(error, advice, remote, monkeypatch):
    raised = error("no") if error is OSError else error("no", response=Mock(headers={}))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", Mock(side_effect=raised))
    with pytest.raises(CheckpointError, match=advice):
        find_folder("some/model", "v9")
