"""The model families, by the `model_type` in their config.json."""

from pallasite.model.families import gemma, gpt2, llama, mistral, mpt, qwen
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.family import Family

FAMILIES = {
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma.MULTIMODAL_GEMMA3,
    "gemma3_text": gemma.GEMMA3,
    "gpt2": gpt2.GPT2,
    "llama": llama.LLAMA,
    "ministral": mistral.MISTRAL,
    "mistral": mistral.MISTRAL,
    "mixtral": mistral.MIXTRAL,
    "mpt": mpt.MPT,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
}
OTHER_HEADS = ("Classification", "QuestionAnswering", "RewardModel")


def family_of(settings: CheckpointConfig) -> Family:
    model_type = settings.get("model_type", "")
    if model_type not in FAMILIES:
        settings.refuse("model_type", f"Pallasite runs {', '.join(FAMILIES)}")
    if any(str(name).endswith(OTHER_HEADS) for name in settings.get("architectures", [""])):
        settings.refuse("architectures", "Pallasite runs only models that predict the next token")
    for source in (settings, settings.section("text_config")):  # transformers 5 gives every model these
        source.require("is_causal", True)
        source.require("per_layer_config", {})
    return FAMILIES[model_type]
