// Products in bfloat16, for bfloat16 and fp8 weights: pairs on AVX-512, or tiles on AMX. Sums are float32.
// Pairs serve the matrices that do not suit fixed point.
#pragma once

#include "bfloat16.h"
#include "matmul_groups.h"

#if defined(PALLASITE_AMX)
#include "tiles.h"
#endif

namespace pallasite {

// Inputs rounded to bfloat16, or each split into two that add up to it within one part in 2^17.
template <int Parts>
struct Bfloat16Group {
  Ints parts[Parts];

  INLINE void fill(const float* x, int64_t count, const Scheme&) {
    const Floats first = load_first(x, count), second = load_first(x + kLanes, count - kLanes);
    if constexpr (Parts == 1) {
      parts[0] = to_bfloat16(first, second);
    } else {
      parts[0] = to_bfloat16(leading_part(first), leading_part(second));
      parts[1] = to_bfloat16(first - leading_part(first), second - leading_part(second));
    }
  }
};

// Turns the fp8 codes of two inputs into a panel's word of bfloat16 pairs: exactly, and over kFp8Scale like load(Fp8*).
class Fp8Widener {
 public:
  Fp8Widener() {
    static const Tables tables;
    for (int half = 0; half < 2; half++) {
      low_[half] = read<__m512i>(tables.low + 64 * half), high_[half] = read<__m512i>(tables.high + 64 * half);
    }
    order_ = read<__m512i>(tables.order);
  }

  INLINE void operator()(const char* codes, Ints* sides) const {
    const __m512i ordered = _mm512_permutexvar_epi8(order_, read<__m512i>(codes));
    const __m512i low = _mm512_permutex2var_epi8(low_[0], ordered, low_[1]);
    const __m512i high = _mm512_permutex2var_epi8(high_[0], ordered, high_[1]) | (ordered & _mm512_set1_epi8(-128));
    sides[0] = (Ints)_mm512_unpacklo_epi8(low, high), sides[1] = (Ints)_mm512_unpackhi_epi8(low, high);
  }

 private:
  struct Tables {
    uint8_t low[128], high[128];  // the two bytes of each magnitude
    uint8_t order[64];            // unpacking takes eight bytes of every sixteen for each side

    Tables() {
      for (int code = 0; code < 128; code++) {
        Fp8 codes[kLanes] = {{uint8_t(code)}};
        const int32_t bits = ((Ints)load(codes))[0];
        low[code] = bits >> 16, high[code] = bits >> 24;
      }
      for (int at = 0; at < 64; at++) {
        const int side = at / 8 % 2, lane = at / 16 * 4 + at % 8 / 2, input = at % 2;
        order[at] = 2 * (side * kLanes + lane) + input;
      }
    }
  };
  __m512i low_[2], high_[2], order_;
};

class Fp8Unpacker {
 public:
  INLINE Fp8Unpacker(const Panel& panel, int64_t) : codes_(panel.codes) {}

  INLINE void next(Ints* words) {
    const Fp8Widener in_registers = widener_;
    const char* codes = std::exchange(codes_, codes_ + kGroup * kPanel);
    UNROLLED_FOR (int at = 0; at < kGroup; at += 2) in_registers(codes + at * kPanel, words + at);
  }

 private:
  const Fp8Widener widener_;
  const char* codes_;
};

#if defined(PALLASITE_AMX)

// The parts of an input are neighbouring rows of a tile, and their sums are added at the end.
template <int Parts, class Groups>
struct Bfloat16Kernel : PanelKernel {
  using Group = Bfloat16Group<Parts>;
  static constexpr int kRowUnit = tiles::kRows / Parts, kRows = 2 * kRowUnit;

  static Panel open(Panel panel, int64_t, int tile_rows, Prefetcher&) {
    tiles::configure(std::min(tile_rows * Parts, tiles::kRows));
    return panel;
  }
  static void close() { tiles::release(); }

