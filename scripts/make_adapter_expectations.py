"""Writes tests/fixtures/expected_adapters.json: what PEFT makes of the adapters in adapters.py in that folder.

Run it with a Python that has torch, transformers, peft and ml_dtypes. It does not import Pallasite.
"""

import json
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from fixtures import adapters


def expectations(name, folder):
    base = transformers.AutoModelForCausalLM.from_pretrained(
        adapters.write_base(folder / "base", name), dtype=torch.float32, attn_implementation="eager"
    )
    adapter = adapters.write_peft(folder / "adapter", name)
    model = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True).eval()
    trained = {key: parameter for key, parameter in model.named_parameters() if ".lora_" in key}
    assert all(parameter.any() for parameter in trained.values()), "PEFT looks for a tensor that the adapter lacks"
    tokens = torch.tensor([adapters.TOKENS])
    logprobs = model(tokens, use_cache=False).logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0]
    found = {"logprobs": [round(value, 5) for value in logprobs.tolist()]}
    if name in adapters.TRAINED:
        logprobs.sum().backward()
        found["gradients"] = sorted(round((each.grad * each).sum().item(), 4) for each in trained.values())
    return found


def main():
    with tempfile.TemporaryDirectory() as scratch:
        found = {name: expectations(name, Path(scratch, name)) for name in adapters.ADAPTERS}
    lines = (f"{json.dumps(name)}: {json.dumps(values)}" for name, values in found.items())
    adapters.EXPECTED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
