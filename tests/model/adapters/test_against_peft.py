"""Adapters as PEFT saved them give PEFT's log probabilities and gradients, merged or beside the base."""

import jax
import numpy as np
import pytest
from fixtures import adapters

from pallasite import LLM

TOKENS = np.array([adapters.TOKENS])


def slow_but(names, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", slow_but(adapters.ADAPTERS, "patterns"))
def test_an_export_with_the_adapter_merged_matches_peft(name, tmp_path, command):
    base, adapter = adapters.write_base(tmp_path / "base", name), adapters.write_peft(tmp_path / "adapter", name)
    assert command("export", base, "-o", tmp_path / "merged", "--adapter", adapter).exit_code == 0
    merged = LLM(tmp_path / "merged", dtype="float32", max_num_seqs=1, max_model_len=128)
    [logprobs] = merged.score({"prompt_token_ids": adapters.TOKENS})
    np.testing.assert_allclose(logprobs, adapters.expected(name)["logprobs"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", slow_but(adapters.TRAINED))
def test_logprobs_and_gradients_match_peft(name, tmp_path):
    model = LLM(adapters.write_base(tmp_path / "base", name), dtype="float32", max_model_len=128).lora_model()
    adapter = model.load_adapter(adapters.write_peft(tmp_path / "adapter", name))
    logprobs, to_gradient = jax.vjp(lambda adapter: model.logprobs(adapter, TOKENS), adapter)
    np.testing.assert_allclose(logprobs[0], [0, *adapters.expected(name)["logprobs"]], rtol=0, atol=1e-4)
    [gradient] = to_gradient(np.ones(TOKENS.shape, np.float32))
    along_each = jax.tree.leaves(jax.tree.map(np.vdot, gradient, adapter))
    np.testing.assert_allclose(sorted(along_each), adapters.expected(name)["gradients"], rtol=0, atol=2e-3)
