"""The real hub client and its cache, against a repository that is served from memory."""

import hashlib
import json
import sys
import warnings

import huggingface_hub
import pytest
import tiny
from huggingface_hub import constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils._http import default_client_factory

from pallasite import LLM, CheckpointError
from pallasite.model.checkpoints.hub import find_folder, find_tokenizer_folder

REPO, COMMIT = "some/model", "c" * 40
LOADABLE = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
EXTRAS = {
    "chat_template.jinja": b"the repository's template",
    "generation_config.json": b'{"eos_token_id": [257, 10]}',
    "additional_chat_templates/tool_use.jinja": b"tools",
}

# The hub's client is built on httpx in version 1, and on its fork httpx2 in version 2.
httpx = sys.modules[type(default_client_factory()).__module__.partition(".")[0]]


class Hub:
    def __init__(self, files):
        self.files, self.requests, self.reachable = files, [], True
        self.described_commit = COMMIT

    def answer(self, request):
        self.requests.append(path := request.url.path)
        if not self.reachable:
            raise httpx.ConnectError("no route")
        if "/tree/" in path and COMMIT not in path:
            return httpx.Response(404)
        if "/tree/" in path:
            entries = [{"type": "file", "path": name, "size": len(self.files[name]), "oid": "0"} for name in self.files]
            return httpx.Response(200, json=entries)
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in self.files]
            return httpx.Response(200, json={"id": REPO, "sha": self.described_commit, "siblings": siblings})
        content = self.files.get(path.split("/", 5)[-1])
        if content is None:
            return httpx.Response(404, headers={"X-Repo-Commit": COMMIT, "X-Error-Code": "EntryNotFound"})
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest()}
        return httpx.Response(200, headers=headers, content=content)


@pytest.fixture
def hub(tiny_folder, tmp_path, monkeypatch):
    hub = Hub({file.name: file.read_bytes() for file in tiny_folder.iterdir()} | EXTRAS)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(hub.answer)))
    yield hub
    huggingface_hub.set_client_factory(default_client_factory)


def fetch_one_by_one(names):
    """As transformers does. It leaves no listing of the repository in the cache."""
    for name in names:
        hf_hub_download(REPO, name)


def fetch_together(names):
    snapshot_download(REPO, allow_patterns=names)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def requests_of_finding(hub):
    hub.requests.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        find_folder(REPO)
    return hub.requests


def test_a_download_has_every_template_and_then_needs_no_network(hub):
    wanted = dict(hub.files)
    hub.files |= {"onnx/config.json": b"{}", "pytorch_model.bin": b""}
    assert contents(find_folder(REPO)) == wanted
    assert requests_of_finding(hub) == []


def test_a_mirror_that_describes_an_older_commit_still_serves(hub):
    hub.described_commit = "a" * 40
    assert contents(find_folder(REPO)) == hub.files


def test_a_repository_of_only_a_tokenizer_is_fetched(hub):
    hub.files = {"tokenizer.json": hub.files["tokenizer.json"]}
    assert contents(find_tokenizer_folder(REPO, None, None)) == hub.files


@pytest.mark.parametrize("fetch", [fetch_one_by_one, fetch_together])
def test_a_partial_cache_is_completed_once(hub, fetch):
    fetch(LOADABLE)
    chat = LLM(REPO).get_tokenizer().apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False)
    assert chat == "the repository's template"
    assert requests_of_finding(hub) == []
    assert contents(find_folder(REPO)) == hub.files


def test_the_hub_is_asked_only_once_for_files_that_it_lacks(hub):
    hub.files = {name: hub.files[name] for name in LOADABLE}
    fetch_one_by_one(LOADABLE)
    assert requests_of_finding(hub)
    assert requests_of_finding(hub) == []


def test_a_cache_that_transformers_filled_needs_no_network(hub):
    del hub.files["chat_template.jinja"]
    with pytest.raises(EntryNotFoundError):
        fetch_one_by_one([*hub.files, "chat_template.jinja"])
    assert requests_of_finding(hub) == []


@pytest.mark.parametrize(
    ("fetch", "message"),
    [
        (fetch_one_by_one, r"lacks generation_config\.json, which its repository may have"),
        (fetch_together, r"tool_use\.jinja, chat_template\.jinja, generation_config\.json, which its repository has"),
    ],
)
def test_offline_a_partial_cache_serves_with_a_warning(hub, fetch, message):
    fetch(LOADABLE)
    hub.reachable = False
    with pytest.warns(UserWarning, match=message):
        assert sorted(contents(find_folder(REPO))) == sorted(LOADABLE)


def test_offline_a_cache_without_weights_is_refused(hub):
    fetch_one_by_one(LOADABLE[:-1])
    hub.reachable = False
    with pytest.raises(CheckpointError, match="download failed; check the name and network"):
        find_folder(REPO)


@pytest.mark.parametrize("shards_are_cached", [False, True])
def test_the_single_file_is_preferred_to_a_stale_index(hub, shards_are_cached):
    index = json.dumps({"weight_map": dict.fromkeys(tiny.llama_tensors(tiny.LLAMA), "old.safetensors")})
    hub.files |= {"model.safetensors.index.json": index.encode(), "old.safetensors": b"stale"}
    if shards_are_cached:
        fetch_together([name for name in hub.files if name != "model.safetensors"])
    files = contents(find_folder(REPO))
    assert "model.safetensors" in files
    assert ("old.safetensors" in files) == shards_are_cached
