"""The settings of a fine-tuning run, declared once for Python and the command line."""

from dataclasses import dataclass

from pallasite.model.errors import OptionError
from pallasite.runtime.config.declared import TEXT, Rule, check_settings, real, setting, whole

MODEL_OPTIONS = ("quantization", "dtype", "revision", "kernels")  # those of `LLM` that matter to training
DEFAULT_MAX_LENGTH = 2048


def _are_names(value: object) -> bool:
    names = value if isinstance(value, list | tuple) else [value]
    return bool(value) and all(map(TEXT.accepts, names))


NAMES = Rule(str, "a list of names, or names with commas between", _are_names)


@dataclass(frozen=True)
class FinetuneSettings:
    epochs: int = setting(3, whole(1, 10_000), "Passes over the examples.")
    learning_rate: float | None = setting(
        None,
        real(0, 1, above=True),
        "Adam's highest rate. Default: 0.024 over the root of the model's width, such as 1e-3 for a width of 576.",
    )
    batch_size: int = setting(8, whole(1, 65_536), "Examples in a step: about so many, since short ones are packed.")
    rank: int = setting(16, whole(1, 1024), "Of the adapter's terms.")
    alpha: float | None = setting(
        None, real(0, 1e6, above=True), "A term is scaled by alpha over the rank. Default: twice the rank."
    )
    target_modules: str | None = setting(
        None, NAMES, "Modules to adapt, such as q_proj,v_proj or all-linear,experts. Default: all-linear."
    )
    max_length: int | None = setting(
        None, whole(2), f"Longer chats are cut, and longer texts split. Default: {DEFAULT_MAX_LENGTH:,} tokens."
    )
    held_out: float | None = setting(
        None, real(0, 0.5), "The share of the examples that only measures the loss. Default: 0.05, up to 200 examples."
    )
    seed: int = setting(0, whole(0, 2**63 - 1), "Of the adapter's first values, and of the examples' order.")
    checkpoint_seconds: float = setting(20.0, real(0, 86_400), "A checkpoint is saved so often, and after each epoch.")

    def __post_init__(self) -> None:
        check_settings(self, OptionError)
        if isinstance(self.target_modules, list | tuple):
            object.__setattr__(self, "target_modules", ",".join(self.target_modules))
