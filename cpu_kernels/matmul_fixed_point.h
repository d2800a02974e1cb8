// Products in 16-bit integers, for bfloat16 and fp8 weights. AVX2 and VNNI multiply twice as many of those as of
// floats.
#pragma once

#include "matmul_fixed_point_blocks.h"
#include "matmul_streams.h"

namespace pallasite {

template <class Block>
struct BlockKernel : PanelKernel {
  static int64_t groups_in(int64_t inputs) { return divide_up(inputs, Block::kInputs); }
  // The last block may be short. If it counted as whole, the prefetcher would fall behind in the others.
  static float groups_of_weights(int64_t inputs, int64_t) { return float(round_up(inputs, kGroup)) / Block::kInputs; }

  template <class Group>
  static void prepare(const float* x, int64_t inputs, const Scheme&, Group* to, int stride) {
    for (int64_t at = 0; at < inputs; at += Block::kInputs, to += stride) to->fill(x + at, inputs - at);
  }
};

// So few rows use each weight as soon as it is unpacked.
template <class Block>
struct FewRowsKernel : BlockKernel<Block> {
  using Group = InputsOf<Block>;
  static constexpr int kRows = kRegisters / 4;

  template <int Rows>
  NOINLINE static void multiply_rows(const Group* x, int64_t blocks, Panel panel, Prefetcher& shared, float* sums) {
    Prefetcher prefetcher = shared;
    const uintptr_t bytes_per_group = prefetcher.step_of(Block::kInputs / kGroup);
    for (int64_t index = 0; index < blocks; index++, x += Rows) {
      const Block block(panel, blocks, index);
      BlockDots<Rows> dots;
      for (int first = 0; first < x->octets; first += kOctetsInGroup) {
        prefetcher.advance<Rows>(bytes_per_group);
        UNROLLED_FOR (int within = 0; within < kOctetsInGroup; within++) dots.add_octet(x, block, first + within);
      }
      dots.add_to(sums, x, block);
    }
    shared = prefetcher;
  }

  static void multiply(const Group* x, int rows, int64_t blocks, Panel panel, Prefetcher& prefetcher, float* sums) {
    std::fill_n(sums, rows * kPanel, 0.f);
    with_rows<kRows>(rows, [&](auto n) { multiply_rows<decltype(n)::value>(x, blocks, panel, prefetcher, sums); });
  }

  NOINLINE static void multiply_streams(const Group* x, int64_t blocks, const StreamPanels& panels, StreamSums& sums) {
    for (int64_t index = 0; index < blocks; index++, x++) {
      BlockDots<1> dots[kStreams];
      for (int octet = 0, octets = x->octets; octet < octets; octet++) {
        UNROLLED_FOR (int stream = 0; stream < kStreams; stream++) {
          fetch_ahead<Block::kBytesInOctet>(panels[stream], index * kOctetsIn<Block> + octet);
          dots[stream].add_octet(x, Block(panels[stream], blocks, index), octet);
        }
      }
      UNROLLED_FOR (int stream = 0; stream < kStreams; stream++)
        dots[stream].add_to(sums[stream], x, Block(panels[stream], blocks, index));
    }
  }
};

// How a ManyRowsKernel makes a block's sums. It sees each octet of the weights before any row does.
template <class Block>
struct PlainSums {
  using Group = InputsOf<Block>;

  INLINE void see(const WeightPair* /*octet*/) {}

  template <int Rows>
  INLINE BlockDots<Rows> start(const Group*) const {
    return {};
  }

