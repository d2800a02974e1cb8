#include "matmul_outputs.h"

#include "nonlinearity.h"

namespace pallasite {

PanelOutputs::PanelOutputs(const PackedMatrix& weights, const Results& results, int64_t panel)
    : width_(results.gated ? weights.outputs / 2 : weights.outputs) {
  const int64_t first = panel * kPanel;
  follows_gate_ = first >= width_;
  const int64_t column = follows_gate_ ? first - width_ : first;
  y_ = results.y + column, count_ = width_ - column;
  if (!follows_gate_) activation_ = results.activation;

  const bool has_row_scales = weights.format == WeightFormat::kInt8 || weights.format == WeightFormat::kFp8;
  const float* row_scales = reinterpret_cast<const float*>(weights.panel(panel));
  for (int side = 0, at = 0; side < 2; side++, at += kLanes) {
    scales_[side] = has_row_scales ? load(row_scales + at) : splat(1.f);
    if (weights.is_fp8()) scales_[side] *= kFp8Scale;
    shifts_[side] = results.bias ? load_first(results.bias + first + at, count_ - at) : Floats{};
  }
}

template <class Finish>
INLINE void PanelOutputs::store_rows(const float* sums, int64_t first_row, int rows, Finish finish) const {
  constexpr int kRowsAhead = 6;
  const PanelOutputs own = *this;  // or its fields are read again after every store
  const auto each_row = [&](auto store) {
    float* to = own.y_ + first_row * own.width_;
    for (int row = 0; row < rows; row++, to += own.width_, sums += kPanel) {
      // Rows often share a cache set, and have then pushed each other out of the first level since their prefetch.
      if (row + kRowsAhead < rows) own.prefetch(first_row + row + kRowsAhead, 1);
      UNROLLED_FOR (int side = 0; side < 2; side++) {
        const int at = side * kLanes;
        store(to, at, finish(fma(load(sums + at), own.scales_[side], own.shifts_[side]), to + at));
      }
    }
  };
  if (own.count_ >= kPanel) return each_row([](float* to, int at, Floats x) { write(to + at, x); });
  each_row([&](float* to, int at, Floats x) { store_first(to + at, x, own.count_ - at); });
}

void PanelOutputs::store(const float* sums, int64_t first_row, int rows) const {
  if (follows_gate_)
    return store_rows(sums, first_row, rows, [](Floats x, const float* gate) { return load(gate) * x; });
  if (!activation_) return store_rows(sums, first_row, rows, [](Floats x, const float*) { return x; });
  store_rows(sums, first_row, rows, [function = *activation_](Floats x, const float*) { return apply(function, x); });
}

}  // namespace pallasite
