import jax
import numpy as np
import pytest
import tiny
from interpreted import interpreted_llm

from pallasite import LLM, SamplingParams
from pallasite.runtime.execution.program_keys import Forward


def generate(llm, lengths, tokens):
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0)
    outputs = [result.outputs[0] for result in llm.generate([tiny.random_prompt(n, n) for n in lengths], params)]
    logprobs = [step[id].logprob for out in outputs for id, step in zip(out.token_ids, out.logprobs, strict=True)]
    return [output.token_ids for output in outputs], logprobs


@pytest.mark.slow
def test_the_engine_gives_the_reference_tokens_through_triton(tiny_folder):
    """A prefill, a chunk beside a decode, then decodes across a page's edge."""
    options = {"quantization": "int4", "max_num_batched_tokens": 64, "max_model_len": 128}
    llm = interpreted_llm(tiny_folder, **options)
    assert "Pallas" in repr(llm)
    tokens, logprobs = generate(llm, [61, 40], 8)
    expected = generate(LLM(tiny_folder, kernels="xla", dtype="float32", **options), [61, 40], 8)
    assert tokens == expected[0]
    np.testing.assert_allclose(logprobs, expected[1], atol=1e-4)


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="Mosaic's interpreter needs JAX 0.12.1")
def test_the_engine_gives_the_reference_tokens_through_mosaic(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "num_hidden_layers": 1}
    folder = tiny.write_llama(tmp_path, **sizes, num_attention_heads=2, num_key_value_heads=1)
    llm = interpreted_llm(folder, "mosaic", max_num_batched_tokens=1, max_model_len=64)
    lowered = llm._engine._loop.runner.programs.lower(Forward(1)).as_text(debug_info=True)
    assert "mosaic/matmul.py" in lowered and "mosaic/attention.py" in lowered
    tokens, logprobs = generate(llm, [1], 3)
    expected = generate(LLM(folder, kernels="xla", dtype="float32", max_num_batched_tokens=1), [1], 3)
    assert tokens == expected[0]
    np.testing.assert_allclose(logprobs, expected[1], atol=0.05)  # bfloat16 activations
