// Each pass takes a wide array down to the rank and up again, a few rows at a time, so the narrow rows stay in the
// cache.
#include "trained_term.h"

#include "simd.h"
#include "threads.h"

namespace pallasite {
namespace {

constexpr int64_t kTaskRows = 12;
constexpr int64_t kTaskColumns = 128, kSummedRows = 32;  // a piece of a wide array that stays in the first cache

// Hands out matrices of zeros whose rows are whole vectors.
class Room {
 public:
  explicit Room(const TrainedTerm& term) {
    static thread_local Scratch<float> scratch;
    const int64_t long_sides = term.rows + term.inputs + 2 * round_up(term.outputs, kPanel);
    free_ = scratch.take(long_sides * round_up(term.rank, kPanel));
  }

  View zeros(int64_t rows, int64_t columns) {
    const View view{free_, round_up(columns, kLanes)};
    free_ = std::fill_n(free_, rows * view.row_stride, 0.f);
    return view;
  }

 private:
  float* free_;
};

View copy(View from, View to, int64_t rows, int64_t columns, float scale = 1) {
  for (int64_t row = 0; row < rows; row++) {
    for (int64_t column = 0; column < columns; column++) to.at(row, column) = scale * from.at(row, column);
  }
  return to;
}

struct Factor {
  View weights;
  int64_t width;  // of the wide array that it reads or adds to
};

// narrow = from @ down, and to += narrow @ up
void down_and_up(View from, Factor down, View narrow, Factor up, View to, int64_t rows, int64_t rank) {
  parallel_for(divide_up(rows, kTaskRows), [&](int64_t task) {
    const int64_t row = task * kTaskRows, count = std::min(kTaskRows, rows - row);
    multiply(from.from(row), down.weights, narrow.from(row), count, down.width, round_up(rank, kLanes), Into::kReplace);
    multiply(narrow.from(row), up.weights, to.from(row), count, rank, up.width, Into::kAdd);
  });
}

// out = narrow.T @ wide. Threads share out the columns, so the order of each sum does not depend on their number.
void sum_over_rows(View narrow, View wide, View out, int64_t rows, int64_t rank, int64_t width) {
  parallel_for(divide_up(width, kTaskColumns), [&](int64_t task) {
    const int64_t column = task * kTaskColumns, columns = std::min(kTaskColumns, width - column);
    for (int64_t row = 0; row < rows; row += kSummedRows) {
      multiply(narrow.from(row).transposed(), wide.from(row, column), out.from(0, column), rank,
               std::min(kSummedRows, rows - row), columns, row ? Into::kAdd : Into::kReplace);
    }
  });
}

}  // namespace

void add_trained_term(const TrainedTerm& term, View narrow, View y) {
  const auto [rows, inputs, rank, outputs, x, a, b, scale] = term;
  Room room(term);
  const View down = copy(a.transposed(), room.zeros(inputs, rank), inputs, rank);
  const View up = copy(b.transposed(), room.zeros(rank, outputs), rank, outputs, scale);
  const View padded = room.zeros(rows, rank);
  down_and_up(x, {down, inputs}, padded, {up, outputs}, y, rows, rank);
  copy(padded, narrow, rows, rank);
}

void trained_term_backward(const TrainedTerm& term, View narrow, View of_y, TermGradients out) {
  const auto [rows, inputs, rank, outputs, x, a, b, scale] = term;
  Room room(term);
  const View down = copy(b, room.zeros(outputs, rank), outputs, rank, scale);
  const View of_narrow = room.zeros(rows, rank), of_b_transposed = room.zeros(rank, outputs);
  down_and_up(of_y, {down, outputs}, of_narrow, {a, inputs}, out.x, rows, rank);
  sum_over_rows(of_narrow, x, out.a, rows, rank, inputs);
  sum_over_rows(narrow, of_y, of_b_transposed, rows, rank, outputs);
  copy(of_b_transposed.transposed(), out.b, outputs, rank, scale);
}

}  // namespace pallasite
