// Products with float weights. On vectors, each output is one chain of multiply-adds over the inputs, in order.
#include "matmul_loop.h"

#if defined(PALLASITE_BF16)
#include "matmul_bfloat16.h"
#endif

namespace pallasite {
namespace {

template <class Word, int Rows>
INLINE void add_word(Tile<Rows>& tile, const float* x, const Word* words) {
  if constexpr (std::is_same_v<Word, Bfloat16Pair>) {
    tile.add(x, kGroup, (Floats)(read<Ints>(words) << 16), (Floats)(read<Ints>(words + kLanes) << 16));
    static constexpr int32_t kHighHalf = ~0xffff;
    const bool crowded = 2 * Rows + 6 > kRegisters;  // no register is left for the words or the mask
    const Ints mask = splat(crowded ? *afresh(&kHighHalf) : kHighHalf);
    words = crowded ? afresh(words) : words;
    tile.add(x + 1, kGroup, (Floats)(read<Ints>(words) & mask), (Floats)(read<Ints>(words + kLanes) & mask));
  } else {
    tile.add(x, kGroup, load(words), load(words + kLanes));
  }
}

template <class Word, int InputsPerWord = 1>
struct FloatKernel : PanelKernel {
  using Group = FloatGroup;
  static constexpr int kRows = kTileRows;

  template <int Rows>
  NOINLINE static void multiply_rows(const Group* x, int64_t groups, const Word* words, Prefetcher& shared,
                                     float* sums) {
    Tile<Rows> tile;
    Prefetcher prefetcher = shared;
    for (int64_t group = 0; group < groups; group++, x += Rows) {
      prefetcher.advance();
      TWICE_UNROLLED_FOR (int at = 0; at < kGroup; at += InputsPerWord, words += kPanel) {
        add_word(tile, x->values + at, words);
      }
    }
    shared = prefetcher;
    tile.store(sums, kPanel);
  }

  static void multiply(const Group* x, int rows, int64_t groups, Panel panel, Prefetcher& prefetcher, float* sums) {
    const Word* words = reinterpret_cast<const Word*>(panel.codes);
    with_rows(rows, [&](auto count) { multiply_rows<decltype(count)::value>(x, groups, words, prefetcher, sums); });
  }
};

// Turning a code into a half costs more than multiplying by it, so several tiles share that work.
struct WidenedFp8Kernel : FloatKernel<Half> {
  static constexpr bool kUnpacks = true;

  NOINLINE static Panel open(Panel panel, int64_t groups, int, Prefetcher& prefetcher) {
    WideShorts* halves = unpacking_room<WideShorts>(groups * kGroup);
    for (int64_t group = 0; group < groups; group++) {
      prefetcher.advance();
      UNROLLED_FOR (int64_t at = group * kGroup; at < (group + 1) * kGroup; at++)
        halves[at] = (widen_bytes(panel.codes + at * kPanel) << 7) & ~0x4000;
    }
    panel.codes = reinterpret_cast<const char*>(halves);
    return panel;
  }
};

Matmul float_matmul(const PackedMatrix& weights, int64_t rows) {
  if (weights.format == WeightFormat::kFloat32) return matmul_with<FloatKernel<float>>;
  if (weights.format == WeightFormat::kFloat16) return matmul_with<FloatKernel<Half>>;
#if defined(PALLASITE_BF16)
  if (const Matmul in_bfloat16 = bfloat16_matmul(weights, rows)) return in_bfloat16;
#endif
  if (weights.format == WeightFormat::kBfloat16) return matmul_with<FloatKernel<Bfloat16Pair, 2>>;
  return rows > kTileRows ? matmul_with<WidenedFp8Kernel> : matmul_with<FloatKernel<Fp8>>;
}

}  // namespace

void matmul_floats(const float* x, int64_t rows, const PackedMatrix& weights, const float* bias, float* y) {
  float_matmul(weights, rows)(x, rows, weights, bias, y);
}

}  // namespace pallasite
