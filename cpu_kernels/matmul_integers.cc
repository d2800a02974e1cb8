// Products with int8 and int4 weights. Inputs are rounded to bytes, with a scale for each group of each row.
#include "matmul_integer_blocks.h"
#include "matmul_streams.h"

#if defined(PALLASITE_AMX)
#include "matmul_int8_tiles.h"
#elif defined(PALLASITE_BF16)
#include "matmul_int4_pairs.h"
#endif

namespace pallasite {
namespace {

template <class Block>
struct IntegerKernel : PanelKernel {
  using Group = typename Block::Group;
  static constexpr int kRows = 64, kSteps = Group::kSteps;

  template <int Rows, class WeightsOf>
  static INLINE void add_rows(const Block& block, WeightsOf weights, const Group* x, float* sums) {
    Ints dots[Rows][2];
    UNROLLED_FOR (int row = 0; row < Rows; row++) dots[row][0] = dots[row][1] = Block::start(x[row]);
    UNROLLED_FOR (int step = 0; step < kSteps; step++) {
      const Ints sides[2] = {in_register(weights(step, 0)), in_register(weights(step, 1))};
      UNROLLED_FOR (int row = 0; row < Rows; row++) {
        const Ints inputs = splat(x[row].words[Block::input_of(step)]);
        UNROLLED_FOR (int side = 0; side < 2; side++)
          dots[row][side] = Block::add(dots[row][side], sides[side], inputs);
      }
    }
    UNROLLED_FOR (int at = 0; at < 2 * Rows; at++) {
      write(sums + at * kLanes, block.finish(dots[at / 2][at % 2], x[at / 2], at % 2, load(sums + at * kLanes)));
    }
  }

  // So few rows use each weight as soon as it is unpacked.
  template <int Rows>
  NOINLINE static void multiply_few(const Group* x, int64_t groups, Panel panel, Prefetcher& shared, float* out) {
    alignas(kCacheLine) float sums[Rows * kPanel] = {};
    Prefetcher prefetcher = shared;
    for (int64_t group = 0; group < groups; group++, x += Rows) {
      prefetcher.advance<Rows>();
      const Block block(panel, group);
      add_rows<Rows>(block, [&](int step, int side) { return block.weights(step, side); }, x, sums);
    }
    shared = prefetcher;
    std::copy_n(sums, Rows * kPanel, out);
  }

  NOINLINE static void multiply_streams(const Group* x, int64_t groups, const StreamPanels& panels, StreamSums& out) {
    alignas(kCacheLine) StreamSums sums = {};
    for (int64_t group = 0; group < groups; group++, x++) {
      UNROLLED_FOR (int stream = 0; stream < kStreams; stream++) {
        if constexpr (Block::kScaleBytes > 0) fetch_ahead<Block::kBytes + Block::kScaleBytes>(panels[stream], group);
        const Block block(panels[stream], group);
        add_rows<1>(block, [&](int step, int side) { return block.weights(step, side); }, x, sums[stream]);
      }
    }
    std::memcpy(out, sums, sizeof sums);
  }

  // More rows share one unpacking.
  NOINLINE static void multiply_many(const Group* x, int rows, int64_t groups, Panel panel, Prefetcher& shared,
                                     float* sums) {
    std::fill_n(sums, rows * kPanel, 0.f);
    Prefetcher prefetcher = shared;
    for (int64_t group = 0; group < groups; group++, x += rows) {
      prefetcher.advance();
      const Block block(panel, group);
      Ints unpacked[kSteps][2];
      UNROLLED_FOR (int step = 0; step < kSteps; step++)
        unpacked[step][0] = block.weights(step, 0), unpacked[step][1] = block.weights(step, 1);
      const auto weights = [&](int step, int side) { return unpacked[step][side]; };
      int row = 0;
      for (; row + kDotRows <= rows; row += kDotRows) add_rows<kDotRows>(block, weights, x + row, sums + row * kPanel);
      for (; row < rows; row++) add_rows<1>(block, weights, x + row, sums + row * kPanel);
    }
    shared = prefetcher;
  }

  static void multiply(const Group* x, int rows, int64_t groups, Panel panel, Prefetcher& prefetcher, float* sums) {
    if (rows > kDotRows) return multiply_many(x, rows, groups, panel, prefetcher, sums);
    with_rows<kDotRows>(rows, [&](auto n) { multiply_few<decltype(n)::value>(x, groups, panel, prefetcher, sums); });
  }
};

// int4 stays on vectors: its scales would take the sums out of the tiles after every group, which is no faster.
#if defined(PALLASITE_AMX)
using Int8Kernel = Int8TileKernel;
#else
using Int8Kernel = IntegerKernel<Int8Block>;
#endif

}  // namespace

void matmul_integers(const float* x, int64_t rows, const PackedMatrix& weights, const Results& results) {
  if (weights.format == WeightFormat::kInt8) return streamed_matmul_with<Int8Kernel>(x, rows, weights, results);
#if defined(PALLASITE_BF16) && !defined(PALLASITE_AMX)
  if (kIsZen5 && rows >= PairedInt4Kernel::kFewestRows) return matmul_with<PairedInt4Kernel>(x, rows, weights, results);
#endif
  streamed_matmul_with<IntegerKernel<Int4Block>>(x, rows, weights, results);
}

}  // namespace pallasite
