"""Write tests/expected/*.json: what transformers computes, in float32, for the real models that the tests load.

Run it in an environment of its own, with torch and transformers. Name some of MODELS to write only those.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

ROOT = Path(__file__).parent.parent
MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "pythia": "EleutherAI/pythia-160m",
}
LENGTH, GREEDY_TOKENS = 920, 24
PROMPT = "A pallasite is a meteorite — naïve guess 🌠 — made of"
BEAMS = [(4, 20, 1.0), (3, 24, 0.0), (2, 10, 2.0)]  # width, most tokens, length penalty
BEAM_CONVERSATION = [{"role": "user", "content": "In a few words: what is iron?"}]
CONVERSATION = [{"role": "user", "content": "Name three metals."}]


def expected(name: str) -> dict[str, object]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    token_ids = tokenizer((ROOT / "docs/architecture.md").read_text()).input_ids[:LENGTH]
    tokens = torch.tensor(token_ids)
    logprobs = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]

    def greedy(prompt: list[int]) -> dict[str, object]:
        new = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=GREEDY_TOKENS)[0, len(prompt) :]
        return {
            "prompt_token_ids": prompt,
            "token_ids": new.tolist(),
            "text": tokenizer.decode(new, skip_special_tokens=True),
        }

    result = {
        "model": name,
        "logprobs": [round(value, 5) for value in logprobs.tolist()],
        "long": greedy(token_ids),
        "short": {"prompt": PROMPT, **greedy(tokenizer(PROMPT).input_ids)},
    }
    if tokenizer.chat_template:
        prompt = tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True)["input_ids"]
        result["chat"] = {"messages": CONVERSATION, **greedy(prompt)}
        prompt = tokenizer.apply_chat_template(BEAM_CONVERSATION, add_generation_prompt=True)["input_ids"]
        result["beams"] = [beams(model, prompt, *params) for params in BEAMS]
    return result


def beams(model: PreTrainedModel, prompt: list[int], width: int, tokens: int, penalty: float) -> dict[str, object]:
    found = model.generate(
        torch.tensor([prompt]),
        do_sample=False,
        num_beams=width,
        num_return_sequences=width,
        max_new_tokens=tokens,
        length_penalty=penalty,
        return_dict_in_generate=True,
        output_scores=True,
    )
    end, padded = model.generation_config.eos_token_id, found.sequences[:, len(prompt) :].tolist()
    return {
        "prompt_token_ids": prompt,
        "params": [width, tokens, penalty],
        "sequences": [each[: each.index(end) + 1] if end in each else each for each in padded],
        "scores": found.sequences_scores.tolist(),
    }


if __name__ == "__main__":
    with torch.no_grad():
        for file in sys.argv[1:] or MODELS:
            name = MODELS[file]
            (ROOT / f"tests/expected/{file}.json").write_text(json.dumps(expected(name), separators=(",", ":")) + "\n")
