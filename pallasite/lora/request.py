"""vLLM's import path for `LoRARequest`."""

from pallasite.runtime.config.lora_request import LoRARequest

__all__ = ["LoRARequest"]
