"""Every family against transformers, through the whole engine: chunked prefill, then decoding far past the window."""

import numpy as np
import pytest
from fixtures import cases
from fixtures.parity import TOLERANCE, logprobs_and_new_tokens
from interpreted import interpreted_llm

from pallasite import LLM

# Between them, these have every block and every kind of attention.
COVERING = {"xla": ("gemma2", "mpt"), "pallas": ("qwen3_moe",)}
# The default run has a case of each mixer, and of most kinds of attention and of feed-forward.
DEFAULT_RUN = (
    *("gemma2", "gpt2", "mpt", "qwen3_moe", "gemma4", "gpt_oss", "olmo2", "gpt_neox"),
    *("deepseek_v3", "qwen3_5_text", "lfm2", "granitemoehybrid"),
)


def runs():
    for name in cases.CASES:
        yield pytest.param(name, "native", marks=() if name in DEFAULT_RUN else pytest.mark.slow)
        for kernels, covering in COVERING.items():
            yield pytest.param(name, kernels, marks=pytest.mark.slow if name in covering else pytest.mark.exhaustive)


@pytest.mark.parametrize(("name", "kernels"), list(runs()))
def test_logprobs_match_transformers(name, kernels, tmp_path):
    llm = (interpreted_llm if kernels == "pallas" else LLM)(
        cases.write(tmp_path, name),
        dtype="float32",
        kernels="xla" if kernels == "xla" else "auto",
        max_num_batched_tokens=35,  # two chunks, large enough for the GPU's prefill kernel
        max_num_seqs=1,
        max_model_len=192,
    )
    assert {"native": "native CPU", "xla": "plain XLA", "pallas": "Pallas"}[kernels] in repr(llm)
    (logprobs, new_tokens), expected = logprobs_and_new_tokens(llm), cases.expected(name)
    print(f"largest error: {np.abs(np.subtract(logprobs, expected['logprobs'])).max():.1e}")
    np.testing.assert_allclose(logprobs, expected["logprobs"], rtol=0, atol=TOLERANCE)
    assert new_tokens == expected["new_tokens"]
