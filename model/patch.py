"""A change to an activation, as a caller writes it. It needs no JAX, because `import pallasite` loads it."""

import numbers
import reprlib
from dataclasses import KW_ONLY, dataclass
from typing import Any

from pallasite.model.errors import OptionError

RESIDUAL = "residual"  # the stream after so many layers, and so the input of the layer with that number
MIXER, FEED_FORWARD = "mixer", "feed_forward"  # what each adds to the stream
PATTERN, HEADS = "pattern", "heads"  # attention's weights, and each head's weighted sum of values
ATTENTION_SITES = (PATTERN, HEADS)
SITES = (RESIDUAL, MIXER, FEED_FORWARD, *ATTENTION_SITES)


@dataclass(frozen=True, eq=False)
class Patch:
    """Where `positions` and `heads` say, `values` take the activation's place, or with `add` are added to it.

    `values` have the whole activation's shape, or one that broadcasts to it. None chooses every position, or head.
    """

    site: str
    layer: int
    values: Any
    positions: Any = None
    _: KW_ONLY
    heads: Any = None
    add: bool = False

    def __post_init__(self) -> None:
        check_site(self.site)
        check_layer(self.layer)
        if self.heads is not None and self.site not in ATTENTION_SITES:
            raise OptionError(f"{self.site!r} has no heads to choose from; patch {HEADS!r} or {PATTERN!r}")

    def __str__(self) -> str:
        return f"the patch of {self.site!r} at layer {self.layer}"


def check_site(site: object) -> None:
    if not isinstance(site, str) or site not in SITES:
        raise OptionError(f"a model has no site {reprlib.repr(site)}; choose from {', '.join(SITES)}")


def check_layer(layer: object) -> None:
    if not isinstance(layer, numbers.Integral) or isinstance(layer, bool):
        raise OptionError(f"a layer is named by one whole number, not by {reprlib.repr(layer)}")
