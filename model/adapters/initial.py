"""The adapter that training starts from."""

import math
import numbers
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from pallasite.model.adapters.adapter import LoRAAdapter, LoRATerm
from pallasite.model.adapters.base import AdapterBase, Target
from pallasite.model.errors import OptionError
from pallasite.model.weights import Name

MAX_RANK = 1024
ALL_LINEAR = "all-linear"  # PEFT's name for the default


def initial_adapter(
    base: AdapterBase, rank: int, alpha: float | None, target_modules: Sequence[str] | None, seed: int
) -> LoRAAdapter:
    """As in PEFT, A is uniform within the inverse root of its inputs, and B is zero."""
    if not isinstance(rank, numbers.Integral) or not 1 <= rank <= MAX_RANK:
        raise OptionError(f"rank is {rank!r}, but must be a whole number from 1 to {MAX_RANK}", param="rank")
    if alpha is not None and not (isinstance(alpha, numbers.Real) and 0 < alpha < math.inf):
        raise OptionError(f"alpha is {alpha!r}, but must be a positive number", param="alpha")
    scale = 2.0 if alpha is None else float(alpha) / int(rank)
    random = np.random.default_rng(seed)
    terms: dict[Name, tuple[LoRATerm, ...]] = {}
    for target in _chosen_targets(base, target_modules):
        experts = (target.name.experts,) if target.name.experts else ()
        span = target.span
        a = random.uniform(-1, 1, (*experts, rank, target.inputs)) / math.sqrt(target.inputs)
        b = np.zeros((*experts, span.stop - span.start, rank))
        term = LoRATerm(jnp.asarray(a.astype(np.float32)), jnp.asarray(b.astype(np.float32)), scale, span.start)
        terms[target.name] = (*terms.get(target.name, ()), term)
    return LoRAAdapter(terms)


def _chosen_targets(base: AdapterBase, target_modules: Sequence[str] | None) -> list[Target]:
    """A name picks the modules whose paths end in it, and "experts" picks every stack of experts."""
    targets = [target for target in base.targets.values() if target.name.layer is not None and target.expert is None]
    names = target_modules.split(",") if isinstance(target_modules, str) else target_modules
    chosen: set[Target] = set()
    for name in names or [ALL_LINEAR]:
        picked = {target for target in targets if _picks(str(name).strip(), target, base)}
        if not picked:
            known = ["experts" if target.is_stack else target.module.rpartition(".")[2] for target in targets]
            raise OptionError(
                f"target_modules has {name!r}, which no layer of {base.model} has; "
                f"choose from {', '.join(dict.fromkeys([*known, ALL_LINEAR]))}",
                param="target_modules",
            )
        chosen |= picked
    return [target for target in targets if target in chosen]


def _picks(name: str, target: Target, base: AdapterBase) -> bool:
    if name == ALL_LINEAR:  # experts would multiply an adapter's size by their number, and a router is easily upset
        return not target.is_stack and target.name.block != "router"
    return target.is_stack if name == "experts" else f".{base.path(target)}".endswith(f".{name}")
