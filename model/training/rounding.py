"""Rounding a matrix so that its outputs change little, rather than its weights.

Inputs are rounded one at a time, and those still to come make up for the error so far (GPTQ, in its LDL form).
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Float, Int, Shaped

from pallasite.model.formats.matrix import Matrix
from pallasite.model.formats.rounding import Grid, fit_group_grid, grid_values, join_nibbles, round_to_grid
from pallasite.model.formats.weight_format import WeightFormat

DAMPING = 0.02  # keeps a short text from being fitted too closely
CORRECTION = 0.5  # the share of earlier matrices' error that a matrix tries to undo; all of it would overfit
SHRINKS = (1.0, 0.94, 0.88)  # of a group's range, each a start for fitting its grid
LOUDEST = 16.0  # a token counts for at most this many median ones
BLOCK = 32  # inputs that are rounded between two matrix products, in a format that has no groups


class Moments(NamedTuple):
    """Sums over the tokens, of a matrix's inputs in the rounded model."""

    gram: Float[Array, "inputs inputs"]  # their products with themselves
    drift: Float[Array, "inputs inputs"]  # their products with their errors


@jax.jit
def moments_of(both: Float[Array, "2*tokens inputs"]) -> Moments:
    """`both` is a matrix's inputs in the original model, and then in the rounded one."""
    original, actual = jnp.split(both, 2)
    energy = (original * original).sum(-1, keepdims=True)
    # The first token of a text can be a thousand times the size of the others, and would drown them.
    limit = LOUDEST * jnp.median(energy)
    scales = jnp.where(energy > limit, jnp.sqrt(limit / energy), 1)
    inputs, errors = (actual * scales).T, ((original - actual) * scales).T
    inputs, errors = lax.optimization_barrier((inputs, errors))  # XLA's fast CPU product wants the sum's axis last
    multiply = partial(jnp.einsum, "it,jt->ij", precision="highest")
    return Moments(gram=multiply(inputs, inputs), drift=multiply(inputs, errors))


@partial(jax.jit, static_argnames="format")
def round_matrix(matrix: Matrix, moments: Moments, format: WeightFormat) -> Matrix:
    outputs, inputs = matrix.shape
    block = format.group_size or BLOCK
    padding = -inputs % block
    weights = jnp.pad(matrix.dequantize(jnp.float32).T, ((0, padding), (0, 0)))
    gram, drift = (jnp.pad(moment, (0, padding)) for moment in moments)

    energy = jnp.diag(gram)
    order = jnp.argsort(energy)  # rounding runs backwards, so the weightiest inputs have the most others to help
    undo_order = jnp.argsort(order)
    damped = gram + jnp.diag(DAMPING * (energy + energy.mean()) / 2 + 1e-12)
    factor = jnp.linalg.cholesky(damped[order][:, order])
    weights += CORRECTION * cho_solve((factor, True), (drift @ weights)[order])[undo_order]
    feedback = (factor / jnp.diag(factor)).T - jnp.eye(len(factor))

    if not format.offset:
        scales = jnp.abs(weights).max(0) / format.largest_code
        grid = Grid(jnp.broadcast_to(scales, (len(weights) // block, outputs)))
        codes = _round_in_turn(weights, grid, feedback, order, format)[undo_order]
        return Matrix(codes[:inputs].T.view(format.item_type), scales[:, None], None, format, matrix.shape)
    costs = jnp.diag(factor)[undo_order, None] ** 2
    grid = _best_grid(_by_group(weights, block), _by_group(costs, block), format)
    codes = _round_in_turn(weights, grid, feedback, order, format)[undo_order]
    pairs = join_nibbles(_by_group(codes, block))
    by_output = jax.tree.map(jnp.transpose, grid)
    return Matrix(pairs.T.reshape(outputs, -1), by_output.scales, by_output.zeros, format, matrix.shape)


def _by_group(x: Float[Array, "inputs outputs"], group_size: int) -> Float[Array, "group groups outputs"]:
    return x.reshape(-1, group_size, x.shape[1]).swapaxes(0, 1)


def _best_grid(
    groups: Float[Array, "group groups outputs"], costs: Float[Array, "group groups 1"], format: WeightFormat
) -> Grid:
    shares = costs / costs.sum(0)

    def fit(shrink: Float[Array, ""]) -> tuple[Array, Grid]:
        grid = fit_group_grid(groups, format, shares, shrink)
        errors = grid_values(round_to_grid(groups, grid, format), grid, format) - groups
        return (shares * errors * errors).sum(0), grid

    errors, grids = lax.map(fit, jnp.array(SHRINKS))
    best = errors.argmin(0)
    return jax.tree.map(lambda candidates: jnp.take_along_axis(candidates, best[None], 0)[0], grids)


def _round_in_turn(
    weights: Float[Array, "inputs outputs"],
    grid: Grid,
    feedback: Float[Array, "inputs inputs"],
    order: Int[Array, "inputs"],
    format: WeightFormat,
) -> Shaped[Array, "inputs outputs"]:
    """The codes, in `order`. Errors pass within a block at once, and between blocks by one matrix product.

    `grid` has a row for each block of consecutive inputs.
    """
    block = len(weights) // len(grid.scales)

    def round_block(errors: Float[Array, "inputs outputs"], start: Int[Array, ""]) -> tuple[Array, Array]:
        inputs = lax.dynamic_slice_in_dim(order, start, block)
        block_feedback = lax.dynamic_slice_in_dim(feedback, start, block)
        feedback_within = lax.dynamic_slice_in_dim(block_feedback, start, block, axis=1)
        original = weights[inputs]
        wanted = original + block_feedback @ errors

        def round_input(new_errors: Float[Array, "block outputs"], i: Int[Array, ""]) -> tuple[Array, Array]:
            corrected = wanted[i] + feedback_within[i] @ new_errors
            group = inputs[i] // block
            own_grid = jax.tree.map(lambda array: array[group], grid)
            codes = round_to_grid(corrected, own_grid, format)
            return new_errors.at[i].set(original[i] - grid_values(codes, own_grid, format)), codes

        new_errors, codes = lax.scan(round_input, jnp.zeros_like(original), jnp.arange(block), reverse=True)
        return lax.dynamic_update_slice_in_dim(errors, new_errors, start, 0), codes

    starts = jnp.arange(0, len(weights), block)
    _, codes = lax.scan(round_block, jnp.zeros_like(weights), starts, reverse=True)
    return codes.reshape(weights.shape)
