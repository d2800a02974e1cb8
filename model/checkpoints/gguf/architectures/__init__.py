"""The architectures, by the `general.architecture` in a GGUF file. llama.cpp's converter defines what they store."""

from pallasite.model.checkpoints.gguf.architectures import gemma, gpt, llama

ARCHITECTURES = {
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma.GEMMA3,
    "gemma4": gemma.GEMMA4,
    "gpt-oss": gpt.GPT_OSS,
    "gpt2": gpt.GPT2,
    "gptneox": gpt.GPT_NEOX,
    "granite": llama.GRANITE,
    "llama": llama.LLAMA,
    "mistral3": llama.MISTRAL3,
    "mpt": gpt.MPT,
    "olmo2": llama.OLMO2,
    "phi3": llama.PHI3,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "qwen3moe": llama.QWEN3_MOE,
    "smollm3": llama.SMOLLM3,
}
