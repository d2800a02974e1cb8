"""A GGUF model's metadata, with errors that name the key."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

from pallasite.model.errors import CheckpointError

if TYPE_CHECKING:
    from pallasite.model.checkpoints.gguf.header import TensorEntry

MAX_SIZE = 2**20  # of a width or a count; a config is built from these before any shape is compared
T = TypeVar("T")


@dataclass(frozen=True)
class Metadata:
    """A key may leave out the architecture's name: "block_count" finds "llama.block_count"."""

    path: Path
    values: Mapping[str, Any]
    tensors: Mapping[str, "TensorEntry"]  # some settings, such as biases, show only in these

    @property
    def architecture(self) -> str:
        return str(self.values.get("general.architecture", ""))

    @property
    def layer_count(self) -> int:
        """Without the multi-token heads, which are stored as further layers."""
        if (count := self.size("block_count")) > len(self.tensors):
            self.refuse("block_count", f"it has only {len(self.tensors):,} tensors")
        return count - max(0, self.get("nextn_predict_layers", 0))

    def find(self, key: str) -> Any:
        return self.values.get(self._whole(key))

    def get(self, key: str, default: T) -> T:
        value = self.find(key)
        if value is not None and not isinstance(value, (int, float) if isinstance(default, float) else type(default)):
            self.refuse(key, f"it must be of type {type(default).__name__}")
        return default if value is None else cast(T, value)

    def size(self, key: str, default: int | None = None) -> int:
        value = default if self.find(key) is None else self.find(key)
        if type(value) is not int or not 0 < value <= MAX_SIZE:
            self.refuse(key, f"it must be a whole number from 1 to {MAX_SIZE:,}")
        return value

    def items(self, key: str, kind: type[T], count: int | None = None) -> list[T]:
        values: list[T] = self.get(key, [])
        if not values or not isinstance(values[0], kind) or count not in (None, len(values)):
            self.refuse(key, f"it must be a list of {count or 'some'} values of type {kind.__name__}")
        return values

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        """A number that is stated once, or for each layer."""
        if not isinstance(self.find(key), list):
            return [self.size(key, default)] * self.layer_count
        values = self.items(key, int, self.size("block_count"))
        if not 0 <= min(values) <= max(values) <= MAX_SIZE:
            self.refuse(key, f"each must be a whole number up to {MAX_SIZE:,}")
        return values[: self.layer_count]

    def has_tensor(self, ending: str) -> bool:
        return any(name == ending or name.endswith(f".{ending}") for name in self.tensors)

    def layers_with(self, module: str) -> list[bool]:
        return [f"blk.{index}.{module}.weight" in self.tensors for index in range(self.layer_count)]

    def tensor(self, name: str) -> "TensorEntry":
        if name not in self.tensors:
            raise CheckpointError(f"{self.path} lacks the tensor {name}; download it again")
        return self.tensors[name]

    def refuse(self, key: str, reason: str) -> NoReturn:
        value = self.find(key)
        found = f"lacks {self._whole(key)}" if value is None else f"has {self._whole(key)}={repr(value)[:80]}"
        raise CheckpointError(f"{self.path} {found}; {reason}")

    def _whole(self, key: str) -> str:
        return key if key.startswith(("general.", "tokenizer.", "split.")) else f"{self.architecture}.{key}"
