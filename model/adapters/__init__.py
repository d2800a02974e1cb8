"""LoRA adapters: the value in memory, the modules of a base model that it may change, and PEFT's folders."""
