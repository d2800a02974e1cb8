"""Reading a checkpoint's config.json, with errors that name the setting."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, TypeVar

from pallasite.model.errors import CheckpointError

T = TypeVar("T")


@dataclass(frozen=True)
class CheckpointConfig:
    """The contents of config.json, or of an object inside it. A setting that is null counts as absent."""

    values: dict[str, Any]
    path: str = ""  # from the top of the file, such as "text_config."
    asked: set[str] = field(default_factory=set, compare=False)  # by path; its sections and copies add to the same set

    def with_defaults(self, **defaults: object) -> "CheckpointConfig":
        """For settings that the file leaves out. An explicit null stays: it switches a window or a cap off."""
        return replace(self, values=defaults | self.values)

    def section(self, name: str) -> "CheckpointConfig":
        return CheckpointConfig(self.get(name, {}), f"{self.path}{name}.", self.asked)

    def with_values(self, **values: object) -> "CheckpointConfig":
        """In place of what the file says."""
        return replace(self, values=self.values | values)

    def never_asked(self) -> list[str]:
        return [name for name in self.values if self.path + name not in self.asked]

    def has(self, name: str) -> bool:
        self.asked.add(self.path + name)
        return self.values.get(name) is not None

    def get(self, name: str, default: T) -> T:
        if not self.has(name):
            return default
        value = self.values[name]
        if not isinstance(value, (int, float) if isinstance(default, float) else type(default)):
            self.refuse(name, f"it must be of type {type(default).__name__}")
        return value  # type: ignore[return-value]

    def size(self, name: str, default: int | None = None) -> int:
        value = self.values[name] if self.has(name) else default
        if type(value) is not int or value < 1:
            self.refuse(name, "it must be a positive whole number")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.values[name] if self.has(name) else default
        if not isinstance(value, int | float) or isinstance(value, bool) or not 0 < value < math.inf:
            self.refuse(name, "it must be a positive number")
        return float(value)

    def optional_size(self, name: str) -> int | None:
        return self.size(name) if self.has(name) else None

    def optional_number(self, name: str) -> float | None:
        return self.number(name) if self.has(name) else None

    def require(self, name: str, *supported: object) -> None:
        """Refuse a setting that would change the arithmetic in a way that Pallasite does not implement."""
        if self.has(name) and self.values[name] not in supported:
            choices = " or ".join(map(repr, supported))
            self.refuse(name, f"Pallasite runs only {choices}" if supported else "Pallasite lacks that setting")

    def refuse(self, name: str, reason: str) -> NoReturn:
        found = f"has {self.path}{name}={self.values[name]!r}" if self.has(name) else f"lacks {self.path}{name}"
        raise CheckpointError(f"config.json {found}; {reason}")
