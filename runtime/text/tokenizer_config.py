"""What the small files beside a vocabulary say: its special and added tokens."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pallasite.model.checkpoints.json_file import read_json
from pallasite.model.errors import CheckpointError


@dataclass(frozen=True)
class AddedToken:
    id: int
    content: str
    special: bool = False
    lstrip: bool = False  # it swallows the white space before it
    rstrip: bool = False


class TokenizerConfig:
    def __init__(self, folder: Path) -> None:
        config, older = read_json(folder / "tokenizer_config.json"), read_json(folder / "special_tokens_map.json")
        self.values = values = older | config if "added_tokens_decoder" in config else config | older  # as transformers
        model = read_json(folder / "config.json")
        self.model_type = model.get("model_type")
        # GPT-2's tokenizer files name no special tokens, so only the model's ids say which they are.
        ids = model | read_json(folder / "generation_config.json")
        self.special_token_ids: dict[str, int] = {
            role: id for role in ("bos_token", "eos_token") if type(id := ids.get(f"{role}_id")) is int
        }
        extra = values.get("extra_special_tokens") or values.get("additional_special_tokens") or []
        try:
            named = {key: _content(value) for key, value in (values | (extra if type(extra) is dict else {})).items()}
            self.special_tokens = {k: v for k, v in named.items() if k.endswith("_token") and isinstance(v, str) and v}
            unnamed = values.get("additional_special_tokens") or (extra if isinstance(extra, list) else [])
            self.unnamed_special_tokens = [str(_content(token)) for token in unnamed]
            self.added_tokens = [
                *(AddedToken(int(id), content) for content, id in read_json(folder / "added_tokens.json").items()),
                *(_added_token(int(id), entry) for id, entry in (values.get("added_tokens_decoder") or {}).items()),
            ]
        except CheckpointError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"{folder} has a malformed token in tokenizer_config.json or added_tokens.json ({error!r}); "
                "mend it or download it again"
            ) from None


def read_text(path: Path) -> str:
    """In whichever Unicode encoding it was saved."""
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except (OSError, UnicodeError) as error:
        raise CheckpointError(f"{path} cannot be read ({error}); save it as UTF-8 or download it again") from None


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _added_token(id: int, entry: dict[str, Any]) -> AddedToken:
    if not isinstance(entry["content"], str) or not entry["content"]:
        raise ValueError(f"token {id} has no text")
    return AddedToken(id, entry["content"], *(bool(entry.get(flag)) for flag in ("special", "lstrip", "rstrip")))
