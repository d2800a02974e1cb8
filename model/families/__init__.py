"""The model families, by the `model_type` in their config.json."""

from pallasite.model.families import (
    deepseek,
    gemma,
    gemma4,
    gpt2,
    gpt_neox,
    gpt_oss,
    granite,
    granite_hybrid,
    lfm2,
    llama,
    mistral,
    mistral3,
    mpt,
    olmo,
    phi3,
    qwen,
    qwen3_5,
    smollm3,
)
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.family import Family

FAMILIES = {
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma.MULTIMODAL_GEMMA3,
    "gemma3_text": gemma.GEMMA3,
    "gemma4": gemma4.MULTIMODAL_GEMMA4,
    "gemma4_text": gemma4.GEMMA4,
    "glm4_moe_lite": deepseek.GLM4_MOE_LITE,
    "gpt2": gpt2.GPT2,
    "gpt_neox": gpt_neox.GPT_NEOX,
    "gpt_oss": gpt_oss.GPT_OSS,
    "granite": granite.GRANITE,
    "granitemoehybrid": granite_hybrid.GRANITE_HYBRID,
    "lfm2": lfm2.LFM2,
    "lfm2_moe": lfm2.LFM2_MOE,
    "llama": llama.LLAMA,
    "ministral": mistral.MISTRAL,
    "ministral3": mistral3.MINISTRAL3,
    "mistral": mistral.MISTRAL,
    "mistral3": mistral3.MULTIMODAL_MISTRAL3,
    "mixtral": mistral.MIXTRAL,
    "mpt": mpt.MPT,
    "olmo2": olmo.OLMO2,
    "olmo3": olmo.OLMO3,
    "phi3": phi3.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_5": qwen3_5.MULTIMODAL_QWEN3_5,
    "qwen3_5_moe": qwen3_5.MULTIMODAL_QWEN3_5_MOE,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_next": qwen3_5.QWEN3_NEXT,
    "smollm3": smollm3.SMOLLM3,
}
OTHER_HEADS = ("Classification", "QuestionAnswering", "RewardModel")


def family_of(settings: CheckpointConfig) -> Family:
    model_type = settings.get("model_type", "")
    if model_type not in FAMILIES:
        settings.refuse("model_type", f"Pallasite runs {', '.join(FAMILIES)}")
    if any(str(name).endswith(OTHER_HEADS) for name in settings.get("architectures", [""])):
        settings.refuse("architectures", "Pallasite runs only models that predict the next token")
    for source in (settings, settings.section("text_config")):  # transformers 5 gives every model this
        source.require("is_causal", True)
    return FAMILIES[model_type]
