#include "dense_products.h"

#include "vector_math.h"

namespace pallasite {
namespace {

// The first panel of `right` and of `out`, of which only `columns` exist unless it `IsWhole`.
template <bool IsWhole>
void multiply_panel(View left, View right, View out, int64_t rows, int64_t inner, int64_t columns, Into into) {
  const auto lanes = [&](int side) { return IsWhole ? kLanes : columns - side * kLanes; };
  const auto side_of = [&](const float* panel, int side) { return load_first(panel + side * kLanes, lanes(side)); };
  for (int64_t row = 0; row < rows; row += kTileRows) {
    with_rows(std::min<int64_t>(kTileRows, rows - row), [&](auto count) {
      constexpr int kRows = decltype(count)::value;
      Tile<kRows> tile;
      const View own = out.from(row);
      if (into == Into::kAdd) {
        UNROLLED_FOR (int at = 0; at < kRows; at++) {
          tile.sums[at][0] = side_of(own.row(at), 0);
          tile.sums[at][1] = side_of(own.row(at), 1);
        }
      }
      for (int64_t at = 0; at < inner; at++)
        tile.add(left.from(row, at).data, left.row_stride, side_of(right.row(at), 0), side_of(right.row(at), 1));
      // Loops over the sums must unroll whole: a sum that a variable indexes is kept in memory, at half the speed.
      UNROLLED_FOR (int at = 0; at < kRows; at++) {
        store_first(own.row(at), tile.sums[at][0], lanes(0));
        store_first(own.row(at) + kLanes, tile.sums[at][1], lanes(1));
      }
    });
  }
}

// Half a panel, as wide as an adapter's usual rank.
void multiply_vector(View left, View right, View out, int64_t rows, int64_t inner, Into into) {
  for (int64_t row = 0; row < rows; row += kTileRows) {
    with_rows(std::min<int64_t>(kTileRows, rows - row), [&](auto count) {
      constexpr int kRows = decltype(count)::value;
      Floats sums[kRows] = {};
      if (into == Into::kAdd) {
        UNROLLED_FOR (int own = 0; own < kRows; own++) sums[own] = load(out.row(row + own));
      }
      for (int64_t at = 0; at < inner; at++) {
        const Floats weights = load(right.row(at));
        UNROLLED_FOR (int own = 0; own < kRows; own++)
          sums[own] = fma(splat(left.at(row + own, at)), weights, sums[own]);
      }
      UNROLLED_FOR (int own = 0; own < kRows; own++) write(out.row(row + own), sums[own]);
    });
  }
}

}  // namespace

void multiply(View left, View right, View out, int64_t rows, int64_t inner, int64_t columns, Into into) {
  for (int64_t column = 0; column < columns; column += kPanel) {
    if (columns - column == kLanes)
      return multiply_vector(left, right.from(0, column), out.from(0, column), rows, inner, into);
    const auto run = column + kPanel <= columns ? multiply_panel<true> : multiply_panel<false>;
    run(left, right.from(0, column), out.from(0, column), rows, inner, columns - column, into);
  }
}

}  // namespace pallasite
