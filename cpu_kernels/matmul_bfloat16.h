// Products in bfloat16, for bfloat16 and fp8 weights: pairs on AVX-512, or tiles on AMX. Sums are float32.
#pragma once

#include <utility>

#include "bfloat16.h"
#include "matmul_loop.h"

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
  INLINE void widen_group(const char* codes, Ints* words) const {
    const Fp8Widener in_registers = *this;
    UNROLLED_FOR (int at = 0; at < kGroup; at += 2) in_registers(codes + at * kPanel, words + at);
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
        order[at] = input * kPanel + side * kLanes + lane;
      }
    }
  };
  __m512i low_[2], high_[2], order_;
};

// An fp8 panel is widened once, for all the tiles of a kernel that reads bfloat16.
template <class Kernel>
struct OnWidenedFp8 : Kernel {
  static constexpr bool kUnpacks = true;

  NOINLINE static Panel open(Panel panel, int64_t groups, int tile_rows, Prefetcher& prefetcher) {
    Ints* words = unpacking_room<Ints>(groups * kGroup);
    const Fp8Widener widener;
    for (int64_t group = 0; group < groups; group++) {
      prefetcher.advance();
      widener.widen_group(panel.codes + group * kGroup * kPanel, words + group * kGroup);
    }
    panel.codes = reinterpret_cast<const char*>(words);
    return Kernel::open(panel, groups, tile_rows, prefetcher);
  }
};

#if defined(PALLASITE_AMX)

// The words of a panel's groups, in turn.
struct StoredGroups {
  const char* codes;

  StoredGroups(const char* codes, int64_t) : codes(codes) {}
  INLINE const void* next() { return std::exchange(codes, codes + kGroup * sizeof(Ints)); }
};

// Widens a group ahead, because a tile cannot be loaded from stores that are still under way.
class Fp8Groups {
 public:
  INLINE Fp8Groups(const char* codes, int64_t groups) : codes_(codes), groups_(groups) {
    for (int group = 0; group < kRing - 1; group++) widen(group);
  }
  INLINE const void* next() {
    widen(taken_ + kRing - 1);
    return ring_[taken_++ % kRing];
  }

 private:
  static constexpr int kRing = 2;

  INLINE void widen(uint64_t group) {
    if (group < groups_) widener_.widen_group(codes_ + group * kGroup * kPanel, ring_[group % kRing]);
  }

  const Fp8Widener widener_;
  const char* codes_;
  uint64_t groups_, taken_ = 0;
  Ints ring_[kRing][kGroup];
};

// The parts of an input are neighbouring rows of a tile, and their sums are added at the end.
template <int Parts, bool WidensFp8 = false>
struct Bfloat16Kernel : PanelKernel {
  using Group = Bfloat16Group<Parts>;
  static constexpr int kRowUnit = tiles::kRows / Parts, kRows = 2 * kRowUnit;

  static Panel open(Panel panel, int64_t, int tile_rows, Prefetcher&) {
    tiles::configure(std::min(tile_rows * Parts, tiles::kRows));
    return panel;
  }
  static void close() { tiles::release(); }

  template <int Halves>
  NOINLINE static void multiply_halves(const Group* x, int rows, int64_t groups, const char* codes, Prefetcher& shared,
                                       float* sums) {
    Prefetcher prefetcher = shared;
    tiles::for_halves<Halves>([](auto half) { tiles::zero_sums<half>(); });
    std::conditional_t<WidensFp8, Fp8Groups, StoredGroups> weights{codes, groups};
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
    if constexpr (Parts == 1) return multiply_parts(x, rows, groups, panel.codes, prefetcher, sums);
    Floats by_part[kRows][Parts][2];
    multiply_parts(x, rows, groups, panel.codes, prefetcher, reinterpret_cast<float*>(by_part));
    for (int at = 0; at < 2 * rows; at++)
      write(sums + at * kLanes, by_part[at / 2][0][at % 2] + by_part[at / 2][Parts - 1][at % 2]);
  }
};

template <int Parts>
Matmul on_tiles(WeightFormat format, int64_t rows) {
  using Kernel = Bfloat16Kernel<Parts>;
  if (format == WeightFormat::kBfloat16) return matmul_with<Kernel>;
  return rows > Kernel::kRows ? matmul_with<OnWidenedFp8<Kernel>> : matmul_with<Bfloat16Kernel<Parts, true>>;
}

inline Matmul bfloat16_matmul(const PackedMatrix& weights, int64_t rows) {
  return weights.may_round_inputs ? on_tiles<1>(weights.format, rows) : on_tiles<2>(weights.format, rows);
}

#else

template <bool WidensFp8>
struct Bfloat16Kernel : PanelKernel {
  using Group = Bfloat16Group<1>;
  static constexpr int kRows = kTileRows;

  template <int Rows>
  NOINLINE static void multiply_rows(const Group* x, int64_t groups, const char* codes, Prefetcher& shared,
                                     float* sums) {
    Tile<Rows> tile;
    Prefetcher prefetcher = shared;
    [[maybe_unused]] const Fp8Widener widen;
    for (int64_t group = 0; group < groups; group++, x += Rows) {
      prefetcher.advance();
      TWICE_UNROLLED_FOR (int pair = 0; pair < kGroup / 2; pair++, codes += (WidensFp8 ? 1 : 2) * sizeof(Ints)) {
        Ints sides[2];
        if constexpr (WidensFp8)
          widen(codes, sides);
        else
          sides[0] = read<Ints>(codes), sides[1] = read<Ints>(codes + sizeof(Ints));
        add_pairs(tile, x, pair, sides[0], sides[1]);
      }
    }
    shared = prefetcher;
    tile.store(sums, kPanel);
  }

  static void multiply(const Group* x, int rows, int64_t groups, Panel panel, Prefetcher& prefetcher, float* sums) {
    with_rows(rows,
              [&](auto count) { multiply_rows<decltype(count)::value>(x, groups, panel.codes, prefetcher, sums); });
  }
};

// Two parts would be no faster than float32 here, so inputs that must stay whole get no kernel.
inline Matmul bfloat16_matmul(const PackedMatrix& weights, int64_t rows) {
  if (!weights.may_round_inputs) return nullptr;
  if (weights.format == WeightFormat::kBfloat16) return matmul_with<Bfloat16Kernel<false>>;
  return rows > kTileRows ? matmul_with<OnWidenedFp8<Bfloat16Kernel<false>>> : matmul_with<Bfloat16Kernel<true>>;
}

#endif

}  // namespace pallasite
