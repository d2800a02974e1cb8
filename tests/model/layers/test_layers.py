"""The pool, sharding and `plan` work from what each layer declares, so layers need not be alike."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import tiny

from pallasite import LLM, SamplingParams
from pallasite.model.checkpoints.loading import Blueprint
from pallasite.model.families import FAMILIES, llama
from pallasite.model.layers.attention import AttentionConfig
from pallasite.model.layers.cache import LayerGroups, PagedKV
from pallasite.model.ops.attention_types import AttentionSpec, KVShape
from pallasite.plan.deployment import Deployment
from pallasite.runtime.config.options import EngineOptions
from pallasite.sharding.axes import Axis
from pallasite.sharding.mesh import DeviceGroup

WIDE, NARROW = KVShape(2, 24), KVShape(1, 16)
OPTIONS = {"dtype": "float32", "max_num_batched_tokens": 4, "max_num_seqs": 2}
# The second layer of the tiny Llama, and a smaller one with the same scores.
FULL_SIZE = AttentionSpec(heads=6, kv_heads=2, head_size=24, scale=0.2, window=20)
SMALLER = replace(FULL_SIZE, heads=3, kv_heads=1, head_size=16)


def use_second_layer(monkeypatch, spec):
    def read_config(settings):
        config = llama.read_config(settings)
        first, second = config.layers
        return replace(config, layers=(first, replace(second, mixer=AttentionConfig(spec))))

    monkeypatch.setitem(FAMILIES, "llama", replace(llama.LLAMA, read_config=read_config))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """One model twice: with a smaller second layer, and with that layer padded to the first one's size by zeros."""
    padded = tiny.llama_tensors(tiny.LLAMA)
    unlike = dict(padded)
    for part, heads in (("q", 3), ("k", 1), ("v", 1), ("o", 3)):
        name = f"model.layers.1.self_attn.{part}_proj.weight"
        by_head = padded[name].T if part == "o" else padded[name]
        head, element = np.divmod(np.arange(len(by_head)), 24)
        kept = (head < heads) & (element < 16)
        by_head[~kept] = 0
        unlike[name] = np.ascontiguousarray(by_head[kept].T if part == "o" else by_head[kept])
    return {
        name: tiny.write_checkpoint(tmp_path_factory.mktemp(name), tiny.LLAMA, tensors)
        for name, tensors in (("padded", padded), ("unlike", unlike))
    }


def greedy_logprobs(folder, **options):
    params = SamplingParams(max_tokens=30, temperature=0, ignore_eos=True, logprobs=0)
    with LLM(folder, max_model_len=96, **OPTIONS, **options) as llm:
        results = llm.generate([tiny.random_prompt(length, seed=length) for length in (5, 45)], params)
    outputs = [result.outputs[0] for result in results]
    return [[step[token].logprob for step, token in zip(o.logprobs, o.token_ids, strict=True)] for o in outputs]


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param({"pipeline_parallel_size": 2}, marks=pytest.mark.exhaustive),
        pytest.param({"kernels": "xla"}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_layers_with_other_head_counts_and_sizes_give_what_their_zero_padded_twins_do(folders, monkeypatch, options):
    use_second_layer(monkeypatch, FULL_SIZE)
    expected = greedy_logprobs(folders["padded"])
    use_second_layer(monkeypatch, SMALLER)
    np.testing.assert_allclose(greedy_logprobs(folders["unlike"], **options), expected, rtol=0, atol=1e-4)


def test_plan_counts_each_layer_at_its_own_size(folders, monkeypatch):
    use_second_layer(monkeypatch, SMALLER)
    blueprint = Blueprint.find(folders["unlike"])
    model = blueprint.load([DeviceGroup.first()], "float32")
    deployment = Deployment(blueprint, None, EngineOptions(**OPTIONS))
    assert deployment.weight_bytes == model.weight_bytes
    wide, narrow = (sum(part.nbytes for part in jax.tree.leaves(array)) for array in model.new_pool(1))
    assert narrow < wide / 2
    work = deployment.whole.attention(cached=49, tokens=1)  # the first layer sees 50 tokens, and the second 20
    assert work.flops == 4 * (50 * 6 * 24 + 20 * 3 * 16)
    assert work.bytes == (50 * wide + 20 * narrow) / model.ops.page_size


@pytest.mark.parametrize("shapes", [[WIDE] * 9, [WIDE, NARROW, NARROW] * 3], ids=["alike", "unlike"])
@pytest.mark.parametrize("windows", [[None] * 3, [4, None] * 3, [4, 4, 4, None] * 2 + [4], [None] * 5 + [4] * 4])
def test_every_layer_has_a_place_of_its_own_with_its_window_and_its_shape(windows, shapes):
    caches = [PagedKV(shape, window) for shape, window in zip(shapes, windows, strict=False)]
    groups = LayerGroups.of(caches)
    for span in (range(len(caches)), range(1, 3)):
        arrays, places = groups.pool_layout(span)
        assert len(set(places)) == len(span)
        found = [PagedKV(arrays[place.array].shape, groups.windows[place.group]) for place in places]
        assert found == caches[span.start : span.stop]


def test_layers_of_one_shape_in_different_groups_share_arrays():
    groups = LayerGroups.of([PagedKV(WIDE, window) for window in [4, 4, None] * 2])
    assert groups.windows == (4, 4, None)
    assert len(groups.pool_layout(range(6)).arrays) == 2


def test_an_axis_that_sharding_does_not_know_is_refused():
    with pytest.raises(ValueError, match="'colours' is no logical axis"):
        Axis("colours", 64)
