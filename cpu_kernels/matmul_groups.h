// Kernels for float weights, which take a panel a group at a time: as it is stored, or unpacked to pairs of bfloat16.
//   An unpacker is made of a panel and its count of groups, and next(words) writes the words of one group.
#pragma once

#include <utility>

#include "bfloat16_matrix.h"
#include "compact.h"
#include "matmul_streams.h"

namespace pallasite {

struct CompactUnpacker : compact::Expander {
  INLINE CompactUnpacker(const Panel& panel, int64_t groups) : Expander(panel.codes, panel.end, groups) {}
};

template <class Word, int WordsInGroup>
class StoredGroups {
 public:
  INLINE StoredGroups(const Panel& panel, int64_t) : words_(reinterpret_cast<const Word*>(panel.codes)) {}
  INLINE const Word* next() { return std::exchange(words_, words_ + WordsInGroup); }
  static INLINE const Word* at(const Panel& panel, int64_t group) {
    return reinterpret_cast<const Word*>(panel.codes) + group * WordsInGroup;
  }

 private:
  const Word* words_;
};
using StoredPairs = StoredGroups<Ints, kGroup>;

// Unpacks a group ahead, because a load has to wait for stores that are still under way.
template <class Unpacker>
class UnpackedGroups {
 public:
  INLINE UnpackedGroups(const Panel& panel, int64_t groups) : unpacker_(panel, groups), groups_(groups) {
    unpacker_.next(ring_[0]);
  }
  INLINE const Ints* next() {
    if (++taken_ < groups_) unpacker_.next(ring_[taken_ % 2]);
    return ring_[(taken_ - 1) % 2];
  }

 private:
  Unpacker unpacker_;
  uint64_t groups_, taken_ = 0;
  Ints ring_[2][kGroup];
};

// A panel is unpacked once, for all the tiles of a kernel that reads stored groups.
template <class Kernel, class Unpacker>
struct OnUnpackedPanels : Kernel {
  static constexpr bool kUnpacks = true;

  NOINLINE static Panel open(Panel panel, int64_t groups, int tile_rows, Prefetcher& prefetcher) {
    Ints* words = unpacking_room<Ints>(groups * kGroup);
    Unpacker unpacker(panel, groups);
    for (int64_t group = 0; group < groups; group++) {
      prefetcher.advance();
      unpacker.next(words + group * kGroup);
    }
    panel.codes = reinterpret_cast<const char*>(words);
    return Kernel::open(panel, groups, tile_rows, prefetcher);
  }
};

template <class Products, int Rows>
NOINLINE void add_group_to_sums(const typename Products::Group* x, const void* words, float* sums) {
  Tile<Rows> tile;
  tile.load(sums, kPanel);
  Products::add(tile, x, words);
  tile.store(sums, kPanel);
}

// For a decoding step's rows, on vectors. It goes through a panel once, so that memory is read at an even pace, and
// the sums wait in the cache. `Products` has the Group of inputs, and adds one group's products to a tile.
template <class Products, class Groups>
struct OnePassKernel : PanelKernel {
  using Group = typename Products::Group;
  static constexpr int kRows = 16;

  NOINLINE static void multiply(const Group* x, int rows, int64_t groups, Panel panel, Prefetcher& shared,
                                float* sums) {
    std::fill_n(sums, rows * kPanel, 0.f);
    const int tiles = divide_up(rows, kTileRows), tile_rows = divide_up(rows, tiles);
    Prefetcher prefetcher = shared;
    const uintptr_t bytes_per_tile = prefetcher.step_of(tiles);
    Groups weights(panel, groups);
    for (int64_t group = 0; group < groups; group++, x += rows) {
      const void* words = weights.next();
      for (int row = 0; row < rows; row += tile_rows) {
        prefetcher.advance(bytes_per_tile);
        with_rows(std::min(tile_rows, rows - row), [&](auto count) {
          add_group_to_sums<Products, decltype(count)::value>(x + row, words, sums + row * kPanel);
        });
      }
    }
    shared = prefetcher;
  }
};

// One tile's sums stay in registers through the whole panel.
template <class Products, class Groups>
struct TileKernel : PanelKernel {
  using Group = typename Products::Group;
  static constexpr int kRows = kTileRows;

