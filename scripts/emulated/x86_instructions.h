// Stands in for cpu_kernels/x86_instructions.h. It ends the process where a processor would fault.
#pragma once

#include <cmath>
#include <cstdlib>

#include "simd.h"

namespace pallasite {

using emulated::lane_of;

template <class Weight>
int32_t dot_of_bytes(int32_t weights, int32_t inputs) {
  int32_t sum = 0;
  for (int at = 0; at < 4; at++) sum += lane_of<Weight>(weights, at) * lane_of<int8_t>(inputs, at);
  return sum;
}

inline float add_pair(float sum, uint32_t w, uint32_t x) {
  using emulated::cast;
  sum = std::fma(cast<float>(w & ~0xffff), cast<float>(x & ~0xffff), sum);
  return std::fma(cast<float>(w << 16), cast<float>(x << 16), sum);
}

NOINLINE inline Ints add_byte_quads(Ints sum, Ints w, Ints x) {
  for (int lane = 0; lane < kLanes; lane++) sum[lane] += dot_of_bytes<uint8_t>(w[lane], x[lane]);
  return sum;
}

NOINLINE inline Ints add_short_products(Ints sum, Ints w, Ints x) {
  for (int lane = 0; lane < kLanes; lane++) {
    for (int at : {2 * lane, 2 * lane + 1})
      sum[lane] = uint32_t(sum[lane]) + lane_of<int16_t>(w, at) * lane_of<int16_t>(x, at);
  }
  return sum;
}

NOINLINE inline Floats add_pair_products(Floats sum, Ints w, Ints x) {
  for (int lane = 0; lane < kLanes; lane++) sum[lane] = add_pair(sum[lane], w[lane], x[lane]);
  return sum;
}

namespace tiles {

// Only rows of 64 bytes are emulated.
struct Register {
  int rows;  // zero until it is configured
  int32_t words[16][16];
};
inline thread_local Register registers[8];

inline Register& configured(int tile) {
  if (registers[tile].rows == 0) std::abort();
  return registers[tile];
}

template <class Shapes>
void set_shapes(const Shapes& shapes) {
  constexpr int kWidthsAt = 8, kRowsAt = 48;  // in their own units
  for (int tile = 0; tile < 8; tile++) {
    registers[tile] = {lane_of<uint8_t>(shapes, kRowsAt + tile), {}};
    if (registers[tile].rows > 16 || lane_of<uint16_t>(shapes, kWidthsAt + tile) != 64) std::abort();
  }
}
inline void release() {
  for (Register& each : registers) each.rows = 0;
}

template <int Tile>
void load(const void* from, int64_t stride) {
  Register& tile = configured(Tile);
  for (int row = 0; row < tile.rows; row++)
    std::memcpy(tile.words[row], static_cast<const char*>(from) + row * stride, sizeof tile.words[row]);
}
template <int Tile>
void store(void* to, int64_t stride) {
  const Register& tile = configured(Tile);
  for (int row = 0; row < tile.rows; row++)
    std::memcpy(static_cast<char*>(to) + row * stride, tile.words[row], sizeof tile.words[row]);
}
template <int Tile>
void zero() {
  std::memset(configured(Tile).words, 0, sizeof Register::words);
}

template <class Add>
void multiply_tiles(Register& sums, const Register& inputs, const Register& weights, Add add) {
  if (sums.rows != inputs.rows || weights.rows != 16) std::abort();
  for (int row = 0; row < sums.rows; row++) {
    for (int step = 0; step < 16; step++) {
      for (int lane = 0; lane < 16; lane++)
        sums.words[row][lane] = add(sums.words[row][lane], weights.words[step][lane], inputs.words[row][step]);
    }
  }
}

// Real tiles add in another order, so the last bits may differ.
template <int Sums, int Inputs, int Weights>
void add_bfloat16_products() {
  multiply_tiles(configured(Sums), configured(Inputs), configured(Weights), [](int32_t sum, int32_t w, int32_t x) {
    return emulated::cast<int32_t>(add_pair(emulated::cast<float>(sum), w, x));
  });
}
template <int Sums, int Inputs, int Weights>
void add_int8_products() {
  multiply_tiles(configured(Sums), configured(Inputs), configured(Weights),
                 [](uint32_t sum, int32_t w, int32_t x) { return int32_t(sum + dot_of_bytes<int8_t>(w, x)); });
}

}  // namespace tiles
}  // namespace pallasite
