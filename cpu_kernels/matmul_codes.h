// The codes of a panel as bytes, for integer products. Each class gives one step of one group, for one side of a panel.
// Its `of` gives the codes of another panel of the same matrix.
#pragma once

#include "byte_products.h"
#include "matmul_loop.h"

namespace pallasite {

constexpr int kSteps = kGroup / 4;  // a lane multiplies four inputs at a time

// The fields of fields.py. A group has one word for each bit of a code. The bytes of those words hold as many whole
// codes as fit, and the bits that are left at their tops make the other codes.
template <int Bits>
struct Fields {
  static constexpr int kBits = Bits, kStoredBits = Bits;
  static constexpr WeightFormat kFormat = WeightFormat::kScaledIntegers;
  const Ints* words;

  explicit Fields(const Panel& panel) : words(reinterpret_cast<const Ints*>(panel.codes)) {}
  INLINE Fields of(const Panel& other) const { return Fields(other); }

  INLINE Ints operator()(int64_t group, int step, int side) const {
    const Ints* own = words + group * Bits * 2 + side;
    if (step < kWholeSteps) return moved(own + step % Bits * 2, step / Bits * Bits, 0, Bits);

    const int first_spare = (step - kWholeSteps) * Bits;
    Ints code{};
    UNROLLED_FOR (int word = 0; word < Bits; word++) {
      const int first = std::max(first_spare, word * kSpareBits);
      const int end = std::min(first_spare + Bits, (word + 1) * kSpareBits);
      const int from = 8 - kSpareBits + first - word * kSpareBits;
      if (first < end) code |= moved(own + word * 2, from, first - first_spare, end - first);
    }
    return code;
  }

 private:
  static constexpr int kSpareBits = 8 % Bits, kWholeSteps = kSteps - kSpareBits;

  // So many bits of each byte, from one place to another.
  static INLINE Ints moved(const Ints* word, int from, int to, int count) {
    const Ints bits = read<Ints>(word);
    return (from >= to ? bits >> (from - to) : bits << (to - from)) & ((1 << count) - 1) * 0x01010101 << to;
  }
};

struct SignedBytes {
  static constexpr int kBits = 8, kStoredBits = 8;
  static constexpr WeightFormat kFormat = WeightFormat::kScaledIntegers;
  const Ints* words;

  explicit SignedBytes(const Panel& panel) : words(reinterpret_cast<const Ints*>(panel.codes)) {}
  INLINE SignedBytes of(const Panel& other) const { return SignedBytes(other); }
  INLINE Ints operator()(int64_t group, int step, int side) const {
    return prepare_i8(read<Ints>(words + (group * kSteps + step) * 2 + side));
  }
};

// A table's levels are signed bytes, or lie within so few bits once their center is added.
template <int Bits>
struct IntegerLevels {
  static constexpr int kBits = Bits, kStoredBits = 4;
  static constexpr WeightFormat kFormat = WeightFormat::kScaledIntegerLevels;
  Fields<4> codes;
  Ints table;

  explicit IntegerLevels(const Panel& panel) : codes(panel) {
    int8_t levels[sizeof(Ints)];
    UNROLLED_FOR (size_t at = 0; at < sizeof levels; at += kLanes)
      write(levels + at, to_bytes(round_to_ints(load(panel.levels + at % 16)) + panel.scheme->center));
    table = Bits == 8 ? prepare_i8(read<Ints>(levels)) : read<Ints>(levels);
  }
  IntegerLevels(Fields<4> codes, Ints table) : codes(codes), table(table) {}
  INLINE IntegerLevels of(const Panel& other) const { return {codes.of(other), table}; }
  INLINE Ints operator()(int64_t group, int step, int side) const {
    return look_up_bytes(table, codes(group, step, side));
  }
};

// Some groups' codes, unpacked once for many rows.
struct UnpackedCodes {
  static constexpr int kMostGroups = 8;
  Ints words[kMostGroups][kSteps][2];

  template <class Codes>
  NOINLINE void fill(const Codes codes, int64_t first, int groups) {
    for (int group = 0; group < groups; group++) {
      Ints own[kSteps][2];
      UNROLLED_FOR (int at = 0; at < 2 * kSteps; at++) own[at / 2][at % 2] = codes(first + group, at / 2, at % 2);
      UNROLLED_FOR (int at = 0; at < 2 * kSteps; at++) words[group][at / 2][at % 2] = own[at / 2][at % 2];
    }
  }
  INLINE Ints operator()(int64_t group, int step, int side) const { return words[group][step][side]; }
};

}  // namespace pallasite
