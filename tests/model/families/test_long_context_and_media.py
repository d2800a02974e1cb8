"""Which of LongRoPE's factors serve, and what becomes of the parts of a multimodal checkpoint that are not text."""

import pytest
from fixtures import cases

from pallasite import LLM, RequestError


def frequencies(llm):
    return llm._engine.model.config.layers[0].mixer.rotary.frequencies


def test_longrope_keeps_to_its_short_factors_until_more_context_is_asked_for(tmp_path):
    folder = cases.write(tmp_path, "phi3")
    with pytest.warns(UserWarning, match="max_model_len .* up to 640"):
        usual = LLM(folder)
    assert usual._engine.context_length == 64
    assert frequencies(usual) == frequencies(LLM(folder, max_model_len=64))
    assert frequencies(usual)[0] == 1.5 * frequencies(LLM(folder, max_model_len=65))[0]


def test_a_multimodal_checkpoint_says_once_that_it_runs_text_and_refuses_an_image(tmp_path):
    with pytest.warns(UserWarning, match="vision tower") as said:
        llm = LLM(cases.write(tmp_path, "mistral3"))
    assert len([warning for warning in said if "vision" in str(warning.message)]) == 1
    with pytest.raises(RequestError, match=r"'image_url'.*only the text"):
        llm.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}])


def test_the_unused_keys_and_values_of_layers_that_borrow_a_cache_are_passed_over(tmp_path, recwarn):
    def as_published(tensors):
        lent = {name: tensor for name, tensor in tensors.items() if ".layers.1.self_attn." in name}
        return {name.replace(".layers.1.", ".layers.3."): tensor for name, tensor in lent.items()} | tensors

    LLM(cases.write(tmp_path, "gemma4", as_published))
    assert not [warning for warning in recwarn if "does not use" in str(warning.message)]
