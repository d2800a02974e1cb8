"""The LoRA adapter that a request asks for."""

import numbers
import os
import reprlib
from dataclasses import dataclass

from pallasite.model.errors import RequestError


@dataclass(frozen=True)
class LoRARequest:
    """`lora_path` is a folder that PEFT saved, or its hub id.

    The name and the id are labels for the caller. The engine knows an adapter by its content, so both may be reused.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]

    def __post_init__(self) -> None:
        if not isinstance(self.lora_name, str):
            raise RequestError(f"lora_name is {reprlib.repr(self.lora_name)}, but must be text", param="lora_name")
        if not isinstance(self.lora_int_id, numbers.Integral) or self.lora_int_id < 1:
            message = f"lora_int_id is {reprlib.repr(self.lora_int_id)}, but must be a whole number of at least 1"
            raise RequestError(message, param="lora_int_id")
        if not isinstance(self.lora_path, str | os.PathLike) or not os.fspath(self.lora_path):
            raise RequestError(
                f"lora_path is {reprlib.repr(self.lora_path)}, but must be a folder or a hub id; "
                "give an adapter in memory as lora_request itself",
                param="lora_path",
            )
