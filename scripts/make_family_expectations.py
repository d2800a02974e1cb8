"""Writes tests/fixtures/expected.json: what transformers makes of cases.py and chats.py in that folder.

Run it with a Python that has torch, transformers and ml_dtypes. It does not import Pallasite.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from fixtures import cases, chats

SMALLEST_LEAD = 1e-4  # of a greedy choice over the next best, so that float32 rounding cannot change the text


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    missing = [name for name in report["missing_keys"] if "vision" not in name and "multi_modal" not in name]
    assert not missing and not report["unexpected_keys"], report
    if model.config.model_type == "mpt":  # transformers drops this setting, which MosaicML's own code applies
        build = model.transformer.build_mpt_alibi_tensor
        model.transformer.build_mpt_alibi_tensor = partial(
            build, alibi_bias_max=model.config.attn_config.alibi_bias_max
        )
    return model.eval()


def logprobs_of(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)


def continuation(model):
    prompt, new = cases.PROMPT["prompt_token_ids"], []
    while len(new) < cases.NEW_TOKENS:
        scores = logprobs_of(model, prompt + new)[-1]
        scores -= cases.FREQUENCY_PENALTY * torch.bincount(torch.tensor(new, dtype=int), minlength=len(scores))
        best = scores.topk(2)
        assert best.values[0] - best.values[1] > SMALLEST_LEAD, "a near tie; change the case a little"
        new.append(int(best.indices[0]))
    return new


def check_saved_names(model, name, folder):
    """The tests' idea of how transformers 5 saves tensors must be true."""
    model.save_pretrained(folder, save_original_format=False)
    saved = load_file(folder / "model.safetensors")
    for key, tensor in cases.as_in_transformers_5(cases.tensors_of(cases.CASES[name])).items():
        assert (saved.get(key, saved.get(f"transformer.{key}")).numpy() == tensor.astype("float32")).all(), key


def experiments(model):
    tokens, direction = torch.tensor([cases.PROMPT["prompt_token_ids"]]), torch.tensor(cases.DIRECTION)
    states = [(state[0] @ direction).tolist() for state in model(tokens, output_hidden_states=True).hidden_states]
    model.get_input_embeddings().padding_idx = None  # or that token's row would get no gradient
    with torch.enable_grad():
        torch.nn.functional.cross_entropy(model(tokens).logits[0, :-1], tokens[0, 1:]).backward()
    gradient_norm = torch.stack([param.grad.norm() for param in model.parameters()]).norm().item()
    second_layer = (model.base_model.h if model.config.model_type == "gpt2" else model.base_model.layers)[1]
    with second_layer.register_forward_pre_hook(lambda _, inputs: (inputs[0] + direction, *inputs[1:])):
        steered = logprobs_of(model, tokens[0].tolist())[range(tokens.shape[1] - 1), tokens[0, 1:]].tolist()
    states, steered = [[round(value, 4) for value in row] for row in states], [round(value, 5) for value in steered]
    return {"hidden_states": states, "steered_logprobs": steered, "gradient_norm": round(gradient_norm, 5)}


def expectation(name, folder):
    print(name)
    model = load(cases.write(folder / "published", name))
    new = continuation(model)
    tokens = cases.PROMPT["prompt_token_ids"] + new
    logprobs = logprobs_of(model, tokens)[range(len(tokens) - 1), tokens[1:]]
    check_saved_names(model, name, folder / "saved")
    config = json.loads((folder / "saved" / "config.json").read_text())
    found = {"new_tokens": new, "logprobs": [round(value, 5) for value in logprobs.tolist()], "saved_config": config}
    return found | (experiments(model) if name in cases.PROBED else {})


def rendered_chats(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(chats.write(folder))
    return {
        name: tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **keywords)
        for name, (template, messages, keywords) in chats.CHATS.items()
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        lines = [f'"{name}": {json.dumps(expectation(name, Path(scratch, name)))}' for name in cases.CASES]
        lines.append(f'"chats": {json.dumps(rendered_chats(Path(scratch)))}')
    cases.EXPECTED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
