"""The kernels of an adapter's terms and of activations in training, against plain XLA and its own gradient."""

import jax
import numpy as np
import pytest
from builds import ONE_OF_EACH_WIDTH

from pallasite.cpu_kernels.calls.rowwise import NONLINEARITIES, differentiable_activate
from pallasite.cpu_kernels.calls.trained_term import add_term, term_backward
from pallasite.model.ops.reference.rowwise import Activation, activate


@pytest.fixture(params=ONE_OF_EACH_WIDTH)
def kernels(request):
    return ONE_OF_EACH_WIDTH[request.param].library


def random_arrays(*shapes):
    random = np.random.RandomState(0)
    return [random.randn(*shape).astype(np.float32) for shape in shapes]


@pytest.mark.parametrize(
    ("rows", "inputs", "rank", "own_outputs"), [(1, 3, 1, 2), (13, 48, 16, 80), (77, 139, 35, 267)]
)
def test_a_term_changes_only_its_own_outputs_and_has_the_gradients_of_its_product(
    kernels, rows, inputs, rank, own_outputs
):
    start, scale, outputs = 5, 0.03, own_outputs + 9
    own = slice(start, start + own_outputs)
    shapes = (rows, inputs), (rank, inputs), (own_outputs, rank), (rows, outputs), (rows, outputs), (rows, inputs)
    x, a, b, y, of_y, earlier_of_x = random_arrays(*shapes)

    @jax.jit
    def native():
        added, narrow = add_term(kernels, y, x, (a, b), scale, start)
        of_x, of_factors = term_backward(kernels, of_y, earlier_of_x, x, narrow, (a, b), scale, start)
        return added, of_x - earlier_of_x, *of_factors

    @jax.jit
    def plain(y):
        added, to_inputs = jax.vjp(lambda x, a, b: y.at[:, own].add(scale * x @ a.T @ b.T), x, a, b)
        return added, *to_inputs(of_y)

    for ours, theirs in zip(native(), plain(y), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=5e-5)


@pytest.mark.parametrize("gated", [False, True])
def test_every_activation_has_its_gradient(kernels, gated):
    x, gradient = random_arrays((9, 74), (9, 37 if gated else 74))
    x[0, :4] = 0, -40, 40, 1000

    @jax.jit(static_argnums=0)
    def gradients(apply):
        return [jax.vjp(lambda x, name=name: apply(x, name), 3 * x)[1](gradient)[0] for name in NONLINEARITIES]

    ours = gradients(lambda x, name: differentiable_activate(kernels, x, name, gated))
    theirs = gradients(lambda x, name: activate(x, Activation(name, gated)))
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=5e-5)
