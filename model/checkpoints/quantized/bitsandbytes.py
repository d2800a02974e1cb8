"""bitsandbytes' NF4: a flat run of codes with a scale for each block, and those scales perhaps quantized in turn."""

import json
import math

import numpy as np

from pallasite.model.checkpoints.quantized.packed import Method, Packed, Parts, check_shape, stem_before
from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.formats.assembly import UnheldScheme, nf4_matrix
from pallasite.model.formats.catalog import NF4
from pallasite.model.formats.matrix import Matrix


def bitsandbytes(settings: CheckpointConfig) -> Method:
    if not settings.get("load_in_4bit", False):
        settings.refuse("load_in_4bit", "Pallasite reads only NF4; name the original model, and set quantization")
    if settings.get("bnb_4bit_quant_type", "fp4") != "nf4":
        settings.refuse(
            "bnb_4bit_quant_type", "Pallasite reads only nf4; name the original model, and set quantization"
        )
    return Method(stem_before(".absmax"), _unpack, NF4, weight_ending="")


def _unpack(parts: Parts) -> Packed:
    pairs, scales = parts.take(""), parts.take(".absmax", "F32", "U8")
    if not np.array_equal(parts.take(".quant_map", "F32").array(), np.array(NF4.levels, np.float32)):
        raise UnheldScheme("its quant_map is not that of NF4")
    try:
        state = json.loads(parts.take(".quant_state.bitsandbytes__nf4", "U8").array().tobytes())
        outputs, inputs = map(int, state["shape"])
        block = int(state["blocksize"])
        nested_block, nested_offset = int(state.get("nested_blocksize", 1)), float(state.get("nested_offset", 0))
        check_shape(scales, (-(-outputs * inputs // block),))
        nested_count = -(-scales.shape[0] // nested_block)
    except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
        raise UnheldScheme(f"its quant_state does not fit it ({error})") from None
    if is_nested := scales.dtype == "U8":
        nested_scales, levels = parts.take(".nested_absmax", "F32"), parts.take(".nested_quant_map", "F32")
        check_shape(nested_scales, (nested_count,))
        check_shape(levels, (256,))
    size = math.gcd(block, inputs, NF4.group_size or 0)  # a block may run on into the next row
    if size < 32:
        raise UnheldScheme(f"its blocks of {block} do not begin at multiples of 32 in rows of {inputs}")

    def read() -> Matrix:
        packed, absmax = pairs.array().ravel().view(np.uint8), scales.array()
        if 2 * packed.size != outputs * inputs:
            raise UnheldScheme(f"it has {packed.size:,} bytes of codes, which do not fit {outputs} by {inputs}")
        if is_nested:
            of_block = nested_scales.array()[np.arange(absmax.size) // nested_block]
            absmax = levels.array()[absmax] * of_block + np.float32(nested_offset)
        codes = np.stack([packed >> 4, packed & 15], -1).reshape(outputs, inputs)
        return nf4_matrix(codes, absmax[np.arange(0, codes.size, size) // block].reshape(outputs, -1), size)

    return Packed((outputs, inputs), NF4.divided(size), read)
