"""Writes tests/fixtures/expected_inspections.json: each family's activations in transformers, and patches of them.

    python scripts/make_inspection_expectations.py

Run it with a Python that has torch, transformers and ml_dtypes. It does not import Pallasite.
"""

import contextlib
import json
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import transformers
from make_family_expectations import load  # which also puts tests/ on the path

from fixtures import cases, inspections  # isort: skip

TOKENS = torch.tensor([inspections.TOKEN_IDS])
ATTENTION_NAMES = ("self_attn", "attn", "attention")
MIXER_NAMES = (*ATTENTION_NAMES, "linear_attn", "mamba", "conv")
FEED_FORWARD_NAMES = ("mlp", "feed_forward", "block_sparse_moe", "shared_mlp")


def children(module, names):
    return [child for name in names if (child := getattr(module, name, None)) is not None]


def layers_of(model):
    decoder = getattr(model.base_model, "language_model", model.base_model)
    [layers] = children(decoder, ("layers", "h", "blocks"))
    [final_norm] = children(decoder, ("norm", "ln_f", "norm_f", "final_layer_norm", "embedding_norm"))
    return list(layers), final_norm


def adding_modules(layer):
    """For the mixer and the feed-forward, the modules whose outputs are added to the stream."""
    if hasattr(layer, "post_feedforward_layernorm"):
        return {"mixer": [layer.post_attention_layernorm], "feed_forward": [layer.post_feedforward_layernorm]}
    feed_forward = [layer.ffn.down_proj] if hasattr(layer, "ffn") else children(layer, FEED_FORWARD_NAMES)
    return {"mixer": children(layer, MIXER_NAMES), "feed_forward": feed_forward}


def attending_layers(model):
    return [number for number, layer in enumerate(layers_of(model)[0]) if children(layer, ATTENTION_NAMES)]


@contextlib.contextmanager
def tapped(model, tap):
    """While it lasts, `tap(site, layer, activation)` sees and replaces every activation."""
    layers, final_norm = layers_of(model)
    num_attentions = len(attending_layers(model))
    pattern_layers, patterns = iter(attending_layers(model)), []
    dropout, matmul = torch.nn.functional.dropout, torch.matmul

    def before_layer(number, _, inputs):
        return (tap("residual", number, inputs[0]), *inputs[1:])

    def after_block(site, number, parts, count, scale, _, inputs, output):
        """Of several modules that add up, the last makes up the difference."""
        own = output[0] if isinstance(output, tuple) else output
        parts.append(own)
        if len(parts) == count:
            own = tap(site, number, sum(parts) * scale) / scale - sum(parts[:-1])
        return (own, *output[1:]) if isinstance(output, tuple) else own

    # No module's edge is at a pattern. Eager attention passes it through dropout, and multiplies the values by it.
    def at_dropout(x, *arguments, **keywords):
        if x.ndim != 4:
            return dropout(x, *arguments, **keywords)
        number = next(pattern_layers)
        patterns.append((number, tap("pattern", number, x)))
        return patterns[-1][1]

    def at_matmul(left, right):
        if patterns and left is patterns[-1][1]:
            return tap("heads", patterns[-1][0], matmul(left, right).transpose(1, 2)).transpose(1, 2)
        return matmul(left, right)

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(mock.patch("torch.nn.functional.dropout", at_dropout))
        hooks.enter_context(mock.patch("torch.matmul", at_matmul))
        for number, module in enumerate([*layers, final_norm]):
            hooks.enter_context(module.register_forward_pre_hook(partial(before_layer, number)))
        for number, layer in enumerate(layers):
            scale = getattr(layer, "residual_multiplier", 1)
            for site, modules in adding_modules(layer).items():
                hook = partial(after_block, site, number, [], len(modules), scale)
                for module in modules:
                    hooks.enter_context(module.register_forward_hook(hook))
        yield
    assert len(patterns) == num_attentions


def activations_of(model):
    kept = {}
    with torch.no_grad():
        with tapped(model, lambda site, number, activation: kept.setdefault((site, number), activation)):
            model(TOKENS, use_cache=False)
        attentions = model(TOKENS, use_cache=False, output_attentions=True).attentions
    reported = [pattern for pattern in attentions if pattern is not None and pattern.ndim == 4]
    for number, pattern in zip(attending_layers(model), reported, strict=True):
        torch.testing.assert_close(kept["pattern", number], pattern)
    return kept


def patched(model, activations, sites):
    """Each token's logprob, and the gradient of their sum along each patch's values."""
    layers = {site: min(number for own, number in activations if own == site) for site in sites} | {"residual": 1}
    values = {site: torch.tensor(inspections.drawn(site, activations[site, layers[site]].shape)) for site in sites}
    scales = {site: torch.ones((), requires_grad=True) for site in sites}

    def patch(site, number, activation):
        if layers.get(site) != number:
            return activation
        positions, head = inspections.PATCHED_POSITIONS[site], inspections.PATCHED_HEAD
        where = {"pattern": (0, head, positions), "heads": (0, positions, head)}.get(site, (0, positions))
        activation = activation.clone()
        activation[where] = values[site][where] * scales[site]
        return activation

    with tapped(model, patch):
        logits = model(TOKENS, use_cache=False).logits[0]
    logprobs = logits.log_softmax(-1)[range(TOKENS.shape[1] - 1), TOKENS[0, 1:]]
    logprobs.sum().backward()
    gradients = {site: round(scale.grad.item(), 5) for site, scale in scales.items()}
    return {"logprobs": rounded(logprobs), "gradients": gradients}


def rounded(numbers):
    return [round(number, 5) for number in numbers.tolist()]


def expectation(folder):
    model = load(folder)
    activations = activations_of(model)
    summaries = {}
    for (site, number), activation in activations.items():
        summaries.setdefault(site, {})[number] = rounded(inspections.summary(site, activation[0]))
    return {
        "activations": summaries,
        "all_patched": patched(model, activations, list(summaries)),
        "residual_patched": patched(model, activations, ["residual"])["logprobs"],
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    lines = []
    for name in cases.FAMILIES:
        print(name)
        with tempfile.TemporaryDirectory() as scratch:
            lines.append(f"{json.dumps(name)}: {json.dumps(expectation(cases.write(Path(scratch), name)))}")
    inspections.EXPECTED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
