"""Finding a model's files: in a folder, in the local Hugging Face cache, or on the hub."""

import contextlib
import glob
import os
import warnings
from collections.abc import Collection, Iterator
from fnmatch import fnmatch
from pathlib import Path

from pallasite.model.checkpoints.embedding_config import EMBEDDING_FILES, MODULES, is_embedding_file
from pallasite.model.checkpoints.json_file import read_json
from pallasite.model.errors import CheckpointError

SINGLE_FILE, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model")  # the first that is there serves
TOKEN_FILES = ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json")
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
SMALL_FILES = ("*config.json", *VOCABULARY_FILES, *TOKEN_FILES, NAMED_TEMPLATES, SHARD_INDEX, *EMBEDDING_FILES)
# A model loads without these, but then it chats, samples or stops differently.
OPTIONAL_FILES = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja")
HUB_TIMEOUT_SECONDS = 5  # where the cache can serve without the hub


def find_folder(
    model: str | os.PathLike[str], revision: str | None = None, weights: bool = True, cache_dir: str | None = None
) -> Path:
    """A model that the local cache is known to hold whole is used as it is there, with no look at the network."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision:
            raise CheckpointError(f"revision={revision!r} is for hub ids, but {folder} is a folder; leave it out")
    elif folder.exists():
        raise CheckpointError(f"{model} is a file; name the folder that holds it and its config.json")
    elif cached := _cached(str(model), revision, weights, cache_dir):
        folder = cached
        _complete(str(model), folder, weights)
    else:
        folder = _download(str(model), revision, weights, cache_dir)
    if not (folder / "config.json").is_file():
        raise CheckpointError(f"{model} has no config.json; name a Hugging Face model, or GGUF as MODEL:Q4_K_M")
    return folder


def find_tokenizer_folder(name: str, revision: str | None, cache_dir: str | None) -> Path:
    """Unlike a model's folder, it needs no config.json."""
    folder = Path(name).expanduser()
    if not folder.exists():
        return _cached(name, revision, False, cache_dir) or _download(name, revision, False, cache_dir)
    if revision or not folder.is_dir():
        raise CheckpointError(f"the tokenizer {name} must be a folder, with no tokenizer_revision, or a hub id")
    return folder


def weight_files(folder: Path) -> list[Path]:
    names = weight_names(folder)
    if names == [SINGLE_FILE] and not (folder / SINGLE_FILE).exists():
        raise CheckpointError(
            f"{folder} has neither {SINGLE_FILE} nor {SHARD_INDEX}. Pickled weights (.bin, .pt) can run code, so they "
            "are never loaded; convert them with transformers: "
            "AutoModelForCausalLM.from_pretrained(MODEL).save_pretrained(FOLDER), and the same with AutoTokenizer"
        )
    return [folder / name for name in names]


def weight_names(folder: Path) -> list[str]:
    shards = None if (folder / SINGLE_FILE).exists() else read_json(folder / SHARD_INDEX).get("weight_map")
    return sorted({Path(str(name)).name for name in shards.values()}) if isinstance(shards, dict) else [SINGLE_FILE]


def _cached(repo: str, revision: str | None, weights: bool, cache_dir: str | None) -> Path | None:
    """The cache's folder for one commit, if a model can be loaded from it."""
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(repo, "config.json", cache_dir=cache_dir, revision=revision)
    except ValueError:
        raise CheckpointError(f"{repo!r} is neither a folder nor a hub id such as 'openai-community/gpt2'") from None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    has_weights = not weights or all((folder / name).exists() for name in weight_names(folder))
    return folder if has_weights and any((folder / name).exists() for name in VOCABULARY_FILES) else None


def _complete(repo: str, folder: Path, weights: bool) -> None:
    """Another tool may have fetched only some files, or a download was cut off. The commit stays the cached one."""
    listing = _cached_listing(folder)
    missing = _unaccounted_for(folder) if listing is None else _missing(folder, listing, weights)
    if not missing:
        return
    from huggingface_hub import HfApi, snapshot_download

    try:
        files = HfApi().model_info(repo, revision=folder.name, timeout=HUB_TIMEOUT_SECONDS).siblings or []
        listing = [file.rfilename for file in files]
        # Even with nothing to fetch, this puts the listing in the cache, so that the hub is asked only once.
        patterns = ["config.json", *map(glob.escape, _missing(folder, listing, weights))]
        snapshot_download(repo, revision=folder.name, cache_dir=folder.parents[2], allow_patterns=patterns)
    except Exception as error:  # the hub client's network errors have no common base
        if listing is not None:
            missing = _missing(folder, listing, weights)
        elif _has_other_template(folder):
            missing = [name for name in missing if name != "chat_template.jinja"]
        if missing:
            warnings.warn(
                f"the cached copy of {repo} lacks {', '.join(missing)}, which its repository "
                f"{'may have' if listing is None else 'has'}, so its answers may differ; load it once where the hub "
                f"can be reached ({type(error).__name__}: {error})",
                stacklevel=1,
            )


