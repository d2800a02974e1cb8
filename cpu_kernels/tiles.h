// Intel's AMX: eight tile registers of up to sixteen rows, and products of whole tiles. Every kernel here keeps four
// tiles of sums, for two tiles of inputs times the two sides of a panel. No row's sums depend on another row.
#pragma once

#include <type_traits>

#include "x86_instructions.h"

namespace pallasite::tiles {

constexpr int kRows = 16;
constexpr int kSums = 0, kInputs = 4, kWeights = 6;  // the first register of each kind
constexpr int kSumBytes = kPanel * sizeof(float);    // of one row

// Gives the tiles of inputs and sums so many rows. Every row is one vector.
inline void configure(int rows) {
  struct alignas(kCacheLine) {
    uint8_t palette = 1, unused[15] = {};
    uint16_t bytes[16] = {};
    uint8_t rows[16] = {};
  } shapes;
  for (int tile = 0; tile < 8; tile++) {
    shapes.bytes[tile] = sizeof(Ints);
    shapes.rows[tile] = tile >= kWeights ? kRows : rows;
  }
  set_shapes(shapes);
}

enum class Product { kBfloat16, kInt8 };

template <Product Kind, int Half, int Side>
INLINE void multiply() {
  constexpr int kOwnSums = kSums + 2 * Half + Side;
  if constexpr (Kind == Product::kBfloat16) add_bfloat16_products<kOwnSums, kInputs + Half, kWeights + Side>();
  if constexpr (Kind == Product::kInt8) add_int8_products<kOwnSums, kInputs + Half, kWeights + Side>();
}

// The rest take a panel's two sides together. `Half` chooses between the two tiles of inputs, and their sums.

INLINE void load_weights(const void* words, int64_t stride = 2 * sizeof(Ints)) {
  load<kWeights>(words, stride);
  load<kWeights + 1>(static_cast<const Ints*>(words) + 1, stride);
}
template <Product Kind, int Half>
INLINE void add_products(const void* inputs, int64_t stride) {
  load<kInputs + Half>(inputs, stride);
  multiply<Kind, Half, 0>();
  multiply<Kind, Half, 1>();
}
template <int Half>
INLINE void zero_sums() {
  zero<kSums + 2 * Half>();
  zero<kSums + 2 * Half + 1>();
}
template <int Half>
INLINE void store_sums(void* sums, int64_t stride = kSumBytes) {
  store<kSums + 2 * Half>(sums, stride);
  store<kSums + 2 * Half + 1>(static_cast<Floats*>(sums) + 1, stride);
}

// Calls `body` with 0, and with 1 if there are two halves, as compile-time constants.
template <int Halves, class Body>
INLINE void for_halves(const Body& body) {
  body(std::integral_constant<int, 0>{});
  if constexpr (Halves > 1) body(std::integral_constant<int, 1>{});
}

// With the inputs of both halves, whose rows lie side by side. Where another thread shares the core, it pays to load
// all tiles before the first product.
template <Product Kind, int Halves>
INLINE void add_products_of_halves(const void* inputs) {
  for_halves<Halves>(
      [&](auto half) { load<kInputs + half>(static_cast<const Ints*>(inputs) + half * kRows, sizeof(Ints)); });
  for_halves<Halves>([](auto half) { multiply<Kind, half, 0>(), multiply<Kind, half, 1>(); });
}

}  // namespace pallasite::tiles
