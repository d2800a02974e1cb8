"""Choosing a checkpoint's method, and presenting each matrix that it packed as one tensor."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pallasite.model.checkpoints.quantized import bitsandbytes, compressed_tensors, floats, gptq_and_awq
from pallasite.model.checkpoints.quantized.packed import Method, Parts
from pallasite.model.checkpoints.safetensors_files import FileTensor
from pallasite.model.checkpoints.stored import Stored
from pallasite.model.errors import CheckpointError
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.formats.assembly import UnheldScheme
from pallasite.model.formats.matrix import Matrix

METHODS = {
    "auto-round": gptq_and_awq.auto_round,
    "awq": gptq_and_awq.awq,
    "bitsandbytes": bitsandbytes.bitsandbytes,
    "compressed-tensors": compressed_tensors.compressed_tensors,
    "fbgemm_fp8": floats.fp8,
    "fp8": floats.fp8,
    "gptq": gptq_and_awq.gptq,
    "mxfp4": floats.mxfp4,
}
# Another engine rounds its activations with these.
ACTIVATION_SCALES = (".input_scale", ".input_zero_point", ".input_global_scale", ".input_scale_ub", "activation_scale")
SECTIONS = ("quantization_config", "compression_config")  # the second is compressed-tensors' older name
ADVICE = "download it again, or name the original model and set quantization"


class Quantization(NamedTuple):
    name: str
    method: Method

    @classmethod
    def of(cls, settings: CheckpointConfig) -> "Quantization | None":
        """From the whole of config.json."""
        places = [settings.section(name) for name in SECTIONS]
        places.append(settings.section("text_config").section("quantization_config"))
        if not (stated := next((place for place in places if place.values), None)):
            return None
        name = stated.get("quant_method", "bitsandbytes" if stated.has("load_in_4bit") else "").lower()
        if name not in METHODS:
            stated.refuse("quant_method", f"Pallasite reads {', '.join(METHODS)}; name one of those, or the original")
        with _naming(f"the {name} weights that config.json describes"):
            return cls(name, METHODS[name](stated))

    def tensors(self, folder: Path, listed: Sequence[FileTensor]) -> list[Stored]:
        """Modules that the files leave unquantized stay as they are."""
        by_key = {tensor.key: tensor for tensor in listed}
        matrices = [Parts(stem, by_key) for tensor in listed if (stem := self.method.stem_of(tensor))]
        quantized = [self._stored(parts) for parts in matrices]
        taken = {key for parts in matrices for key in parts.taken}
        rest = [tensor for tensor in listed if tensor.key not in taken]
        if any(tensor.key.endswith(ACTIVATION_SCALES) for tensor in rest):
            warnings.warn(f"{folder} has fixed scales for activations, which Pallasite does not need", stacklevel=1)
        return quantized + [tensor.as_stored() for tensor in rest if not tensor.key.endswith(ACTIVATION_SCALES)]

    def _stored(self, parts: Parts) -> Stored:
        key = parts.stem + self.method.weight_ending
        with _naming(f"the tensor {key}"):
            packed = self.method.unpack(parts)

        def read() -> Matrix:
            with _naming(f"the tensor {key}"):
                return packed.read()

        return Stored(key, key, packed.shape, packed.format, read, self.name, is_reordered=packed.is_reordered)


def without_quantization_config(values: dict[str, Any]) -> dict[str, Any]:
    rest = {name: value for name, value in values.items() if name not in SECTIONS}
    if isinstance(text_config := rest.get("text_config"), dict):
        rest["text_config"] = without_quantization_config(text_config)
    return rest


@contextlib.contextmanager
def _naming(subject: str) -> Iterator[None]:
    try:
        yield
    except UnheldScheme as error:
        raise CheckpointError(f"{subject} cannot be held: {error}; {ADVICE}") from None
