"""Naming a GGUF model in a repository. The hub client's calls that would reach the network are replaced."""

import shutil
from fnmatch import fnmatch
from types import SimpleNamespace

import huggingface_hub
import pytest
from fixtures import gguf_writing
from huggingface_hub import constants

from pallasite.model.checkpoints.gguf import finding
from pallasite.model.checkpoints.loading import Blueprint
from pallasite.model.errors import CheckpointError

COMMIT = "c" * 40
OTHERS = ["README.md", "mmproj-F16.gguf", "m-UD-Q4_K_M.gguf", "m-BF16.gguf", "m.IQ4_XS.gguf"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    remote, cache = tmp_path / "remote", tmp_path / "cache" / "models--some--m-GGUF"
    (remote / "F16").mkdir(parents=True)
    gguf_writing.write_quantized(remote / "m-Q4_K_M.gguf")
    gguf_writing.write_quantized(remote / "F16" / "m-F16.gguf", split_max_tensors=11)
    for name in OTHERS:
        (remote / name).touch()
    files = {path.relative_to(remote).as_posix(): path for path in remote.rglob("*.*")}
    hub, real_download = SimpleNamespace(fetched=[], is_reachable=True), huggingface_hub.snapshot_download

    def model_info(self, repo, **_):
        if not hub.is_reachable:
            raise OSError("offline")
        siblings = [SimpleNamespace(rfilename=name, size=path.stat().st_size) for name, path in files.items()]
        return SimpleNamespace(sha=COMMIT, siblings=siblings)

    def download(repo, allow_patterns, **options):
        if options.get("local_files_only"):
            return real_download(repo, allow_patterns=allow_patterns, **options)
        for folder in ("refs", f"snapshots/{COMMIT}/F16"):
            (cache / folder).mkdir(parents=True, exist_ok=True)
        if options["revision"] != COMMIT:  # as in the real client, only a branch or a tag is noted
            (cache / "refs" / (options["revision"] or "main")).write_text(COMMIT)
        for name in sorted(name for name in files if any(fnmatch(name, pattern) for pattern in allow_patterns)):
            shutil.copy(files[name], cache / "snapshots" / COMMIT / name)
            hub.fetched.append(name)
        return str(cache / "snapshots" / COMMIT)

    def cat_file(self, path, start, end):
        return files[path.removeprefix(f"some/m-GGUF@{COMMIT}/")].read_bytes()[start:end]

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache.parent))
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub.HfFileSystem, "cat_file", cat_file)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return hub


@pytest.mark.parametrize(
    ("tag", "fetched"),
    [
        ("", ["m-Q4_K_M.gguf"]),
        (":q4_k_m", ["m-Q4_K_M.gguf"]),
        (":m-Q4_K_M.gguf", ["m-Q4_K_M.gguf"]),
        (":F16", ["F16/m-F16-00001-of-00002.gguf", "F16/m-F16-00002-of-00002.gguf"]),
    ],
)
def test_only_the_named_files_are_fetched_and_then_no_network_is_needed(hub, tag, fetched):
    first = Blueprint.find(f"some/m-GGUF{tag}")
    hub.is_reachable = False
    second = Blueprint.find(f"some/m-GGUF{tag}")
    assert hub.fetched == fetched
    assert (first.origin.model, first.origin.revision) == (f"some/m-GGUF{tag}", COMMIT)
    assert (first.origin, first.snapshot.model_digest) == (second.origin, second.snapshot.model_digest)


def test_planning_fetches_only_the_start_of_each_file(hub, monkeypatch):
    monkeypatch.setattr(finding, "HEADER_SAMPLE_BYTES", 10_000)
    planned = Blueprint.find("some/m-GGUF:F16", dummy=True)
    assert not hub.fetched
    assert planned.layouts == Blueprint.find("some/m-GGUF:F16").layouts != {}


def test_unknown_tag_lists_what_there_is(hub):
    with pytest.raises(CheckpointError, match=r"no GGUF file for Q4_XS; .*m-BF16.gguf, m-Q4_K_M.gguf") as caught:
        Blueprint.find("some/m-GGUF:Q4_XS")
    assert "mmproj" not in str(caught.value)


def test_unreachable_hub_and_missing_file_say_so(hub, tmp_path):
    hub.is_reachable = False
    with pytest.raises(CheckpointError, match="check the name and network"):
        Blueprint.find("some/m-GGUF:Q4_K_M")
    with pytest.raises(CheckpointError, match=r"absent.gguf does not exist"):
        Blueprint.find(tmp_path / "absent.gguf")
