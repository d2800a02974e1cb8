"""The model that an adapter is for: its linear modules as PEFT names them, and where each lies in our matrices."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import jax
import numpy as np
from jaxtyping import Int

from pallasite.model.adapters.adapter import LoRAAdapter
from pallasite.model.checkpoints.loading import Blueprint
from pallasite.model.checkpoints.stored_layout import stored_rows, tensor_axes
from pallasite.model.config import ModelConfig
from pallasite.model.errors import OptionError
from pallasite.model.families import family_of
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.families.family import Family
from pallasite.model.partition import TensorAxes
from pallasite.model.weights import Name

HEAD = Name("head", None)


@dataclass(frozen=True)
class Target:
    """A linear module of the checkpoint, which makes some of the outputs of one of our matrices."""

    module: str  # with no prefix, such as "layers.3.self_attn.k_proj"
    name: Name
    inputs: int
    rows: Int[np.ndarray, "outputs"] = field(compare=False)  # where each of the module's outputs is in our matrix
    expert: int | None = None  # of a matrix that has experts; None if the target is the stack of them all

    @property
    def outputs(self) -> int:
        return len(self.rows)

    @property
    def span(self) -> slice:
        """The shortest run of our matrix's outputs that holds the module's."""
        return slice(int(self.rows.min()), int(self.rows.max()) + 1)

    @property
    def is_stack(self) -> bool:
        return bool(self.name.experts) and self.expert is None


@dataclass(frozen=True)
class AdapterBase:
    model: str  # its hub id or folder
    family: Family
    config: ModelConfig

    @classmethod
    def of(cls, blueprint: Blueprint) -> Self:
        settings = CheckpointConfig(json.loads(blueprint.files_to_save["config.json"]))
        return cls(blueprint.origin.model, family_of(settings), blueprint.config)

    @cached_property
    def matrices(self) -> Mapping[Name, TensorAxes]:
        """Those that an adapter may change: every matrix of the layers, and the head."""
        asked = tensor_axes(self.config, tied=False)
        linear = {name: axes for name, axes in asked.items() if axes.inputs is not None}
        return {name: axes for name, axes in linear.items() if name.layer is not None or name == HEAD}

    @cached_property
    def targets(self) -> Mapping[str, Target]:
        """By module. Experts are there twice: one by one, and as the stack that transformers 5 makes of them."""
        targets = []
        for name, axes in self.matrices.items():
            assert axes.inputs is not None
            sizes, order = stored_rows(name, axes, self.family, self.config)
            places = np.argsort(order)
            if stack := self.family.stacked_experts.get(name.block):
                targets.append(Target(stack.format(name.layer), name, axes.inputs.size, places))
            modules = self.family.modules.get(name.block, ())
            if name.experts and not any("{expert}" in module for module in modules):
                continue
            for module, rows in zip(modules, np.split(places, np.cumsum(sizes)[:-1]), strict=False):
                for expert in range(name.experts) if name.experts else [None]:
                    path = module.format(name.layer, expert=expert)
                    targets.append(Target(path, name, axes.inputs.size, rows, expert))
        return {target.module: target for target in targets}

    @cached_property
    def _edges(self) -> Mapping[Name, set[int]]:
        """The outputs of each matrix at which a module begins or ends."""
        edges: dict[Name, set[int]] = defaultdict(set)
        for target in self.targets.values():
            edges[target.name] |= {target.span.start, target.span.stop}
        return edges

    def unprefixed(self, path: str) -> str:
        """From a module's path in any version of transformers to its name in `targets`."""
        path = self.family.usual_name(f"{path}.weight").removesuffix(".weight")
        return path.removeprefix(max(filter(path.startswith, self.family.prefixes), key=len, default=""))

    def path(self, target: Target) -> str:
        """The module's path in a model that transformers 5 has loaded."""
        prefixes = self.family.prefixes
        prefix = min((prefix for prefix in prefixes if prefix.startswith("model.")), key=len, default=prefixes[0])
        path = target.module if target.name == HEAD else prefix + target.module
        return self.family.name_in_memory(f"{path}.weight").removesuffix(".weight")

    def check(self, adapter: LoRAAdapter) -> None:
        """Refuses an adapter in memory that was made for another model, or whose training has diverged."""
        self.check_shapes(adapter)
        for name, terms in adapter.terms.items():
            if not all(np.isfinite(array).all() for array in jax.tree.leaves(terms)):
                raise OptionError(
                    f"the adapter's term for {_label(name)} holds NaN or infinity; lower the learning rate"
                )

    def check_shapes(self, adapter: LoRAAdapter) -> None:
        for name, terms in adapter.terms.items():
            label = _label(name)
            if name not in self.matrices:
                raise OptionError(f"the adapter changes {label}, which {self.model} lacks; it is for another base")
            *experts, outputs, inputs = self.matrices[name].shape(name.experts)
            for term in terms:
                has_edges = {term.start, term.rows.stop} <= self._edges[name]
                has_shape = term.a.shape == (*experts, term.rank, inputs)
                has_shape &= term.b.shape == (*experts, term.b.shape[-2], term.rank)
                if not has_shape or not has_edges:
                    raise OptionError(
                        f"the adapter's term for {label} has the shapes {term.a.shape} and {term.b.shape}, but that "
                        f"matrix of {self.model} is {outputs} by {inputs}; the adapter is for another base"
                    )


def _label(name: Name) -> str:
    return name.block + ("" if name.layer is None else f" of layer {name.layer}")