  template <int Rows>
  NOINLINE static void multiply_rows(const Group* x, int64_t groups, const Panel& panel, Prefetcher& shared,
                                     float* sums) {
    Tile<Rows> tile;
    Prefetcher prefetcher = shared;
    Groups weights(panel, groups);
    for (int64_t group = 0; group < groups; group++, x += Rows) {
      prefetcher.advance<Rows>();
      Products::add(tile, x, weights.next());
    }
    shared = prefetcher;
    tile.store(sums, kPanel);
  }

  static void multiply(const Group* x, int rows, int64_t groups, Panel panel, Prefetcher& prefetcher, float* sums) {
    with_rows(rows, [&](auto count) { multiply_rows<decltype(count)::value>(x, groups, panel, prefetcher, sums); });
  }
};

// A TileKernel of stored groups, which one row reads in streams.
template <class Products, class Groups>
struct StreamedTileKernel : TileKernel<Products, Groups> {
  NOINLINE static void multiply_streams(const typename Products::Group* x, int64_t groups, const StreamPanels& panels,
                                        StreamSums& sums) {
    Tile<1> tiles[kStreams];
    for (int64_t group = 0; group < groups; group++, x++) {
      UNROLLED_FOR (int stream = 0; stream < kStreams; stream++)
        Products::add(tiles[stream], x, Groups::at(panels[stream], group));
    }
    UNROLLED_FOR (int stream = 0; stream < kStreams; stream++) tiles[stream].store(sums[stream], kPanel);
  }
};

// The same for weights with a float32 scale for every few groups, whose sums then leave the registers to be scaled.
template <class Products, class Groups>
struct ScaledTileKernel : PanelKernel {
  using Group = typename Products::Group;
  static constexpr int kRows = kTileRows;

  template <int Rows>
  NOINLINE static void multiply_rows(const Group* x, int64_t groups, const Panel& panel, Prefetcher& shared,
                                     float* sums) {
    const int64_t groups_per_scale = panel.scheme->group_size / kGroup;
    const float* scales = reinterpret_cast<const float*>(panel.scales);
    Prefetcher prefetcher = shared;
    Groups weights(panel, groups);
    for (int64_t left = groups; left > 0; left -= groups_per_scale, scales += kPanel) {
      Tile<Rows> tile;
      for (const Group* end = x + std::min(left, groups_per_scale) * Rows; x < end; x += Rows) {
        prefetcher.advance<Rows>();
        Products::add(tile, x, weights.next());
      }
      UNROLLED_FOR (int row = 0; row < Rows; row++) {
        UNROLLED_FOR (int side = 0; side < 2; side++) {
          float* sum = sums + row * kPanel + side * kLanes;
          write(sum, fma(tile.sums[row][side], load(scales + side * kLanes), load(sum)));
        }
      }
    }
    shared = prefetcher;
  }

  static void multiply(const Group* x, int rows, int64_t groups, Panel panel, Prefetcher& prefetcher, float* sums) {
    std::fill_n(sums, rows * kPanel, 0.f);
    with_rows(rows, [&](auto count) { multiply_rows<decltype(count)::value>(x, groups, panel, prefetcher, sums); });
  }
};

template <class Products, class Groups>
Matmul stored_matmul(int64_t rows) {
  using OnePass = OnePassKernel<Products, Groups>;
  if (rows > kTileRows && rows <= OnePass::kRows) return matmul_with<OnePass>;
  return streamed_matmul_with<StreamedTileKernel<Products, Groups>>;
}

template <class Products, class Unpacker>
Matmul unpacking_matmul(int64_t rows) {
  using OnePass = OnePassKernel<Products, UnpackedGroups<Unpacker>>;
  if (rows <= kTileRows) return matmul_with<TileKernel<Products, UnpackedGroups<Unpacker>>>;
  if (rows <= OnePass::kRows) return matmul_with<OnePass>;
  return matmul_with<OnUnpackedPanels<TileKernel<Products, StoredPairs>, Unpacker>>;
}

template <class Products>
Matmul for_bfloat16_weights(const PackedMatrix& weights, int64_t rows) {
  if constexpr (kHasCompactLayout) {
    if (weights.directory().layout == Bfloat16Layout::kCompact)
      return unpacking_matmul<Products, CompactUnpacker>(rows);
  }
  return stored_matmul<Products, StoredPairs>(rows);
}

}  // namespace pallasite
