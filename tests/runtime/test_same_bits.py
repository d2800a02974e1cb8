"""On the CPU kernels, nothing that the scheduler does may change one bit of a seeded request's answer."""

from dataclasses import replace

import pytest
from tiny import SMOLLM, random_prompt, write_llama

from pallasite import LLM, SamplingParams
from pallasite.runtime.execution.memory import page_bytes

PARAMS = SamplingParams(
    max_tokens=40, seed=7, temperature=0.9, top_p=0.9, top_k=50, frequency_penalty=0.3, logprobs=3, ignore_eos=True
)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"model": SMOLLM}, marks=pytest.mark.slow),
        {"dtype": "float32"},
        {"quantization": "int8", "kv_cache_dtype": "int8"},
        {"quantization": "int4", "kernels": "portable"},
        {"head_dim": 32},  # whole panels, which AVX2 caches as integers
        pytest.param({"head_dim": 32, "kv_cache_dtype": "int8"}, marks=pytest.mark.slow),
        pytest.param({"quantization": "fp8", "kv_cache_dtype": "fp8"}, marks=pytest.mark.slow),
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_alone_batched_chunked_cached_and_preempted_give_the_same_bits(tiny_folder, tmp_path, options):
    options = {"model": tiny_folder, **options}
    if head_dim := options.pop("head_dim", None):
        options["model"] = write_llama(tmp_path, head_dim=head_dim)
    prompt = random_prompt(250)  # its answer crosses a span of the attention kernel
    roomy = LLM(**options)
    batched = roomy.generate([random_prompt(3, 1), random_prompt(40, 2), prompt, random_prompt(9, 3)], PARAMS)[2]
    (cached,) = roomy.generate(prompt, PARAMS)  # from the pages that the batch filled
    (alone,) = roomy.generate(prompt, replace(PARAMS, prompt_logprobs=0))  # a scored prompt is computed afresh
    assert [result.num_cached_tokens for result in (batched, cached, alone)] == [0, 224, 0]

    pool = 12 * page_bytes(roomy._engine.model)
    tight = LLM(**options, max_num_batched_tokens=13, kv_cache_memory_bytes=pool, enable_prefix_caching=False)
    (chunked,) = tight.generate(prompt, PARAMS)
    longer = SamplingParams(max_tokens=130, ignore_eos=True, seed=0)
    preempted = tight.generate([random_prompt(50, 1), prompt], [longer, PARAMS])[1]
    assert chunked.num_cached_tokens == 0
    assert preempted.metrics.num_preemptions > 0

    for result in (cached, batched, chunked, preempted):
        assert result.outputs == alone.outputs


def test_prompt_scores_equal_the_logprobs_of_decoding(llm):
    (result,) = llm.generate(random_prompt(70, 5), PARAMS)
    output = result.outputs[0]
    (scores,) = llm.score({"prompt_token_ids": result.prompt_token_ids + output.token_ids})
    assert scores[69:].tolist() == [step[t].logprob for step, t in zip(output.logprobs, output.token_ids, strict=True)]
