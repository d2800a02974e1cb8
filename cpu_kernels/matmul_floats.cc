// Products with float weights. On vectors, an output adds its products in the order of the inputs.
#include "matmul_groups.h"

#if defined(PALLASITE_BF16)
#include "matmul_bfloat16.h"
#endif
#if defined(PALLASITE_FIXED_POINT)
#include "matmul_fixed_point.h"
#include "matmul_fixed_point_pairs.h"
#endif

namespace pallasite {
namespace {

// One input's codes out of their pairs, as the bits of halves that are their values over kFp8Scale.
template <class Vector>
INLINE Vector halves_of(const Fp8Pair* pairs, int input) {
  const Vector in_high_byte = read<Vector>(pairs) << 8 * (1 - input);
  return in_high_byte >> 1 & int16_t(0xbf80);
}

INLINE Floats floats_of(const Fp8Pair* pairs, int input) {
  const Shorts halves = halves_of<Shorts>(pairs, input);
  return load(reinterpret_cast<const Half*>(&halves));
}

template <class Word, int Rows>
INLINE void add_word(Tile<Rows>& tile, const float* x, const Word* words) {
  if constexpr (std::is_same_v<Word, Bfloat16Pair>) {
    tile.add(x, kGroup, (Floats)(read<Ints>(words) << 16), (Floats)(read<Ints>(words + kLanes) << 16));
    static constexpr int32_t kHighHalf = ~0xffff;
    const bool crowded = 2 * Rows + 6 > kRegisters;  // no register is left for the words or the mask
    const Ints mask = splat(crowded ? *afresh(&kHighHalf) : kHighHalf);
    words = crowded ? afresh(words) : words;
    tile.add(x + 1, kGroup, (Floats)(read<Ints>(words) & mask), (Floats)(read<Ints>(words + kLanes) & mask));
  } else if constexpr (std::is_same_v<Word, Fp8Pair>) {
    UNROLLED_FOR (int input = 0; input < 2; input++)
      tile.add(x + input, kGroup, floats_of(words, input), floats_of(words + kLanes, input));
  } else {
    tile.add(x, kGroup, load(words), load(words + kLanes));
  }
}

template <class Word, int InputsInWord = 1>
struct FloatProducts {
  using Group = FloatGroup;

  template <int Rows>
  static INLINE void add(Tile<Rows>& tile, const Group* x, const void* group) {
    const Word* words = static_cast<const Word*>(group);
    TWICE_UNROLLED_FOR (int at = 0; at < kGroup; at += InputsInWord, words += kPanel)
      add_word(tile, x->values + at, words);
  }
};

template <class Word, int InputsInWord = 1>
using StoredWords = StoredGroups<Word, kGroup / InputsInWord * kPanel>;

// Turning a code into a half costs more than multiplying by it, so several tiles share that work.
template <class KernelOfHalves>
struct OnWidenedFp8 : KernelOfHalves {
  static constexpr bool kUnpacks = true;

  NOINLINE static Panel open(Panel panel, int64_t groups, int, Prefetcher& prefetcher) {
    WideShorts* halves = unpacking_room<WideShorts>(groups * kGroup);
    const Fp8Pair* pairs = reinterpret_cast<const Fp8Pair*>(panel.codes);
    for (int64_t group = 0; group < groups; group++) {
      prefetcher.advance();
      UNROLLED_FOR (int pair = 0; pair < kGroup / 2; pair++, pairs += kPanel) {
        UNROLLED_FOR (int input = 0; input < 2; input++)
          halves[group * kGroup + 2 * pair + input] = halves_of<WideShorts>(pairs, input);
      }
    }
    panel.codes = reinterpret_cast<const char*>(halves);
    return panel;
  }
};

template <template <class, class> class Kernel>
Matmul fp8_matmul(int64_t rows) {
  if (rows > kTileRows) return matmul_with<OnWidenedFp8<Kernel<FloatProducts<Half>, StoredWords<Half>>>>;
  return matmul_with<Kernel<FloatProducts<Fp8Pair, 2>, StoredWords<Fp8Pair, 2>>>;
}

#if defined(PALLASITE_FIXED_POINT)

template <class Block>
Matmul matmul_of_blocks(int64_t rows) {
  if (rows <= FewRowsKernel<Block>::kRows) return streamed_matmul_with<FewRowsKernel<Block>>;
#if defined(PALLASITE_BF16)
  return matmul_with<ManyRowsKernel<Block, PairedSums>>;  // only AMD's processors choose this build
#else
  return matmul_with<ManyRowsKernel<Block, PlainSums>>;
#endif
}

Matmul fixed_point_matmul(const PackedMatrix& weights, int64_t rows) {
  if (!weights.is_fp8())
    return weights.directory().layout == Bfloat16Layout::kFixedPoint ? matmul_of_blocks<Bfloat16Block>(rows) : nullptr;
  if (!weights.may_round_inputs || !Fp8Block::suits(weights)) return nullptr;
  if (weights.format == WeightFormat::kFp8) return matmul_of_blocks<Fp8Block>(rows);
  return weights.scheme.group_size == ScaledFp8Block::kInputs ? matmul_of_blocks<ScaledFp8Block>(rows) : nullptr;
}

#endif

Matmul float_matmul(const PackedMatrix& weights, int64_t rows) {
  if (weights.format == WeightFormat::kFloat32)
    return streamed_matmul_with<StreamedTileKernel<FloatProducts<float>, StoredWords<float>>>;
  if (weights.format == WeightFormat::kFloat16) return stored_matmul<FloatProducts<Half>, StoredWords<Half>>(rows);
#if defined(PALLASITE_FIXED_POINT)
  if (const Matmul in_fixed_point = fixed_point_matmul(weights, rows)) return in_fixed_point;
#endif
#if defined(PALLASITE_BF16)
  if (const Matmul in_bfloat16 = bfloat16_matmul(weights, rows)) return in_bfloat16;
#endif
  if (weights.format == WeightFormat::kBfloat16)
    return for_bfloat16_weights<FloatProducts<Bfloat16Pair, 2>>(weights, rows);
  return weights.format == WeightFormat::kFp8 ? fp8_matmul<TileKernel>(rows) : fp8_matmul<ScaledTileKernel>(rows);
}

}  // namespace

void matmul_floats(const float* x, int64_t rows, const PackedMatrix& weights, const Results& results) {
  float_matmul(weights, rows)(x, rows, weights, results);
}

}  // namespace pallasite
