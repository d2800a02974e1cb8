// What the two ways of multiplying by cached latents have in common: latent_floats.h and latent_fixed_point.h.
//
// Each has the same three steps, in which a vector's lanes hold queries:
//   lay_out puts a tile's queries in `columns`, which has room for [width, kPanel] floats.
//   multiply_keys gives the products of those with a span's keys, as [position, kPanel].
//   multiply_values gives the sums of its latents by such weights, which already include any scales of the latents.
#pragma once

#include "cache.h"
#include "latent.h"

namespace pallasite {

constexpr int kLatentSpan = 128;

// Up to kPanel queries of one sequence. Query i is head i % heads of token i / heads.
struct LatentTile {
  const int32_t* pages;
  int64_t first_query;
  int count;
  int end;                // of the positions that any of its queries sees
  int64_t first_partial;  // where its spans' results go, when they are computed apart

  int spans() const { return divide_up(end, kLatentSpan); }
  float* query(const AbsorbedQueries& queries, int lane) const {
    return queries.data + (first_query + lane) * queries.width;
  }

  // Calls body(rows, first_lane) for even parts of its queries, each few enough for the registers.
  template <class Body>
  INLINE void in_parts(Body body) const {
    const int part_size = divide_up(count, divide_up(count, kTileRows));
    for (int first = 0; first < count; first += part_size)
      with_rows(std::min(part_size, count - first), [&](auto rows) { body(rows, first); });
  }
};

// The part of a span that a tile sees.
template <class Element>
struct LatentSpan {
  const LatentTile& tile;
  const int start, end;

  LatentSpan(const LatentTile& tile, int index)
      : tile(tile), start(index * kLatentSpan), end(std::min(start + kLatentSpan, tile.end)) {}

  const Element* codes(const CachedRows& rows, int position) const {
    return static_cast<const Element*>(rows.codes) + slot(position) * rows.width;
  }
  const float& scale(const CachedRows& rows, int position) const { return rows.scales[slot(position)]; }

  // The row to fetch while one is read: pages lie anywhere, so the processor cannot guess it.
  const Element* codes_ahead(const CachedRows& rows, int position, int lead) const {
    return codes(rows, std::min(position + lead, tile.end - 1));
  }

 private:
  int64_t slot(int position) const {
    return int64_t(tile.pages[position / kPageSize]) * kPageSize + position % kPageSize;
  }
};

}  // namespace pallasite
