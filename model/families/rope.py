"""Reading rotary positions from config.json, with the scalings that stretch them over a longer context."""

import math

import numpy as np
from jaxtyping import Float

from pallasite.model.families.checkpoint_config import CheckpointConfig
from pallasite.model.layers.rotary import Rotary

LAYER_TYPES = ("full_attention", "sliding_attention")
KINDS = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
PARTIAL = "partial_rotary_factor"
ORIGINAL_CONTEXT = "original_max_position_embeddings"
KNOWN_SETTINGS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", ORIGINAL_CONTEXT),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
    *("beta_fast", "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim", "finetuned"),
}

Frequencies = Float[np.ndarray, "half_head"]


def read_rotary(
    settings: CheckpointConfig, head_size: int, layer_type: str = "full_attention", partial: bool = False
) -> Rotary:
    """From `rope_parameters`, as transformers 5 saves it, or from `rope_theta` and `rope_scaling`, as 4 does.

    `partial` says whether the family honours `partial_rotary_factor`.
    """
    rope = _parameters(settings, layer_type)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind != "proportional":
        head_size = _turning_size(settings, rope, head_size, partial)
    theta = rope.number("rope_theta", settings.number("rope_theta", 10_000.0))
    plain = theta ** -(np.arange(0, head_size, 2) / head_size)
    if theta <= 1:
        (rope if rope.has("rope_theta") else settings).refuse("rope_theta", "it must be above 1")
    context = settings.size("max_position_embeddings")
    original = settings.size(ORIGINAL_CONTEXT, rope.size(ORIGINAL_CONTEXT, context))
    match kind:
        case "proportional":  # the frequencies are those of the whole head, and the slowest pairs do not turn
            is_turning = np.arange(len(plain)) < int(rope.number(PARTIAL, settings.number(PARTIAL, 1)) * head_size // 2)
            return Rotary(tuple((plain * is_turning / rope.number("factor", 1)).tolist()))
        case "longrope":
            return _longrope(rope, plain, original, rope.number("factor", context / original))
        case "linear":
            return Rotary(_slowed(plain, rope.number("factor"), np.ones_like(plain)))
        case "llama3":
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            turns = original * plain / math.tau
            return Rotary(_slowed(plain, rope.number("factor"), 1 - _ramp(turns, low, high)))
        case "yarn":
            factor = rope.number("factor", context / original)
            shares = _yarn_shares(rope, head_size, theta, original)
            return Rotary(_slowed(plain, factor, shares), _yarn_magnitude(rope, factor), int(original * factor))
    return Rotary(tuple(plain.tolist()))


def yarn_score_factor(settings: CheckpointConfig) -> float:
    """Latent attention turns only part of a head, so it stretches its scores as a whole, by `mscale_all_dim`."""
    rope = _parameters(settings, "full_attention")
    if rope.get("rope_type", rope.get("type", "default")) == "default" or not rope.get("mscale_all_dim", 0.0):
        return 1.0
    return (1 + 0.1 * rope.number("mscale_all_dim") * math.log(max(rope.number("factor"), 1))) ** 2


def _parameters(settings: CheckpointConfig, layer_type: str) -> CheckpointConfig:
    rope = settings.section("rope_parameters")
    if any(map(rope.has, LAYER_TYPES)):
        rope = rope.section(layer_type)
    if (added := settings.section("rope_scaling")).values:  # model cards tell people to add it, to either form
        rope = added.with_defaults(rope_theta=rope.values.get("rope_theta"))
    settings.require("rope_interleaved", False)
    if rope.has("factor") and not (rope.has("rope_type") or rope.has("type")):
        rope.refuse("rope_type", f"a factor needs one of {', '.join(KINDS[1:])}")
    rope.require("rope_type" if rope.has("rope_type") else "type", *KINDS)
    for name in sorted(rope.values.keys() - KNOWN_SETTINGS):
        rope.require(name)
    return rope


def _turning_size(settings: CheckpointConfig, rope: CheckpointConfig, head_size: int, partial: bool) -> int:
    source = rope if rope.has(PARTIAL) else settings
    settings.has(PARTIAL)  # transformers saves it in both places
    if not partial:  # most of its families ignore the factor, or fail on it
        source.require(PARTIAL, 1)
    size = int(head_size * source.number(PARTIAL, 1))
    if size % 2 or not 0 < size <= head_size:
        source.refuse(PARTIAL, f"it must leave an even number of a head's {head_size} elements, not {size}")
    return size


def _longrope(rope: CheckpointConfig, plain: Frequencies, original: int, factor: float) -> Rotary:
    def slowed_by(name: str) -> tuple[float, ...]:
        factors = rope.get(name, list[float]())
        if len(factors) != len(plain) or not all(type(each) in (int, float) and each > 0 for each in factors):
            rope.refuse(name, f"it must list {len(plain)} positive numbers")
        return tuple((plain / factors).tolist())

    magnitude = rope.number("attention_factor", math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2))))
    return Rotary(
        slowed_by("short_factor"), magnitude, long_frequencies=slowed_by("long_factor"), short_context=original
    )


def _slowed(plain: Frequencies, factor: float, shares: Frequencies) -> tuple[float, ...]:
    """Each frequency, moved by its share of the way to `factor` times slower."""
    return tuple((plain * (1 - shares + shares / factor)).tolist())


def _ramp(x: Frequencies, start: float, end: float) -> Frequencies:
    return np.clip((x - start) / ((end - start) or 1e-3), 0, 1)


def _yarn_shares(rope: CheckpointConfig, head_size: int, theta: float, original: int) -> Frequencies:
    def pair_that_turns(times: float) -> float:
        return head_size / 2 * math.log(original / (times * math.tau), theta)

    first, last = pair_that_turns(rope.number("beta_fast", 32)), pair_that_turns(rope.number("beta_slow", 1))
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    return _ramp(np.arange(head_size / 2), max(first, 0), min(last, head_size - 1))


def _yarn_magnitude(rope: CheckpointConfig, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    above, below = rope.get("mscale", 0.0), rope.get("mscale_all_dim", 0.0)
    usual = (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
    return rope.number("attention_factor", usual)
