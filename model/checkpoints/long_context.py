"""Choosing between LongRoPE's two sets of factors, once for an engine."""

import warnings
from dataclasses import replace

from pallasite.model.checkpoints.loading import Blueprint


def for_max_model_len(found: Blueprint, max_model_len: int | None) -> Blueprint:
    config = found.config.for_sequences_of(max_model_len)
    if max_model_len is None and config.context_length < found.config.context_length:
        warnings.warn(
            f"this model runs with LongRoPE's short factors and a context of {config.context_length:,}; set "
            f"max_model_len higher, up to {found.config.context_length:,}, for its long ones",
            stacklevel=1,
        )
    return replace(found, config=config)
