"""The architectures, by the `general.architecture` in a GGUF file."""

from pallasite.model.checkpoints.gguf.architectures import deepseek, delta_net, gemma, gpt, hybrids, llama

ARCHITECTURES = {
    "deepseek2": deepseek.DEEPSEEK2,
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma.GEMMA3,
    "gemma4": gemma.GEMMA4,
    "gpt-oss": gpt.GPT_OSS,
    "gpt2": gpt.GPT2,
    "gptneox": gpt.GPT_NEOX,
    "granite": llama.GRANITE,
    "granitehybrid": hybrids.GRANITE_HYBRID,
    "granitemoe": hybrids.GRANITE_HYBRID,
    "lfm2": hybrids.LFM2,
    "lfm2moe": hybrids.LFM2,
    "llama": llama.LLAMA,
    "mistral3": llama.MISTRAL3,
    "mpt": gpt.MPT,
    "olmo2": llama.OLMO2,
    "phi3": llama.PHI3,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "qwen35": delta_net.QWEN3_5,
    "qwen35moe": delta_net.QWEN3_5,
    "qwen3moe": llama.QWEN3_MOE,
    "qwen3next": delta_net.QWEN3_NEXT,
    "smollm3": llama.SMOLLM3,
}
