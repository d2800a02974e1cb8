"""Where the factors of the adapters in an engine's slots lie, on the devices of one pipeline stage."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from pallasite.model.adapters.base import HEAD
from pallasite.model.adapters.fitted import Factors
from pallasite.model.adapters.slotted_ops import Slotted
from pallasite.model.decoder import Decoder
from pallasite.model.formats.matrix import AnyMatrix
from pallasite.model.layers.latent_attention import LatentAttentionConfig
from pallasite.model.loaded import Model
from pallasite.model.ops.latent_types import LatentSpec
from pallasite.model.ops.low_rank_types import FactorStack, SlotTerms
from pallasite.model.partition import TensorAxes, TensorCut
from pallasite.model.weights import Name, Weights

EMBEDDING = Name("embedding", None)


class MatrixShape(NamedTuple):
    """Of one device's share. Matrices of the same shape lie in one stack."""

    experts: int
    part_sizes: tuple[int, ...]
    inputs: int


class Place(NamedTuple):
    stack: int
    position: int  # within it


class SlotLayout:
    """Every slot has room for a term of the largest rank beside every matrix, so any adapter fits in any slot."""

    def __init__(self, model: Model, stage: int, num_slots: int, max_rank: int) -> None:
        self.num_slots = num_slots
        self.max_rank = max_rank
        self.dtype = np.dtype(model.ops.factor_dtype(model.formats.dtype))
        self._shards = model.ops.axis.size
        self._config = model.config
        self._span = model.stages[stage].decoder.span
        self._axes = _adaptable_matrices(model, stage)
        self._latent_specs = {
            Name("latent_up", index): layer.mixer.spec
            for index, layer in enumerate(model.device_config.layers)
            if isinstance(layer.mixer, LatentAttentionConfig)
        }
        self._counts: Counter[MatrixShape] = Counter()
        self.places = {name: [self._new_place(shape) for shape in self._shapes_of(name)] for name in self._axes}

    @cached_property
    def stack_shapes(self) -> list[FactorStack]:
        """Of one device's share."""
        stacks = []
        for (experts, part_sizes, inputs), count in self._counts.items():
            leading, num_parts = (count, self.num_slots), len(part_sizes)
            a = jax.ShapeDtypeStruct((*leading, experts, num_parts, self.max_rank, inputs), self.dtype)
            b = jax.ShapeDtypeStruct((*leading, experts, self.max_rank, sum(part_sizes)), self.dtype)
            stacks.append(FactorStack(a, b, jax.ShapeDtypeStruct((*leading, num_parts), np.int32)))
        return stacks

    @property
    def nbytes(self) -> int:
        """On each device."""
        return sum(math.prod(array.shape) * array.dtype.itemsize for array in jax.tree.leaves(self.stack_shapes))

    def shares(self, name: Name, factors: Factors, device_place: int) -> list[Factors]:
        """What one device holds of a matrix's factors, for each of the matrix's `places`.

        A is cut like the matrix's inputs and B like its outputs, so the terms need no collective of their own.
        """
        axes = self._axes[name]
        assert axes.inputs is not None
        a = TensorCut.of(TensorAxes((axes.inputs,)), self._shards).share(factors.a, device_place)
        b = TensorCut.of(TensorAxes(axes.outputs), self._shards).share(factors.b, device_place)
        share = Factors(a, b, factors.ranks)
        spec = self._latent_specs.get(name)
        return [self._padded(each) for each in (_absorbed(share, spec) if spec else [share])]

    def adapt_layers(self, decoder: Decoder, stacks: Sequence[FactorStack]) -> Decoder:
        """The stage's decoder for `SlottedOps`, with the slots' terms beside its layers' matrices."""
        return self._adapted(decoder, self._layer_names, stacks)

    def adapt_head(self, decoder: Decoder, stacks: Sequence[FactorStack]) -> Decoder:
        """The same for a decoder `without_layers`. It looks nothing up, so a tied embedding is only its head."""
        return self._adapted(decoder, self._head_names, stacks)

    def _adapted(self, decoder: Decoder, names: Sequence[Name | None], stacks: Sequence[FactorStack]) -> Decoder:
        tensors, structure = jax.tree.flatten(decoder, is_leaf=lambda node: isinstance(node, AnyMatrix))
        adapted = [
            tensor if name is None else Slotted(tensor, tuple(self._terms(name, stacks)))
            for name, tensor in zip(names, tensors, strict=True)
        ]
        return jax.tree.unflatten(structure, adapted)

    def _terms(self, name: Name, stacks: Sequence[FactorStack]) -> Iterator[SlotTerms]:
        shapes = list(self._counts)
        for stack, index in self.places[name]:
            yield SlotTerms(stacks[stack], np.int32(index), shapes[stack].part_sizes)

    @cached_property
    def _layer_names(self) -> list[Name | None]:
        """For each of the decoder's tensors in turn, its name if it gets terms."""
        names, decoder = self._numbered_decoder
        in_order = (names[number] for number in jax.tree.leaves(decoder))
        return [name if name in self.places and name != HEAD else None for name in in_order]

    @cached_property
    def _head_names(self) -> list[Name | None]:
        names, decoder = self._numbered_decoder
        head = EMBEDDING if self._config.head.tied else HEAD
        return [HEAD if names[number] == head else None for number in jax.tree.leaves(decoder.without_layers())]

    @cached_property
    def _numbered_decoder(self) -> tuple[list[Name], Decoder]:
        """The names of the stage's tensors, and a decoder that holds each one's place in that list in its stead."""
        names: list[Name] = []

        def number(name: Name, _: TensorAxes) -> Any:
            names.append(name)
            return np.array(len(names) - 1)

        return names, Decoder(Weights(number, self._shards), self._config, self._span)

    def _shapes_of(self, name: Name) -> list[MatrixShape]:
        if spec := self._latent_specs.get(name):
            keys = MatrixShape(spec.heads, (spec.rank,), spec.key_size)
            return [keys, MatrixShape(spec.heads, (spec.value_size,), spec.rank)]
        cut = TensorCut.of(self._axes[name], self._shards)
        assert cut.inputs is not None
        _, input_cut = cut.inputs
        return [MatrixShape(name.experts or 1, tuple(part.size for _, part in cut.outputs), input_cut.size)]

    def _new_place(self, shape: MatrixShape) -> Place:
        self._counts[shape] += 1
        return Place(stack=list(self._counts).index(shape), position=self._counts[shape] - 1)

    def _padded(self, factors: Factors) -> Factors:
        def to_max_rank(array: np.ndarray) -> np.ndarray:
            padded = np.zeros((*array.shape[:-2], self.max_rank, array.shape[-1]), self.dtype)
            padded[..., : array.shape[-2], :] = array
            return padded

        return Factors(to_max_rank(factors.a), to_max_rank(factors.b), factors.ranks)


def _adaptable_matrices(model: Model, stage: int) -> dict[Name, TensorAxes]:
    cuts = model.stages[stage].cuts
    matrices = {name: cut.axes for name, cut in cuts.items() if name.layer is not None and cut.inputs}
    if stage == len(model.stages) - 1:
        matrices[HEAD] = cuts[EMBEDDING if model.config.head.tied else HEAD].axes
    return matrices


def _absorbed(factors: Factors, spec: LatentSpec) -> list[Factors]:
    """Latent attention never makes keys or values, so a term of their matrix becomes two, with a head as an expert.

    The first, transposed, takes a head's query into the latents' space. The second takes its result out.
    """
    rank = factors.b.shape[1]
    a_of_heads = np.broadcast_to(factors.a[0, 0], (spec.heads, rank, spec.rank))
    b_of_heads = factors.b[0].reshape(rank, spec.heads, -1).swapaxes(0, 1)
    of_keys, of_values = np.split(b_of_heads, [spec.key_size], axis=2)
    return [
        Factors(of_keys[:, None], a_of_heads, factors.ranks),
        Factors(a_of_heads[:, None], of_values, factors.ranks),
    ]
