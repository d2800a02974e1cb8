"""The keywords of `LLM` as one value, and as flags of a script's own argparse parser, as vLLM's `EngineArgs`."""

import argparse
import dataclasses
import typing
from typing import Any, Self

from pallasite.runtime.config.declared import PATH, setting
from pallasite.runtime.config.options import DEFAULT_MODEL, EngineOptions
from pallasite.runtime.config.vllm_keywords import read_options

NEEDLESS_SWITCHES = ("--trust-remote-code", "--enforce-eager", "--disable-log-stats")


@dataclasses.dataclass(frozen=True, init=False)
class EngineArgs(EngineOptions):
    """Use it as `LLM(**dataclasses.asdict(engine_args))`."""

    model: str = setting(DEFAULT_MODEL, PATH, "A hub id or a folder.")

    def __init__(self, model: str = DEFAULT_MODEL, **keywords: Any) -> None:
        object.__setattr__(self, "model", model)
        super().__init__(**dataclasses.asdict(read_options(keywords)))

    @classmethod
    def add_cli_args(cls, parser: Any) -> Any:
        """After which `LLM(**vars(parser.parse_args()))` works."""
        for field in dataclasses.fields(cls):
            kind = field.metadata["rule"].kind
            parsing: dict[str, Any] = {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": kind}
            if typing.get_origin(kind) is list:
                parsing = {"type": typing.get_args(kind)[0], "nargs": "+"}
            help = field.metadata["help"].replace("%", "%%")
            parser.add_argument("--" + field.name.replace("_", "-"), default=field.default, help=help, **parsing)
        for flag in NEEDLESS_SWITCHES:
            parser.add_argument(flag, action="store_true", help="Needless in Pallasite.")
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in vars(args).items() if name in names})