  template <int Halves>
  NOINLINE static void multiply_halves(const Group* x, int rows, int64_t groups, const Panel& panel, Prefetcher& shared,
                                       float* sums) {
    Prefetcher prefetcher = shared;
    tiles::for_halves<Halves>([](auto half) { tiles::zero_sums<half>(); });
    Groups weights(panel, groups);
    for (int64_t group = 0; group < groups; group++, x += rows) {
      prefetcher.advance();
      tiles::load_weights(weights.next());
      tiles::add_products_of_halves<tiles::Product::kBfloat16, Halves>(x);
    }
    shared = prefetcher;
    tiles::for_halves<Halves>([&](auto half) { tiles::store_sums<half>(sums + half * tiles::kRows * kPanel); });
  }

  static void multiply(const Group* x, int rows, int64_t groups, Panel panel, Prefetcher& prefetcher, float* sums) {
    const auto multiply_parts = rows > kRowUnit ? multiply_halves<2> : multiply_halves<1>;
    if constexpr (Parts == 1) return multiply_parts(x, rows, groups, panel, prefetcher, sums);
    Floats by_part[kRows][Parts][2];
    multiply_parts(x, rows, groups, panel, prefetcher, reinterpret_cast<float*>(by_part));
    for (int at = 0; at < 2 * rows; at++)
      write(sums + at * kLanes, by_part[at / 2][0][at % 2] + by_part[at / 2][Parts - 1][at % 2]);
  }
};

template <int Parts, class Unpacker>
Matmul unpacking_for_tiles(int64_t rows) {
  using OnStored = Bfloat16Kernel<Parts, StoredPairs>;
  if (rows > OnStored::kRows) return matmul_with<OnUnpackedPanels<OnStored, Unpacker>>;
  return matmul_with<Bfloat16Kernel<Parts, UnpackedGroups<Unpacker>>>;
}

template <int Parts>
Matmul on_tiles(const PackedMatrix& weights, int64_t rows) {
  if (weights.format == WeightFormat::kFp8) return unpacking_for_tiles<Parts, Fp8Unpacker>(rows);
  if (weights.directory().layout == Bfloat16Layout::kCompact) return unpacking_for_tiles<Parts, CompactUnpacker>(rows);
  return matmul_with<Bfloat16Kernel<Parts, StoredPairs>>;
}

inline Matmul bfloat16_matmul(const PackedMatrix& weights, int64_t rows) {
  if (weights.format == WeightFormat::kScaledFp8) return nullptr;  // its scales would take the sums out of the tiles
  return weights.may_round_inputs ? on_tiles<1>(weights, rows) : on_tiles<2>(weights, rows);
}

#else

struct Bfloat16Products {
  using Group = Bfloat16Group<1>;

  template <int Rows>
  static INLINE void add(Tile<Rows>& tile, const Group* x, const void* group) {
    const Ints* words = static_cast<const Ints*>(group);
    TWICE_UNROLLED_FOR (int pair = 0; pair < kGroup / 2; pair++)
      add_pairs(tile, x, pair, read<Ints>(words + 2 * pair), read<Ints>(words + 2 * pair + 1));
  }
};

// Two parts would be no faster than float32 here, so inputs that must stay whole get no kernel.
inline Matmul bfloat16_matmul(const PackedMatrix& weights, int64_t rows) {
  if (!weights.may_round_inputs) return nullptr;
  if (weights.format == WeightFormat::kBfloat16) return for_bfloat16_weights<Bfloat16Products>(weights, rows);
  if (weights.format == WeightFormat::kFp8) return unpacking_matmul<Bfloat16Products, Fp8Unpacker>(rows);
  if (rows <= kTileRows) return matmul_with<ScaledTileKernel<Bfloat16Products, UnpackedGroups<Fp8Unpacker>>>;
  return matmul_with<OnUnpackedPanels<ScaledTileKernel<Bfloat16Products, StoredPairs>, Fp8Unpacker>>;
}

#endif

}  // namespace pallasite
