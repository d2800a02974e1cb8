"""Hidden states, steering and logits processors, inside the batching loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from compiles import compilations
from fixtures import cases
from situations import assert_drafts_were_accepted_and_rejected, preempted

from pallasite import LLM, RequestError, SamplingParams, StructuredOutputsParams
from pallasite.runtime.execution import memory

SMALL = {"dtype": "float32", "max_num_batched_tokens": 16, "max_num_seqs": 4}
GREEDY = {"temperature": 0, "max_tokens": 10, "ignore_eos": True}
PROMPT = tiny.random_prompt(50)
STAGES_OF_SHARDS = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}


def output(llm, prompt=PROMPT, **settings):
    return llm.generate(prompt, SamplingParams(**GREEDY | settings))[0].outputs[0]


@pytest.mark.parametrize(("name", "layout"), list(zip(cases.PROBED, [{}, {}, STAGES_OF_SHARDS], strict=True)))
@pytest.mark.slow
def test_hidden_states_and_steering_match_transformers(name, layout, tmp_path):
    llm, expected = LLM(cases.write(tmp_path, name), **SMALL, **layout), cases.expected(name)
    states = output(llm, cases.PROMPT, max_tokens=0, hidden_states=[0, 1, -1]).hidden_states
    found = [states[layer] @ cases.DIRECTION for layer in (0, 1, -1)]
    np.testing.assert_allclose(found, expected["hidden_states"], rtol=0, atol=2e-3)
    steered = SamplingParams(max_tokens=0, prompt_logprobs=0, steering={1: cases.DIRECTION}, hidden_states=[0, 1])
    [result] = llm.generate(cases.PROMPT, steered)
    scores = [step[token].logprob for step, token in zip(result.prompt_logprobs, result.prompt_token_ids) if step]  # noqa: B905
    np.testing.assert_allclose(scores, expected["steered_logprobs"], rtol=0, atol=1e-3)
    np.testing.assert_allclose(result.outputs[0].hidden_states[1], states[1] + cases.DIRECTION, atol=1e-5)


def test_states_of_generated_tokens_survive_drafts_and_preemption(llm, tiny_folder):
    pool = 4 * memory.page_bytes(llm._engine.model)
    tight = LLM(
        tiny_folder, speculative_config={"method": "ngram"}, kv_cache_memory_bytes=pool, max_num_batched_tokens=16
    )
    params = SamplingParams(**GREEDY | {"max_tokens": 40}, hidden_states=[2], logit_bias={5: 3.0, 9: 3.0})
    results = tight.generate([tiny.random_prompt(30, seed) for seed in range(2)], params)
    assert_drafts_were_accepted_and_rejected(preempted(results))
    for result in results:
        fed = {"prompt_token_ids": result.prompt_token_ids + result.outputs[0].token_ids[:-1]}
        at_once = output(llm, fed, max_tokens=0, hidden_states=[2]).hidden_states[2]
        np.testing.assert_array_equal(result.outputs[0].hidden_states[2], at_once)


def test_each_request_of_a_batch_gets_what_it_gets_alone_and_no_other_s_pages(llm):
    each = [
        {},
        {"steering": {0: cases.DIRECTION, 2: -cases.DIRECTION}},
        {"steering": {1: cases.DIRECTION}, "hidden_states": [1]},
        {"logits_processor": lambda logits, token_ids, length: -logits},
        {"steering": {1: -cases.DIRECTION}},
    ]
    alone = [output(llm, logprobs=0, **settings) for settings in each]
    together = llm.generate([PROMPT] * len(each), [SamplingParams(**GREEDY, logprobs=0, **own) for own in each])
    assert [result.outputs[0] for result in together] == alone
    assert len({own.cumulative_logprob for own in alone}) == len(each)
    assert [result.num_cached_tokens for result in together] == [32, 32, 0, 32, 32]
    assert output(llm, tiny.random_prompt(40, 7), steering={1: cases.DIRECTION}).hidden_states is None
    assert llm.generate(tiny.random_prompt(40, 7), SamplingParams(max_tokens=1))[0].num_cached_tokens == 0


def test_a_sweep_over_layers_compiles_only_once(llm):
    output(llm, steering={0: cases.DIRECTION}, hidden_states=[0])
    with compilations() as events:
        for layer in (1, 2):
            output(llm, steering={layer: cases.DIRECTION * layer}, hidden_states=[layer])
    assert not events


def test_a_processor_sees_the_tokens_so_far_and_logprobs_stay_the_model_s(llm):
    def count_on(logits, token_ids, length):
        following = token_ids[length - 1] + (token_ids >= 0).sum() - length + 1
        return jnp.where(jnp.arange(len(logits)) == following, 0, -jnp.inf)

    counted = output(llm, {"prompt_token_ids": [3, 60]}, temperature=1, logprobs=0, logits_processor=count_on)
    assert counted.token_ids == list(range(61, 71))
    [scores] = llm.score({"prompt_token_ids": [3, *range(60, 71)]})
    assert counted.cumulative_logprob == pytest.approx(scores[1:].sum())


def test_a_processor_may_close_over_an_array_on_another_device(llm):
    bonus = jax.device_put(jnp.zeros(270).at[7].set(99), jax.devices()[1])
    assert output(llm, logits_processor=lambda logits, *_: logits + bonus).token_ids == [7] * 10


def test_a_processor_that_bans_everything_fails_only_its_own_request(llm):
    other = llm.stream(PROMPT, SamplingParams(**GREEDY))
    tokens = next(other).token_ids
    with pytest.raises(FloatingPointError, match="logits_processor"):
        output(llm, logits_processor=lambda logits, *_: logits - jnp.inf)
    assert tokens + [token for piece in other for token in piece.token_ids] == output(llm).token_ids


@pytest.mark.parametrize(
    ("token", "settings"),
    [
        (265, {}),  # a row of the embedding that is no token
        (tiny.EOS, {"min_tokens": 2, "ignore_eos": False, "temperature": 1}),
        (98, {"structured_outputs": StructuredOutputsParams(regex="a+"), "ignore_eos": False}),
    ],
)
def test_a_processor_that_leaves_only_what_others_ban_fails(llm, token, settings):
    with pytest.raises(FloatingPointError, match="logits_processor"):
        output(llm, logits_processor=lambda logits, *_: jnp.full_like(logits, -jnp.inf).at[token].set(0), **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden_states": [3]}, "from 0 .the embeddings. to 2"),
        ({"hidden_states": 1}, "a list of layer numbers"),
        ({"steering": {1: np.zeros(71)}}, "72 finite numbers"),
        ({"steering": {1: np.full(72, np.nan)}}, "72 finite numbers"),
        ({"steering": {1: "up"}}, "72 finite numbers"),
        ({"logits_processor": lambda logits: logits}, r"function of \(logits, token_ids, length\)"),
        ({"logits_processor": lambda logits, *_: np.asarray(logits)}, "fails when JAX traces it"),
        ({"logits_processor": lambda logits, *_: jax.pure_callback(np.negative, logits, logits)}, "vmap"),
        ({"logits_processor": lambda logits, *_: logits[1:]}, r"\(270,\)"),
    ],
)
def test_a_mistaken_experiment_is_refused_on_admission(llm, settings, message):
    with pytest.raises(RequestError, match=message):
        output(llm, **settings)


def test_a_profile_names_the_step_s_parts(llm, tmp_path):
    output(llm)
    with jax.profiler.trace(tmp_path):
        output(llm)
    profile = next(tmp_path.rglob("*.xplane.pb")).read_bytes()
    for scope in (b"jit(forward)/embed/", b"/layer_1/", b"/attention/", b"/mlp/", b"jit(sample)/head/", b"/sample/"):
        assert scope in profile
