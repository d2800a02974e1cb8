"""What the op that draws tokens works on. Settings are data, never shapes."""

from typing import NamedTuple

from jaxtyping import Array, Float, Int, UInt32

Logits = Float[Array, "rows vocab"]


class DrawSettings(NamedTuple):
    key: UInt32[Array, "rows 2"]
    positions: Int[Array, "rows"]
    temperature: Float[Array, "rows"]  # 0 takes the likeliest token
    min_p: Float[Array, "rows"]
    top_k: Int[Array, "rows"]  # 0 keeps all
    top_p: Float[Array, "rows"]