  template <int Rows>
  static INLINE void add_two_pairs(BlockDots<Rows>& dots, const WeightPair* weights, const Group* x, int64_t first) {
    UNROLLED_FOR (int pair = 0; pair < 2; pair++) {
      const Ints sides[2] = {in_register(weights[first + pair][0]), in_register(weights[first + pair][1])};
      UNROLLED_FOR (int row = 0; row < Rows; row++) {
        const Ints inputs = splat(x[row].pairs[first + pair]);
        UNROLLED_FOR (int side = 0; side < 2; side++)
          dots.of[row][side] = add_dot_i16(dots.of[row][side], sides[side], inputs);
      }
    }
  }
};

// More rows share one unpacking of each block.
template <class Block, template <class> class Sums>
struct ManyRowsKernel : BlockKernel<Block> {
  using Group = typename Sums<Block>::Group;
  static constexpr int kRows = 22 * kTileRows, kBytesAtOnce = kOctetsIn<Block> * Block::kBytesInOctet;
  // The prefetcher advances before each run of so many octets. An AVX-512 core would stall on a whole block's share.
  static constexpr int kOctetsInRun = kPrefetchesInBursts ? kOctetsInGroup : kOctetsIn<Block>;

  struct Unpacked {
    WeightPair pairs[Block::kInputs / 2];
    Sums<Block> sums;
  };

  template <class Body>
  static INLINE void each_run(int octets, Prefetcher& prefetcher, uintptr_t bytes_per_run, Body body) {
    for (int first = 0; first < octets; first += kOctetsInRun) {
      prefetcher.advance(bytes_per_run);
      body(first, std::min(first + kOctetsInRun, octets));
    }
  }

  static INLINE void unpack(const Block& block, int octets, Prefetcher& prefetcher, uintptr_t bytes_per_run,
                            Unpacked& to) {
    Sums<Block> sums;
    each_run(octets, prefetcher, bytes_per_run, [&](int first, int end) INLINE_LAMBDA {
      for (int octet = first; octet < end; octet++) {
        WeightPair* pairs = to.pairs + octet * kPairsInOctet;
        block.unpack(octet, [&](int pair, int side, Ints weights) { pairs[pair][side] = weights; });
        sums.see(pairs);
      }
    });
    to.sums = sums;
  }

  template <int Rows>
  NOINLINE static void add_rows(const Block& block, const Unpacked& weights, const Group* x, Prefetcher& shared,
                                uintptr_t bytes_per_run, float* sums) {
    constexpr int kBytesAhead = divide_up(Rows * sizeof(Group), Block::kInputs / 4);  // of the next rows, in each step
    const char* next_rows = reinterpret_cast<const char*>(x + Rows);
    BlockDots<Rows> dots = weights.sums.template start<Rows>(x);
    Prefetcher prefetcher = shared;
    each_run(x->octets, prefetcher, bytes_per_run, [&](int64_t first, int64_t end) INLINE_LAMBDA {
      NEVER_UNROLLED_FOR (int64_t pair = first * kPairsInOctet; pair < end * kPairsInOctet; pair += 2) {
        UNROLLED_FOR (int at = 0; at < kBytesAhead; at += kCacheLine) __builtin_prefetch(next_rows + at);
        next_rows += kBytesAhead;
        Sums<Block>::add_two_pairs(dots, weights.pairs, x, pair);
      }
    });
    shared = prefetcher;
    dots.add_to(sums, x, block);
  }

  NOINLINE static void multiply(const Group* x, int rows, int64_t blocks, Panel panel, Prefetcher& prefetcher,
                                float* sums) {
    std::fill_n(sums, rows * kPanel, 0.f);
    const int tiles = divide_up(rows, kTileRows), tile_rows = divide_up(rows, tiles);
    const uintptr_t bytes_per_run = prefetcher.step_of((tiles + 1) * kOctetsIn<Block> / kOctetsInRun);
    for (int64_t index = 0; index < blocks; index++, x += rows) {
      const Block block(panel, blocks, index);
      Unpacked weights;
      unpack(block, x->octets, prefetcher, bytes_per_run, weights);
      for (int row = 0; row < rows; row += tile_rows) {
        with_rows(std::min(tile_rows, rows - row), [&](auto count) {
          add_rows<decltype(count)::value>(block, weights, x + row, prefetcher, bytes_per_run, sums + row * kPanel);
        });
      }
    }
  }
};

}  // namespace pallasite
