"""Keeping and patching activations through `llm.model`, and the logit lens."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures import cases, inspections

from pallasite import LLM, OptionError, Patch, SamplingParams

TOLERANCE = 1e-3
SITES = list(inspections.PATCHED_POSITIONS)
TOKENS = np.array([inspections.TOKEN_IDS])
TWO_ROWS = np.concatenate([TOKENS[:, ::-1], TOKENS])
TIERS = {"llama3": pytest.mark.slow}


@pytest.fixture(scope="module")
def model(llm):
    return llm.model


@pytest.mark.parametrize("name", [pytest.param(n, marks=TIERS.get(n, pytest.mark.exhaustive)) for n in cases.FAMILIES])
def test_activations_patches_and_their_gradients_match_transformers(name, tmp_path):
    model, expected = LLM(cases.write(tmp_path, name), dtype="float32").model, inspections.expected(name)
    _, kept = jax.jit(lambda model: model.inspect(TWO_ROWS, keep=SITES))(model)
    wanted = {(site, int(layer)): sums for site, own in expected["activations"].items() for layer, sums in own.items()}
    assert kept.keys() == wanted.keys()
    for (site, layer), sums in wanted.items():
        found = inspections.summary(site, kept[site, layer][1])
        np.testing.assert_allclose(found, sums, rtol=1e-4, atol=TOLERANCE, err_msg=f"{site} {layer}")

    def patch(site, scale):
        layer = 1 if site == "residual" else min(layer for own, layer in kept if own == site)
        values = inspections.drawn(site, kept[site, layer][:1].shape) * scale
        head = inspections.PATCHED_HEAD if site in ("pattern", "heads") else None
        return Patch(site, layer, values, inspections.PATCHED_POSITIONS[site], heads=head)

    def total_logprob(scales, model):
        logits, _ = model.inspect(TOKENS, patches=[patch(*entry) for entry in scales.items()])
        logprobs = jax.nn.log_softmax(logits[0])[np.arange(TOKENS.size - 1), TOKENS[0, 1:]]
        return logprobs.sum(), logprobs

    gradients, logprobs = jax.jit(jax.grad(total_logprob, has_aux=True))(dict.fromkeys(SITES, 1.0), model)
    np.testing.assert_allclose(logprobs, expected["all_patched"]["logprobs"], rtol=0, atol=TOLERANCE)
    assert gradients == pytest.approx(expected["all_patched"]["gradients"], rel=1e-3, abs=TOLERANCE)


def test_the_logit_lens_norms_each_layer_once(llm, model):
    params = SamplingParams(max_tokens=0, hidden_states=[0, 1, 2, -1])
    states = llm.generate({"prompt_token_ids": inspections.TOKEN_IDS}, params)[0].outputs[0].hidden_states
    lens, (logits, kept) = model.logit_lens(states), model.inspect(TOKENS, keep="residual")
    np.testing.assert_allclose(logits, model(TOKENS), atol=1e-5)
    np.testing.assert_array_equal(model.unembed(kept["residual", 2]), logits)
    for layer in states:  # the engine's cache has 16 bits
        np.testing.assert_allclose(lens[layer], model.unembed(kept["residual", layer % 3])[0], atol=0.02)
    assert np.abs(model.unembed(states[-1]) - logits[0]).max() > 0.5  # which is the norm twice


def test_a_mask_patches_each_row_at_its_own_positions_and_patches_apply_in_order(model):
    _, before = model.inspect(TWO_ROWS, keep=[("residual", -1)])
    mask = np.arange(TOKENS.size) == np.array([[3], [7]])
    patches = [Patch("residual", 2, 5.0, mask), Patch("residual", -1, np.ones(72), [3, -1], add=True)]
    _, after = model.inspect(TWO_ROWS, keep=[("residual", 2)], patches=patches)
    expected = np.where(mask[..., None], 5, before["residual", -1])
    expected[:, [3, -1]] += 1
    np.testing.assert_array_equal(after["residual", 2], expected)


@pytest.mark.slow
def test_a_sweep_may_trace_its_positions(model):
    def logits_without(position):
        return model.inspect(TOKENS, patches=Patch("residual", 1, 0.0, position))[0]

    swept = jax.jit(jax.vmap(logits_without))(jnp.array([4, -2]))
    np.testing.assert_allclose(swept, [logits_without(4), logits_without(24)], atol=1e-4)
    assert np.abs(swept[0] - swept[1]).max() > 0.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: {"keep": "attention"}, "no site 'attention'; choose from residual, mixer"),
        (lambda: {"keep": ("pattern", 1)}, "lists sites and pairs"),
        (lambda: {"keep": [("mixer", 2)]}, "run from 0 to 1"),
        (lambda: {"keep": [("mixer", [0, 1])]}, "one whole number"),
        (lambda: {"patches": {1: 0.0}}, "list of pallasite.Patch"),
        (lambda: {"patches": Patch("mixer", 0, 0.0, heads=1)}, "no heads"),
        (lambda: {"patches": Patch("heads", 0, 0.0, heads=[6])}, "6 among its heads, but they run from 0 to 5"),
        (lambda: {"patches": Patch("mixer", 0, 0.0, [2, 26])}, "26 among its positions"),
        (lambda: {"patches": Patch("mixer", 0, 0.0, [0.5])}, "whole numbers"),
        (lambda: {"patches": Patch("mixer", 0, 0.0, [True, False])}, r"mask of the shape \(2,\)"),
        (
            lambda: {"patches": Patch("mixer", 0, np.zeros((2, 72)), [1, 2])},
            r"\[batch, tokens, width\] = \(1, 26, 72\)",
        ),
        (lambda: {"patches": Patch("mixer", 0, "zero")}, "not numbers"),
    ],
)
def test_a_mistake_is_named_also_under_jit(model, call, message):
    with pytest.raises(OptionError, match=message):
        jax.jit(lambda: model.inspect(TOKENS, **call()))()


def test_the_lens_refuses_what_is_not_a_request_s_hidden_states(model):
    rows = np.zeros((3, 72))
    for states, message in [
        (rows, "dict by layer"),
        ({("residual", 2): rows}, "use unembed"),
        ({3: rows}, "no layer 3"),
    ]:
        with pytest.raises(OptionError, match=message):
            model.logit_lens(states)


def test_a_recurrent_mixer_has_no_pattern(tmp_path):
    model = LLM(cases.write(tmp_path, "lfm2")).model
    for request in ({"keep": [("pattern", 0)]}, {"patches": Patch("heads", 0, 0.0)}):
        with pytest.raises(OptionError, match=r"layer 0 has a recurrent mixer.*a layer with attention: \[\d"):
            model.inspect(TOKENS, **request)
