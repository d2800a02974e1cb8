"""Writes tests/fixtures/expected/NAME.json: what transformers makes of the cases in tests/fixtures/families.

    python scripts/make_family_expectations.py [NAME ...]    # every case and "chats", if none is named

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
import tiny
from fixtures import cases, chats
from fixtures.families import published

SMALLEST_LEAD = 1e-4  # of a greedy choice over the next best, so that float32 rounding cannot change the text


def class_for(config):
    is_causal_lm = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if is_causal_lm else transformers.AutoModelForImageTextToText


def saved_shapes(name, folder):
    """Of the tensors that transformers writes for this case."""
    folder.mkdir(parents=True)
    tiny.write_json(folder / "config.json", cases.CASES[name])
    config = transformers.AutoConfig.from_pretrained(folder)
    class_for(config).from_config(config).save_pretrained(folder)
    return {key: list(tensor.shape) for key, tensor in load_file(folder / "model.safetensors").items()}


def load(folder):
    model, report = class_for(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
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


def check_saved_names(name, folder):
    """The tests' idea of how transformers 5 saves tensors must be true."""
    saved = load_file(folder / "model.safetensors")
    for key, tensor in cases.as_in_transformers_5(cases.tensors(name)).items():
        assert (saved.get(key, saved.get(f"transformer.{key}")).numpy() == tensor.astype("float32")).all(), key


def hidden_states(model):
    """At the embeddings, after the first layer, and after the last."""
    states = model(torch.tensor([cases.PROMPT["prompt_token_ids"]]), output_hidden_states=True).hidden_states
    direction = torch.tensor(cases.direction(states[0].shape[-1]))
    return [[round(value, 4) for value in (states[depth][0] @ direction).tolist()] for depth in (0, 1, -1)]


def experiments(model):
    tokens, direction = torch.tensor([cases.PROMPT["prompt_token_ids"]]), torch.tensor(cases.DIRECTION)
    model.get_input_embeddings().padding_idx = None  # or that token's row would get no gradient
    with torch.enable_grad():
        torch.nn.functional.cross_entropy(model(tokens).logits[0, :-1], tokens[0, 1:]).backward()
    gradient_norm = torch.stack([param.grad.norm() for param in model.parameters()]).norm().item()
    second_layer = (model.base_model.h if model.config.model_type == "gpt2" else model.base_model.layers)[1]
    with second_layer.register_forward_pre_hook(lambda _, inputs: (inputs[0] + direction, *inputs[1:])):
        steered = logprobs_of(model, tokens[0].tolist())[range(tokens.shape[1] - 1), tokens[0, 1:]].tolist()
    return {"steered_logprobs": [round(value, 5) for value in steered], "gradient_norm": round(gradient_norm, 5)}


def expectation(name, folder):
    is_listed = cases.module_of(name) is published
    shapes = None if is_listed else saved_shapes(name, folder / "blank")
    model = load(tiny.write_checkpoint(folder / "published", cases.CASES[name], cases.tensors(name, shapes), shards=3))
    new = continuation(model)
    tokens = cases.PROMPT["prompt_token_ids"] + new
    logprobs = logprobs_of(model, tokens)[range(len(tokens) - 1), tokens[1:]]
    model.save_pretrained(folder / "saved", save_original_format=False)
    if is_listed:
        check_saved_names(name, folder / "saved")
    found = {
        "new_tokens": new,
        "logprobs": [round(value, 5) for value in logprobs.tolist()],
        "hidden_states": hidden_states(model),
        "saved_config": json.loads((folder / "saved" / "config.json").read_text()),
        "shapes": shapes,
    }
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
    for name in sys.argv[1:] or [*cases.CASES, "chats"]:
        print(name)
        with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
            found = rendered_chats(Path(scratch)) if name == "chats" else expectation(name, Path(scratch))
        (cases.EXPECTED / f"{name}.json").write_text(json.dumps(found) + "\n")
