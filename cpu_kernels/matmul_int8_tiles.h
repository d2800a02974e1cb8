// Products with int8 weights on AMX. Tiles run at full speed only if a whole row shares one scale, and a byte is too
// coarse for that. So inputs are rounded to 16 bits, and their two bytes are neighbouring rows of a tile.
#pragma once

#include "matmul_loop.h"
#include "tiles.h"

namespace pallasite {

struct Int8TileKernel : PanelKernel {
  static constexpr int kRowUnit = tiles::kRows / 2, kRows = 2 * kRowUnit;
  static constexpr int kInputs = 2 * kGroup;            // that a Group holds
  static constexpr float kLargest = 127 * 256 + 127.f;  // with two signed bytes

  // A row's groups end with one that holds its scale.
  union alignas(kCacheLine) Group {
    int8_t bytes[2][kInputs];  // high, then low
    float scale;
  };
  static int64_t groups_in(int64_t inputs) { return divide_up(inputs, kInputs) + 1; }

  static void prepare(const float* x, int64_t inputs, const Scheme&, Group* to, int stride) {
    const float scale = largest_magnitude(x, inputs) / kLargest, inverse = scale > 0 ? 1 / scale : 0;
    for (int64_t first = 0; first < inputs; first += kInputs, to += stride) {
      for (int at = 0; at < kInputs; at += kLanes) {
        const Ints rounded = round_to_ints(load_first(x + first + at, inputs - first - at) * inverse);
        write(to->bytes[0] + at, to_bytes((rounded + 128) >> 8));
        write(to->bytes[1] + at, to_bytes(rounded));
      }
    }
    to->scale = scale;
  }

  static Panel open(Panel panel, int64_t, int tile_rows, Prefetcher&) {
    tiles::configure(std::min(2 * tile_rows, tiles::kRows));
    return panel;
  }
  static void close() { tiles::release(); }

  template <int Halves>
  NOINLINE static void multiply_halves(const Group* x, int rows, Panel panel, Prefetcher& shared, float* sums) {
    Prefetcher prefetcher = shared;
    const auto add_group = [&](const void* codes) {
      prefetcher.advance();
      tiles::load_weights(codes);
      tiles::add_products_of_halves<tiles::Product::kInt8, Halves>(x);
      x += rows;
    };
    tiles::for_halves<Halves>([](auto half) { tiles::zero_sums<half>(); });
    const char* codes = panel.codes;
    for (; panel.end - codes >= kInputs * kPanel; codes += kInputs * kPanel) add_group(codes);
    if (codes < panel.end) {  // codes are padded to only half of a group
      alignas(kCacheLine) char padded[kInputs * kPanel] = {};
      std::copy(codes, panel.end, padded);
      add_group(padded);
    }
    prefetcher.advance();
    shared = prefetcher;

    Ints dots[kRows][2][2];
    tiles::for_halves<Halves>([&](auto half) { tiles::store_sums<half>(dots + half * kRowUnit); });
    for (int row = 0; row < rows; row++) {
      for (int side = 0; side < 2; side++) {
        const Floats dot = fma(to_floats(dots[row][0][side]), splat(256.f), to_floats(dots[row][1][side]));
        write(sums + row * kPanel + side * kLanes, dot * x[row].scale);
      }
    }
  }

  static void multiply(const Group* x, int rows, int64_t, Panel panel, Prefetcher& prefetcher, float* sums) {
    (rows > kRowUnit ? multiply_halves<2> : multiply_halves<1>)(x, rows, panel, prefetcher, sums);
  }
};

}  // namespace pallasite
