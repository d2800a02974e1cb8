"""A frozen matrix and its adapter's terms on the CPU kernels, where XLA would spend a pass over memory on each sum."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from pallasite.cpu_kernels.calls.trained_term import add_term, term_backward
from pallasite.cpu_kernels.library import Library
from pallasite.model.adapters.adapter import LoRATerm
from pallasite.model.training.frozen import Frozen, frozen_product, input_gradient
from pallasite.model.training.low_rank import LOW_RANK

Terms = tuple[LoRATerm, ...]


class _Kept(NamedTuple):
    x: Float[Array, "rows inputs"]
    frozen: Frozen
    terms: Terms
    narrows: list[Float[Array, "rows _rank"]]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def native_adapted_product(
    library: Library, x: Float[Array, "rows inputs"], frozen: Frozen, terms: Terms
) -> Float[Array, "rows outputs"]:
    y, _ = _forward(library, x, frozen, terms)
    return y


def _forward(library: Library, x: Array, frozen: Frozen, terms: Terms) -> tuple[Array, _Kept]:
    y = frozen_product(x, frozen, None)
    narrows = []
    for term in terms:
        y, narrow = add_term(library, y, x, (term.a, term.b), term.scale, term.start)
        narrows.append(checkpoint_name(narrow, LOW_RANK))
    return y, _Kept(x, frozen, terms, narrows)


def _backward(library: Library, kept: _Kept, of_y: Float[Array, "rows outputs"]) -> tuple[Array, None, Terms]:
    of_x = input_gradient(of_y, kept.frozen, None)
    of_terms = []
    for term, narrow in zip(kept.terms, kept.narrows, strict=True):
        of_x, (a, b) = term_backward(library, of_y, of_x, kept.x, narrow, (term.a, term.b), term.scale, term.start)
        of_terms.append(replace(term, a=a, b=b))
    return of_x, None, tuple(of_terms)


native_adapted_product.defvjp(_forward, _backward)
