"""Finding a model's files: in a folder, in the local Hugging Face cache, or on the hub."""

import os
from pathlib import Path

from pallasite.model.errors import CheckpointError
from pallasite.model.settings import read_json

SINGLE_FILE, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model")  # the first that is there serves
TOKEN_FILES = ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json")
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
SMALL_FILES = ("*config.json", *VOCABULARY_FILES, *TOKEN_FILES, SHARD_INDEX)
GGUF_ADVICE = "name the original model, and set quantization to shrink it"


def find_folder(model: str | os.PathLike[str], revision: str | None = None, weights: bool = True) -> Path:
    """A model in the local cache is used as it is there, with no look at the network."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision:
            raise CheckpointError(f"revision={revision!r} is for hub ids, but {folder} is a folder; leave it out")
    elif folder.suffix == ".gguf":
        raise CheckpointError(f"{model} is a GGUF file; {GGUF_ADVICE}")
    elif folder.exists():
        raise CheckpointError(f"{model} is a file; name the folder that holds it and its config.json")
    else:
        folder = _cached(str(model), revision, weights) or _download(str(model), revision, weights)
    # A repository's GGUF files are never fetched, so there only its name tells.
    if (any(folder.glob("*.gguf")) or str(model).lower().endswith("gguf")) and not any(folder.glob("*.safetensors*")):
        raise CheckpointError(f"{model} holds GGUF files; {GGUF_ADVICE}")
    if not (folder / "config.json").is_file():
        raise CheckpointError(f"{model} has no config.json; name a model saved in the Hugging Face layout")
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


def _cached(repo: str, revision: str | None, weights: bool) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(repo, "config.json", revision=revision)
    except ValueError:
        raise CheckpointError(f"{repo!r} is neither a folder nor a hub id such as 'openai-community/gpt2'") from None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    has_weights = not weights or all((folder / name).exists() for name in weight_names(folder))
    return folder if has_weights and any((folder / name).exists() for name in VOCABULARY_FILES) else None


def _download(repo: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import errors, snapshot_download

    def fetch(patterns: list[str]) -> Path:
        return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))

    try:
        folder = fetch(list(SMALL_FILES))
        return fetch(weight_names(folder)) if weights else folder
    except errors.GatedRepoError:
        advice = f"is gated: accept its terms at https://huggingface.co/{repo}, then run `hf auth login`"
    except errors.RevisionNotFoundError:
        advice = f"has no revision {revision!r}; name one of its branches, tags or commits"
    except errors.RepositoryNotFoundError:
        advice = "is neither a folder nor a model on the hub; check the name, or run `hf auth login` if it is private"
    except Exception as error:  # the hub client's network errors have no common base
        advice = f"is not a folder or in the local cache, and its download failed; check the name and network ({error})"
    raise CheckpointError(f"{repo} {advice}")
