"""Layers with unlike heads in the same arrays of the pool, and layers that borrow a cache."""

from functools import partial

import jax
import numpy as np
import pytest
from fixtures import cases
from interpreted import interpreted_llm

from pallasite import LLM, OptionError
from pallasite.model.families import family_of
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.known_sizes import CONFIGS
from pallasite.model.layers.cache import BorrowedKV, LayerGroups, PagedKV
from pallasite.model.layers.page_views import elements
from pallasite.model.ops.attention_types import KVShape
from pallasite.runtime.execution.program_keys import Forward


def config_of(name):
    settings = CheckpointConfig(CONFIGS[name])
    return family_of(settings).read_config(settings)


@pytest.mark.parametrize(("name", "least_used"), [("gemma-4-e2b", 1), ("gemma-4-26b-a4b", 2 / 3)])
def test_a_page_is_put_to_use_whichever_group_takes_it(name, least_used):
    config = config_of(name)
    layout = config.pool_layout(range(len(config.layers)), shards=1)
    caches = [layer.mixer.cache for layer in config.layers]
    own = [(cache, place) for cache, place in zip(caches, layout.places, strict=True) if type(cache) is PagedKV]
    assert len({place for _, place in own}) == len(own)
    page = sum(elements(array.shape) for array in layout.arrays)
    for group in range(len(config.layer_groups.windows)):
        assert least_used <= sum(elements(cache.shape) for cache, place in own if place.group == group) / page <= 1


def test_a_borrower_has_the_place_of_the_last_layer_of_its_type_that_keeps_a_cache():
    places = config_of("gemma-4-e2b").pool_layout(range(35), shards=1).places
    assert places[15:] == (places[13],) * 4 + (places[14],) + places[15:30]


def test_a_borrower_with_no_lender_is_refused():
    shape = KVShape(1, 32)
    with pytest.raises(OptionError, match="layer 1 borrows a cache"):
        LayerGroups.of([PagedKV(shape, 8), BorrowedKV(shape)])


@pytest.mark.parametrize("kernels", ["auto", pytest.param("xla", marks=pytest.mark.slow)])
def test_a_step_does_not_copy_the_arrays_that_it_views(kernels, tmp_path):
    llm = LLM(cases.write(tmp_path, "gemma4_text"), kernels=kernels, kv_cache_memory_bytes=1 << 26)
    runner = llm._engine._loop.runner
    assert any(place.view for place in llm._engine.model.decoder.pool_layout.places)
    stats = runner.programs.lower(Forward(1)).compile().memory_analysis()
    assert stats.temp_size_in_bytes < jax.tree.leaves(runner.worker.stages[0].pool)[0].nbytes / 4


@pytest.mark.parametrize(
    "kernels", [pytest.param("xla", marks=pytest.mark.slow), pytest.param("pallas", marks=pytest.mark.exhaustive)]
)
def test_shared_arrays_hold_8_bit_codes_with_their_scales(kernels, tmp_path):
    open_llm = interpreted_llm if kernels == "pallas" else partial(LLM, kernels="xla")
    llm = open_llm(
        cases.write(tmp_path, "gemma4_text"), dtype="float32", kv_cache_dtype="int8", max_num_batched_tokens=35
    )
    [scores] = llm.score(cases.PROMPT)
    assert np.abs(scores - cases.expected("gemma4_text")["logprobs"][: len(scores)]).mean() < 0.03
