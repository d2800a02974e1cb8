"""How one prompt is embedded."""

from dataclasses import dataclass

from pallasite.model.errors import RequestError
from pallasite.runtime.config.declared import SWITCH, TEXT, check_settings, setting, whole
from pallasite.runtime.config.sampling_params import KEPT_TOKENS


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    dimensions: int | None = setting(None, whole(1), "Keep only this many of the first numbers, before normalizing.")
    normalize: bool | None = setting(None, SWITCH, "Scale the embedding to length 1. Default: as the checkpoint says.")
    prompt_name: str | None = setting(None, TEXT, "One of the checkpoint's prompts, to put before the text.")
    truncate_prompt_tokens: int | None = setting(
        None, KEPT_TOKENS, "Cut the end off a text that has more tokens than this; -1 is the model's limit."
    )

    def __post_init__(self) -> None:
        check_settings(self, RequestError)
