"""Tile sizes, in one table by GPU generation."""

from dataclasses import dataclass, replace
from typing import NamedTuple


class Target(NamedTuple):
    """What a kernel may use."""

    interpret: bool = False
    native_fp8: bool = False
    overlap: bool = False  # programmatic dependent launch: a kernel starts before the last one has ended
    cores: int = 132  # as on an H100 SXM; only a kernel that keeps one block on each needs to know


class MatmulTile(NamedTuple):
    rows: int
    outputs: int
    depth: int  # inputs in one step of the pipeline
    stages: int
    warps: int = 4
    blocks: int = 1  # the inputs are split until the grid has about this many blocks
    fuses_activation: bool = True  # which rules out a split

    def splits(self, blocks: int, steps: int) -> int:
        """Into how many equal parts to cut `steps` steps, when the grid has `blocks` blocks without."""
        wanted = min(self.blocks // blocks, steps // 2, 8)
        return max(count for count in range(1, max(wanted, 1) + 1) if steps % count == 0)


class AttentionTile(NamedTuple):
    rows: int  # of queries, counting each head of a group
    stages: int
    warps: int = 4
    blocks: int = 1  # contexts are split until the grid has about this many blocks

    def splits(self, blocks: int, max_pages: int) -> int:
        return 1 << (max(min(self.blocks // blocks, max_pages, 32), 1).bit_length() - 1)


class MatmulRule(NamedTuple):
    """The first rule of a back end that covers the weights' codes and the row count gives the tile."""

    backend: str
    code_types: tuple[str, ...]
    most_rows: int
    tile: MatmulTile


@dataclass(frozen=True)
class Generation:
    name: str
    shared_bytes: int  # for one block
    target: Target
    matmul: tuple[MatmulRule, ...]  # fastest back end first; beyond the last rule, XLA's own product is faster
    experts: tuple[MatmulTile, MatmulTile]  # for few rows an expert, and for many
    prefill: AttentionTile
    prefill_8_bit: AttentionTile  # decoding an 8-bit cache takes registers
    decode: tuple[tuple[str, AttentionTile], ...]  # by back end, fastest first
    latent_attention: AttentionTile
    # Formats, each with a tile's rows, whose products take one stage less than the tile has.
    shallower: tuple[tuple[str, int], ...] = ()

    def preferring(self, backend: str) -> "Generation":
        """The same table with one back end's entries first, even where they are slower."""
        matmul = sorted(self.matmul, key=lambda rule: rule.backend != backend)
        return replace(
            self, matmul=tuple(matmul), decode=tuple(sorted(self.decode, key=lambda rule: rule[0] != backend))
        )


# A tile suits a width of codes, so a new format whose codes are of one of these types needs no rule of its own.
FLOATS = ("bfloat16", "float16", "float32")
BYTES = ("int8", "float8_e4m3fn")
NIBBLES = ("uint4",)


def _untuned(name: str, shared_bytes: int, target: Target, blocks: int) -> Generation:
    few, some = MatmulTile(16, 64, 128, 3, 4, blocks), MatmulTile(64, 64, 128, 3, 4, blocks // 2)
    return Generation(
        name,
        shared_bytes,
        target,
        matmul=(
            MatmulRule("triton", FLOATS + BYTES + NIBBLES, 16, few),
            MatmulRule("triton", BYTES + NIBBLES, 256, some),
        ),
        experts=(few._replace(blocks=1), some._replace(blocks=1)),
        prefill=AttentionTile(64, 2, warps=8),  # four warps would spill on heads of 128
        prefill_8_bit=AttentionTile(32, 2),
        decode=(("triton", AttentionTile(16, 3, 4, blocks)),),
        latent_attention=AttentionTile(16, 2, 8, blocks // 2),
    )


HOPPER = Generation(
    "hopper",
    232_448,
    Target(native_fp8=True, overlap=True),
    matmul=(
        MatmulRule("mosaic", FLOATS, 8, MatmulTile(8, 64, 128, 6, blocks=132)),
        MatmulRule("mosaic", BYTES, 8, MatmulTile(8, 64, 256, 3, blocks=264)),
        MatmulRule("triton", NIBBLES, 8, MatmulTile(8, 64, 128, 4, blocks=1056, fuses_activation=False)),
        MatmulRule("mosaic", FLOATS + NIBBLES, 16, MatmulTile(16, 64, 256, 3, blocks=264)),
        MatmulRule("triton", FLOATS + BYTES + NIBBLES, 16, MatmulTile(16, 64, 128, 6, blocks=264)),
        MatmulRule("mosaic", BYTES + NIBBLES, 64, MatmulTile(64, 64, 128, 3, blocks=264)),
        MatmulRule("triton", FLOATS + BYTES, 64, MatmulTile(64, 64, 128, 4, blocks=264)),
        # With the gate's sums beside the others, these tiles would spill.
        MatmulRule("triton", BYTES, 256, MatmulTile(128, 64, 128, 3, blocks=132, fuses_activation=False)),
        MatmulRule("triton", NIBBLES, 256, MatmulTile(64, 128, 128, 3, blocks=264, fuses_activation=False)),
    ),
    experts=(MatmulTile(16, 64, 128, 4), MatmulTile(64, 128, 128, 3)),
    prefill=AttentionTile(128, 3, warps=8),
    prefill_8_bit=AttentionTile(128, 3, warps=8),
    decode=(("triton", AttentionTile(16, 3, blocks=528)), ("mosaic", AttentionTile(64, 2, blocks=264))),
    latent_attention=AttentionTile(16, 2, 8, blocks=264),
)

AMPERE = _untuned("ampere", 101_376, Target(), blocks=432)
ADA = _untuned("ada", 101_376, Target(native_fp8=True), blocks=256)
BLACKWELL = _untuned("blackwell", 232_448, Target(native_fp8=True), blocks=592)
UNFUSED_FP8 = MatmulRule("triton", ("float8_e4m3fn",), 256, BLACKWELL.matmul[1].tile._replace(fuses_activation=False))

# All but Hopper depart from the common tiles only where ptxas would spill.
GENERATIONS = {
    "ampere": replace(AMPERE, shallower=(("fp8_g128", 64),)),
    "ada": replace(
        ADA,
        prefill=ADA.prefill_8_bit,
        shallower=(
            *((format, 16) for format in ("int4", "q8_0", "iq4_nl")),
            *((format, 64) for format in ("fp8_g128", "int8_g32_float32_zeros", "iq1", "iq2")),
        ),
    ),
    "hopper": HOPPER,
    "blackwell": replace(
        BLACKWELL,
        matmul=(BLACKWELL.matmul[0], UNFUSED_FP8, BLACKWELL.matmul[1]),
        shallower=(("fp8_g128", 16), ("iq3_xxs", 16)),
    ),
}


def generation_of(capability: tuple[int, int]) -> Generation | None:
    """None before Ampere, where Triton does not run."""
    if capability < (8, 0):
        return None
    if capability < (8, 9):
        return GENERATIONS["ampere"]
    # Desktop Blackwell (12.x) has Ada's shared memory and tensor-core instructions.
    return GENERATIONS[{9: "hopper", 10: "blackwell", 11: "blackwell"}.get(capability[0], "ada")]