def _cached_listing(folder: Path) -> Collection[str] | None:
    """The repository's files, where the hub client has noted them. Its own reader of this file is slow to import."""
    with contextlib.suppress(CheckpointError):
        return read_json(folder.parents[1] / "trees" / f"{folder.name}.json").get("files")
    return None


def _missing(folder: Path, listing: Collection[str], weights: bool) -> list[str]:
    """The repository's files that would be read, and are not in the cache."""
    wanted = {*OPTIONAL_FILES, *TOKEN_FILES, "tokenizer.json"}
    wanted.update(name for name in listing if fnmatch(name, NAMED_TEMPLATES) or is_embedding_file(name))
    if weights:
        wanted.add(SINGLE_FILE)  # beside it, shards are left over from an earlier upload
    if "chat_template.jinja" in listing:
        wanted.remove("chat_template.json")  # it would not be read
    return sorted(name for name in wanted if name in listing and not (folder / name).exists())


def _unaccounted_for(folder: Path) -> list[str]:
    """Files that are neither in the cache, nor marked there as absent from the repository."""
    marks = folder.parents[1] / ".no_exist" / folder.name
    return [name for name in OPTIONAL_FILES if not (folder / name).exists() and not (marks / name).exists()]


def _has_other_template(folder: Path) -> bool:
    return any("chat_template" in read_json(folder / name) for name in ("tokenizer_config.json", "chat_template.json"))


def _download(repo: str, revision: str | None, weights: bool, cache_dir: str | None) -> Path:
    from huggingface_hub import snapshot_download

    def fetch(patterns: list[str], version: str | None, skips_nested: bool = True) -> Path:
        nested = ["*/*config.json"] if skips_nested else []  # those of other models in the same repository
        return Path(
            snapshot_download(
                repo, revision=version, cache_dir=cache_dir, allow_patterns=patterns, ignore_patterns=nested
            )
        )

    with explained_failures(repo, revision):
        commit = _commit_of(repo, revision, cache_dir)
        # As in transformers, the single file comes first: an index beside it is left over from an earlier upload.
        folder = fetch([*SMALL_FILES, SINGLE_FILE] if weights else [*SMALL_FILES], commit)
        if weights and not (folder / SINGLE_FILE).exists():
            fetch(weight_names(folder), folder.name)
        if (folder / MODULES).exists():
            fetch([*EMBEDDING_FILES], folder.name, skips_nested=False)
        return folder


def _commit_of(repo: str, revision: str | None, cache_dir: str | None) -> str | None:
    """The one that a file comes from, as in transformers. A mirror's description of a repository can be older."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    try:
        # With no network this fails at once, where a download would try again for half a minute.
        get_hf_file_metadata(hf_hub_url(repo, "config.json", revision=revision))
        return Path(hf_hub_download(repo, "config.json", revision=revision, cache_dir=cache_dir)).parent.name
    except errors.RemoteEntryNotFoundError:  # a tokenizer's repository needs none
        return revision


@contextlib.contextmanager
def explained_failures(repo: str, revision: str | None) -> Iterator[None]:
    """Around calls of the hub client."""
    from huggingface_hub import errors

    try:
        yield
        return
    except errors.GatedRepoError:
        advice = f"is gated: accept its terms at https://huggingface.co/{repo}, then run `hf auth login`"
    except errors.RevisionNotFoundError:
        advice = f"has no revision {revision!r}; name one of its branches, tags or commits"
    except errors.RepositoryNotFoundError:
        advice = "is neither a folder nor a model on the hub; check the name, or run `hf auth login` if it is private"
    except Exception as error:  # the hub client's network errors have no common base
        advice = f"is not a folder or in the local cache, and its download failed; check the name and network ({error})"
    raise CheckpointError(f"{repo} {advice}")
