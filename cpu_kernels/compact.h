// A layout of bfloat16 weights that AVX-512 expands to the same bits.
//
// Nearly all exponents of a panel lie in a window of sixteen, so four bits name them. The other weights, a few in ten
// thousand, are listed whole.
#pragma once

#include "bfloat16_packing.h"

namespace pallasite::compact {

// Declines a matrix with too many weights outside their windows.
bool try_to_pack(Rows matrix, char* packed);

constexpr uint32_t twice(uint16_t bits) { return bits * 0x10001u; }

// A weight less its window's lowest exponent has four bits to spare. Those of three vectors carry a fourth.
constexpr uint16_t kSign = 0x8000, kSpare = 0x7800, kUsed = 0x87ff;
constexpr int kStoredVectors = kGroup * 3 / 4;

struct Exception {
  uint32_t place;  // among the weights of the expanded panel
  Bfloat16 weight;
};
constexpr uint32_t kNoPlace = UINT32_MAX;

// A panel is this, its exceptions by group and one with no place, padding to a cache line, and its codes.
struct PanelHead {
  uint32_t lowest;  // the window's lowest exponent, as a pair of weights

  const Exception* exceptions() const { return reinterpret_cast<const Exception*>(this + 1); }
  Exception* exceptions() { return reinterpret_cast<Exception*>(this + 1); }
};

INLINE void squeeze(const Pairs (&lowered)[4], Pairs* to) {
  const Pairs last = lowered[3];
  to[0] = lowered[0] | ((last >> 4 | last << 28) & twice(kSpare));
  to[1] = lowered[1] | (last << 4 & twice(kSpare));
  to[2] = lowered[2] | (last << 8 & twice(kSpare));
}

// Gives the words of a panel's groups, in turn.
class Expander {
 public:
  INLINE Expander(const char* start, const char* end, int64_t groups)
      : codes_(reinterpret_cast<const Pairs*>(end) - groups * kStoredVectors),
        exception_(reinterpret_cast<const PanelHead*>(start)->exceptions()),
        lowest_(reinterpret_cast<const PanelHead*>(start)->lowest) {}

  INLINE void next(Ints* words) {
    const Pairs lowest = lowest_ + Pairs{}, *codes = codes_;
    UNROLLED_FOR (int at = 0; at < kGroup; at += 4, codes += 3) {
      const Pairs a = read<Pairs>(codes), b = read<Pairs>(codes + 1), c = read<Pairs>(codes + 2);
      const Pairs last = ((a << 4 | a >> 28) & twice(0x8007)) | (b >> 4 & twice(0x0780)) | (c >> 8 & twice(0x0078));
      write(words + at, (a & twice(kUsed)) + lowest);
      write(words + at + 1, (b & twice(kUsed)) + lowest);
      write(words + at + 2, (c & twice(kUsed)) + lowest);
      write(words + at + 3, last + lowest);
    }
    codes_ = codes;
    for (end_ += kGroupWeights; exception_->place < end_; exception_++)
      reinterpret_cast<Bfloat16*>(words)[exception_->place % kGroupWeights] = exception_->weight;
  }

 private:
  const Pairs* codes_;
  const Exception* exception_;
  uint32_t lowest_, end_ = 0;
};

}  // namespace pallasite::compact
