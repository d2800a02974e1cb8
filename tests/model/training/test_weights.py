"""The model as a Flax module, and new weights swapped into a running engine."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny
from compiles import compilations
from fixtures import cases
from flax import nnx

from pallasite import LLM, OptionError, SamplingParams

SMALL = {"max_num_batched_tokens": 16, "max_num_seqs": 2}
TOKENS = jnp.array([cases.PROMPT["prompt_token_ids"]])


def losses(model, tokens=TOKENS):
    return optax.softmax_cross_entropy_with_integer_labels(model(tokens)[:, :-1], tokens[:, 1:])


@nnx.jit
def train(model, optimizer):
    optimizer.update(model, nnx.grad(lambda model: losses(model).mean())(model))


@pytest.mark.parametrize("name", cases.PROBED)
@pytest.mark.slow
def test_logits_and_gradients_match_transformers(name, tmp_path):
    model, expected = LLM(cases.write(tmp_path, name), **SMALL).model, cases.expected(name)
    batch = jnp.concatenate([TOKENS[:, ::-1], TOKENS])
    found = nnx.jit(losses)(model, batch)[1]
    np.testing.assert_allclose(-found, expected["logprobs"][: len(found)], rtol=0, atol=1e-3)
    gradients = nnx.jit(nnx.grad(lambda model: losses(model).mean()))(model)
    assert optax.tree.norm(gradients) == pytest.approx(expected["gradient_norm"], rel=1e-3)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"dtype": "float32"}, 1e-3),
        ({"quantization": "int8", "tensor_parallel_size": 2, "pipeline_parallel_size": 2}, 0.05),
    ],
)
def test_trained_weights_are_served_with_no_compilation_and_no_stale_page(tmp_path, options, tolerance):
    llm = LLM(tiny.write_llama(tmp_path, tie_word_embeddings=True), **SMALL, **options)
    greedy, model = SamplingParams(max_tokens=1, temperature=0), llm.model
    llm.update_weights(model)  # the quantizer compiles for float32 once
    before = llm.score(cases.PROMPT)[0]
    llm.generate(cases.PROMPT, greedy)
    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
    for _ in range(3):
        train(model, optimizer)
    with compilations() as events:
        llm.update_weights(model)
        assert llm.generate(cases.PROMPT, greedy)[0].num_cached_tokens == 0
        after = llm.score(cases.PROMPT)[0]
    assert not events and after.mean() > before.mean() + 1
    assert np.abs(after + nnx.jit(losses)(model)[0]).mean() < tolerance


@pytest.mark.slow
def test_a_running_request_goes_on_as_if_the_new_weights_had_read_all_of_it(tiny_folder):
    llm, params = LLM(tiny_folder, **SMALL), SamplingParams(max_tokens=12, temperature=0, ignore_eos=True, logprobs=0)
    stream, model = llm.stream(cases.PROMPT, params), llm.model
    pieces = [next(stream)]
    qkv = nnx.state(model, nnx.PathContains("qkv"))
    llm.update_weights(jax.tree.map(lambda weights: weights * 2, qkv))
    pieces += stream
    tokens = [token for piece in pieces for token in piece.token_ids]
    [scores] = llm.score({"prompt_token_ids": cases.PROMPT["prompt_token_ids"] + tokens})
    assert len(tokens) == 12 and pieces[-1].logprobs[-1][tokens[-1]].logprob == scores[-1]
    now = llm.model.decoder.layers[0]
    np.testing.assert_array_equal(now.attention.qkv.matrix[...], model.decoder.layers[0].attention.qkv.matrix[...] * 2)
    np.testing.assert_array_equal(now.mlp.up.matrix[...], model.decoder.layers[0].mlp.up.matrix[...])


def test_bad_weights_are_refused_and_change_nothing(llm, tmp_path):
    before, model = llm.score(cases.PROMPT), llm.model
    model.decoder.embedding[...] *= 2
    model.decoder.layers[1].mlp.up.matrix[...] *= jnp.nan
    wider = LLM(tiny.write_llama(tmp_path, intermediate_size=64)).model
    for weights, message in [
        (model, "mlp_in.weight of layer 1 holds NaN"),
        (wider, "has the shape"),
        ({"a": 1}, "takes"),
    ]:
        with pytest.raises(OptionError, match=message):
            llm.update_weights(weights)
    np.testing.assert_array_equal(llm.score(cases.PROMPT), before)
