"""`finetune`: from a file of examples to a LoRA adapter, with checkpoints on the way."""
