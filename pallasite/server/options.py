"""The options of the app, apart from the engine's."""

import contextlib
import json
import math
import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pallasite.model.errors import OptionError
from pallasite.runtime.config.declared import is_real, is_whole
from pallasite.runtime.config.lora_request import LoRARequest

ORIGIN = r"\*|[a-z][a-z0-9+.-]*://[a-z0-9._\[\]:-]+"


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    api_key: str | None = None
    served_model_name: str | Sequence[str] | None = None
    max_queue: int = 2048
    upload_timeout: float = 30
    allowed_origins: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.api_key is not None and not (isinstance(self.api_key, str) and re.fullmatch("[!-~]+", self.api_key)):
            raise OptionError("the API key is empty, or has spaces or characters outside ASCII; choose another")
        if not all(isinstance(name, str) and name for name in self.model_names):
            raise OptionError(f"served_model_name is {self.served_model_name!r}, but must be a name or a list of names")
        if not is_whole(self.max_queue) or self.max_queue < 1:
            raise OptionError(f"max_queue is {self.max_queue!r}, but must be a whole number of at least 1")
        if not (is_real(self.upload_timeout) and 0 < self.upload_timeout < math.inf):
            raise OptionError(f"upload_timeout is {self.upload_timeout!r}, but must be a number of seconds above 0")
        for origin in self.origins:
            if not re.fullmatch(ORIGIN, origin):
                wanted = "a scheme and a host with no path, such as http://localhost:3000, or *"
                raise OptionError(f"allowed_origins has {origin!r}, but an origin is {wanted}")

    @property
    def origins(self) -> list[str]:
        """As browsers spell them."""
        given = () if self.allowed_origins is None else self.allowed_origins
        entries = given if isinstance(given, list | tuple | set) else [given]
        return [origin.strip().lower().removesuffix("/") for entry in entries for origin in _listed(str(entry))]

    @property
    def model_names(self) -> Sequence[str]:
        names = self.served_model_name
        return () if names is None else names if isinstance(names, list | tuple) else [names]  # type: ignore[list-item]


def read_lora_modules(flags: Sequence[str]) -> dict[str, str]:
    """Each is NAME=FOLDER, or vLLM's JSON object with a name and a path."""
    modules: dict[str, str] = {}
    for flag in flags:
        name, _, path = flag.partition("=")
        if flag.lstrip().startswith("{"):
            try:
                fields = json.loads(flag)
                name, path = fields["name"], fields["path"]
            except (ValueError, KeyError):
                name = ""
        if not all(isinstance(part, str) and part for part in (name, path)):
            raise OptionError(f"--lora-modules has {flag!r}, but each is NAME=FOLDER, or NAME= and a hub id")
        if name in modules:
            raise OptionError(f"--lora-modules has two adapters named {name!r}; rename one")
        modules[name] = path
    return modules


def lora_requests(modules: Mapping[str, str | os.PathLike[str]], base_names: Sequence[str]) -> list[LoRARequest]:
    is_valid = isinstance(modules, Mapping) and all(
        isinstance(name, str) and name and isinstance(path, str | os.PathLike) for name, path in modules.items()
    )
    if not is_valid:
        raise OptionError(f"lora_modules is {reprlib.repr(modules)}, but must map names to folders or hub ids")
    if taken := modules.keys() & set(base_names):
        raise OptionError(f"{min(taken)!r} names both the model and an adapter; rename the adapter")
    return [LoRARequest(name, number, path) for number, (name, path) in enumerate(modules.items(), 1)]


def _listed(entry: str) -> list[str]:
    """vLLM's flag takes a JSON list."""
    with contextlib.suppress(ValueError):
        if entry.lstrip().startswith("["):
            return list(map(str, json.loads(entry)))
    return entry.split(",")
