"""The differentiable model on frozen, quantized weights."""

import jax
import numpy as np
import pytest
from fixtures import cases

from pallasite.model.checkpoints.loading import Blueprint
from pallasite.model.formats.matrix import Matrix
from pallasite.model.ops.reference import Ops
from pallasite.model.training.language_model import LanguageModel
from pallasite.model.weights import Name, WeightFormats
from pallasite.sharding.mesh import DeviceGroup

TOKENS = np.random.RandomState(0).randint(0, 256, (2, 9))


@pytest.mark.slow
def test_gradients_pass_through_quantized_matrices_and_experts_as_through_their_values(tmp_path):
    blueprint = Blueprint.find(cases.write(tmp_path, "mixtral"))
    [stage] = blueprint.build([DeviceGroup.first()], Ops(), WeightFormats("float32", "int4"), "float32").stages
    frozen = dict(stage.tensors)
    expanded = {name: each.dequantize("float32") if isinstance(each, Matrix) else each for name, each in frozen.items()}
    first_norm = Name("attention_norm", 0)

    @jax.jit
    @jax.grad
    def gradient(scale, tensors):
        logits = LanguageModel(blueprint.config, dict(zip(frozen, tensors, strict=True)) | {first_norm: scale})(TOKENS)
        return jax.nn.log_softmax(logits)[..., 0].mean()

    found, expected = (gradient(frozen[first_norm], list(each.values())) for each in (frozen, expanded))
    assert np.abs(expected).max() > 1e-2
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)
