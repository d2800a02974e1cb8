"""Safetensors checkpoints that other tools quantized, by the `quant_method` in their `quantization_config`."""
