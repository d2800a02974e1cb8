"""A model whose matrices mix other tools' formats, beside the same weights as floats: sharded, saved and updated.

The saved model has random codes: q8_0 and q5_0 for its tokens; q4_k beside q6_k, and nvfp4, in attention; nf4 beside
fp8 by block in its MLP, and then 4-bit integers in another order, as GPTQ's `desc_act` leaves them.
"""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
import tiny
from flax import nnx

from pallasite import LLM, OptionError, SamplingParams
from pallasite.model.formats.catalog import format_named
from pallasite.model.formats.matrix import formats_in
from pallasite.model.ops.checks.products import random_matrix
from pallasite.model.partition import TensorAxes, TensorCut
from pallasite.sharding.axes import Axis

RELEASED = Path(__file__).parents[1] / "checkpoints" / "released"
SMALL = {"max_num_batched_tokens": 16, "max_num_seqs": 1, "dtype": "float32", "kernels": "xla"}
GREEDY = SamplingParams(temperature=0, max_tokens=6, logprobs=0, ignore_eos=True)


def answer(llm):
    output = llm.generate(tiny.random_prompt(9), GREEDY)[0].outputs[0]
    return {"token_ids": output.token_ids, "cumulative_logprob": pytest.approx(output.cumulative_logprob, abs=1e-3)}


@pytest.fixture(scope="module")
def expected():
    return json.loads((RELEASED / "version_2.json").read_text())


@pytest.fixture(scope="module")
def released():
    return LLM(RELEASED / "version_2", **SMALL)


def test_a_model_saved_in_version_2_still_gives_its_output(released, expected):
    assert answer(released) == expected


@pytest.mark.slow
def test_its_weights_as_floats_give_the_same_output_and_cannot_be_put_back(released, expected, tmp_path):
    config = json.loads((RELEASED / "version_2" / "config.json").read_text())
    floats = LLM(tiny.write_llama(tmp_path, **config), **SMALL)
    floats.update_weights(released.model)
    assert answer(floats) == expected
    with pytest.raises(OptionError, match="cannot round new weights to, so no weight was changed"):
        released.update_weights(nnx.state(floats.model))


@pytest.mark.slow
def test_sharding_and_saving_again_change_no_weight(released, expected, tmp_path):
    sharded = LLM(RELEASED / "version_2", tensor_parallel_size=2, **SMALL)
    assert answer(sharded) == expected
    sharded.save(tmp_path / "again")
    again = LLM(tmp_path / "again", **SMALL)
    jax.tree.map(np.testing.assert_array_equal, nnx.state(again.model), nnx.state(released.model))


@pytest.mark.parametrize(("shards", "divided"), [(2, "q4_k"), (4, "q4_k_by_128"), (3, "q4_k_by_64")])
def test_a_cut_within_a_block_repeats_only_what_it_must(shards, divided):
    matrix = random_matrix((3, 512), format_named("q4_k"))
    cut = TensorCut.of(TensorAxes((Axis("width", 3),), Axis("mlp", 512), summed=True), shards)
    shares = [cut.share(matrix, place) for place in range(shards)]
    assert formats_in(shares) == {format_named(divided)}
    np.testing.assert_array_equal(cut.join(shares).dequantize("float32"), matrix.dequantize("float32"))
