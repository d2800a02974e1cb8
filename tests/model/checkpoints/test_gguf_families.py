"""What llama.cpp's converter made of each family is the model that it was made from."""

import dataclasses
import warnings

import numpy as np
import pytest
from fixtures import gguf_cases

from pallasite.model.checkpoints.gguf.architectures.by_name import ARCHITECTURES
from pallasite.model.checkpoints.gguf.header import read_header
from pallasite.model.checkpoints.loading import Blueprint
from pallasite.model.decoder import Decoder
from pallasite.model.weights import Weights


def leaves(value, rounded=False, path="config"):
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {path: pytest.approx(value, rel=1e-6) if rounded and isinstance(value, float) else value}
    return {key: leaf for name, part in value.items() for key, leaf in leaves(part, rounded, f"{path}.{name}").items()}


@pytest.mark.parametrize("name", gguf_cases.CHANGES)
def test_converted_file_has_the_config_and_every_weight_of_its_original(name, tmp_path):
    original = Blueprint.find(gguf_cases.write_original(tmp_path / "original", name))
    converted = Blueprint.find(gguf_cases.write_converted(tmp_path / "model.gguf", name))
    assert leaves(converted.config) == leaves(original.config, rounded=True)
    asked = {}
    Decoder(Weights(asked.__setitem__), original.config)
    for tensor, axes in asked.items():
        ours, theirs = (
            each.source.read(tensor, *axes.sizes).values.astype(np.float32) for each in (converted, original)
        )
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-6, err_msg=str(tensor))  # decays pass through exp
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        converted.source.check_all_read(asked, len(converted.config.layers))


def test_every_architecture_has_a_converted_file(tmp_path):
    paths = (gguf_cases.write_converted(tmp_path / f"{name}.gguf", name) for name in gguf_cases.CHANGES)
    assert {read_header(path).metadata["general.architecture"] for path in paths} == set(ARCHITECTURES)
