"""What to say of stored tensors that the model does not read."""

import re
import warnings
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from pallasite.model.errors import CheckpointError
from pallasite.model.families.family import Family

# The ends of names that hold no weights, in any family.
BUFFERS = (
    *(".inv_freq", ".cos_cached", ".sin_cached", ".position_ids"),  # they follow from config.json
    *(".k_scale", ".v_scale", ".kv_scale"),  # another engine's calibration of its 8-bit cache
    "._extra_state",  # Transformer Engine's state for training
)
LISTED_NAMES = 3


def report_unread(
    folder: Path,
    family: Family,
    layer_count: int,
    read: Collection[str],
    unread: Sequence[str],
    is_zero: Callable[[str], bool],
) -> None:
    """Refuses tensors that are part of the model's arithmetic, and warns of those that lie beside it."""
    unread = [key for key in unread if not key.endswith(BUFFERS + family.buffers)]
    for part, pieces in family.skipped_parts.items():
        others = [key for key in unread if not any(piece.format(layer_count) in key for piece in pieces)]
        if len(others) < len(unread):
            warnings.warn(f"{folder} has a {part}, which Pallasite does not load", stacklevel=1)
        unread = others
    if not unread:
        return
    running = tuple({_layer_or_module(key) for key in read})
    inside = [key for key in unread if key.startswith(running) and key not in read]
    if needed := [key for key in inside if not (key.endswith(".bias") and is_zero(key))]:
        raise CheckpointError(
            f"{folder} holds {_listed(needed)}, for which its config.json has no place, so the answers would be "
            "wrong; correct config.json (its model_type, or a setting such as attention_bias), or save the model "
            "again without them"
        )
    warnings.warn(f"{folder} holds {_listed(unread)}, which the model does not use", stacklevel=1)


def _layer_or_module(key: str) -> str:
    """The start that a name shares with the rest of its layer ("model.layers.3."), or else its module ("lm_head.")."""
    layer = re.match(r".*?\.\d+\.", key)
    return layer[0] if layer else key.rpartition(".")[0] + "."


def _listed(keys: Sequence[str]) -> str:
    more = f" and {len(keys) - LISTED_NAMES:,} more" if len(keys) > LISTED_NAMES else ""
    return ", ".join(sorted(keys)[:LISTED_NAMES]) + more
