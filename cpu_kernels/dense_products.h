// Products of float32 arrays that lie unpacked in memory, for the kernels of training.
#pragma once

#include <cstdint>

namespace pallasite {

// A matrix in memory. Only the left operand of a product may have columns that are not side by side.
struct View {
  float* data;
  int64_t row_stride, column_stride = 1;

  float* row(int64_t index) const { return data + index * row_stride; }
  float& at(int64_t row, int64_t column) const { return *from(row, column).data; }
  View from(int64_t first_row, int64_t first_column = 0) const {
    return {row(first_row) + first_column * column_stride, row_stride, column_stride};
  }
  View transposed() const { return {data, column_stride, row_stride}; }
};

enum class Into { kReplace, kAdd };

// out = left @ right. The last panel is slow unless it is whole or exactly half.
void multiply(View left, View right, View out, int64_t rows, int64_t inner, int64_t columns, Into into);

}  // namespace pallasite
