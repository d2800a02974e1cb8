"""What scripts import from `vllm.distributed`, to call between one model and the next."""

import gc

__all__ = ["cleanup_dist_env_and_memory"]


def cleanup_dist_env_and_memory() -> None:
    """Free the weights and the cache of every `LLM` that has been dropped."""
    gc.collect()
