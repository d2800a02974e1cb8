"""An `LLM` whose ops are the GPU kernels, interpreted on the CPU."""

from unittest import mock

from pallasite import LLM
from pallasite.model.checkpoints import loading
from pallasite.model.ops import gpu


def interpreted_llm(folder, backend="triton", **options):
    """Each bucket takes seconds to compile, so keep to few. Mosaic's kernels serve only 16-bit activations."""
    ops = gpu.interpreted("bfloat16" if backend == "mosaic" else "float32", backend)
    defaults = {"dtype": ops.dtype, "kv_cache_memory_bytes": 2**20, "max_num_seqs": 2}
    types = loading.choose_types

    def choose_types(*arguments, **keywords):
        chosen = types(*arguments, **keywords)
        cache = chosen.cache if "kv_cache_dtype" in options else ops.dtype
        return chosen._replace(activations=ops.dtype, cache=cache)

    with mock.patch.multiple(loading, choose_ops=lambda *_: (ops, []), choose_types=choose_types):
        return LLM(folder, **defaults | options)
