"""Settings of the families whose layers are of several kinds."""

from collections.abc import Callable, Mapping

from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.layers.rotary import Rotary


def read_layer_kinds(
    settings: CheckpointConfig, name: str, meanings: Mapping[str, bool], unlisted: Callable[[int], bool]
) -> list[bool]:
    """Which of two kinds each layer is: by the list called `name`, or by its index where there is no such list."""
    count = settings.size("num_hidden_layers")
    if not settings.has(name):
        return [unlisted(index) for index in range(count)]
    listed = settings.get(name, [""])
    if len(listed) != count or any(str(kind) not in meanings for kind in listed):
        settings.refuse(name, f"each of the {count} layers must be {' or '.join(meanings)}")
    return [meanings[kind] for kind in listed]


def read_taps(settings: CheckpointConfig, name: str, default: int) -> int:
    taps = settings.size(name, default)
    if taps < 2:
        settings.refuse(name, "a convolution needs two taps or more")
    return taps


def context_length(settings: CheckpointConfig, rotary: Rotary | None) -> int:
    return max(settings.size("max_position_embeddings"), rotary.scaled_context if rotary else 0)
