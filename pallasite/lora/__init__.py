"""LoRA adapters at the front doors. `request` is vLLM's import path for `LoRARequest`."""
