"""llama.cpp's GGUF files, presented as the Hugging Face checkpoints that they were converted from."""
