// From a panel's sums to its columns of the results.
#pragma once

#include "matmul.h"
#include "simd.h"

namespace pallasite {

class PanelOutputs {
 public:
  PanelOutputs(const PackedMatrix& weights, const Results& results, int64_t panel);

  // A prompt's outputs outgrow the caches, and a store that misses holds up all that follows it.
  INLINE void prefetch(int64_t first_row, int rows) const {
    for (int64_t row = first_row; row < first_row + rows; row++) {
      for (int at = 0; at < kPanel; at += kCacheLine / sizeof(float)) __builtin_prefetch(y_ + row * width_ + at, 1);
    }
  }

  // A gate's sums go in first, and the outputs that it gates then multiply what they find.
  void store(const float* sums, int64_t first_row, int rows) const;

 private:
  template <class Finish>
  void store_rows(const float* sums, int64_t first_row, int rows, Finish finish) const;

  Floats scales_[2], shifts_[2];
  float* y_;
  int64_t width_, count_;  // of a row of the results, and from this panel's first column on
  std::optional<Nonlinearity> activation_;
  bool follows_gate_;
};

}  // namespace pallasite
