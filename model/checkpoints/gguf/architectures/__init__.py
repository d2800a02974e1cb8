"""How each family is stored in a GGUF file. llama.cpp's converter defines that."""
