// The products of latent_span.h in floats, for a cache of any type.
#pragma once

#include "latent_span.h"
#include "threads.h"

namespace pallasite {

template <class Element>
class FloatLatents {
 public:
  using Span = LatentSpan<Element>;
  static constexpr bool kScaled = sizeof(Element) == 1;
  static constexpr float kCodeScale = std::is_same_v<Element, Fp8> ? kFp8Scale : 1;

  static void lay_out(const LatentAttention&, const AbsorbedQueries& queries, const LatentTile& tile, float* columns) {
    if (tile.count < kPanel) std::fill_n(columns, queries.width * kPanel, 0.f);
    for (int64_t start = 0; start < queries.width; start += kPanel) {
      for (int lane = 0; lane < tile.count; lane++) {
        const float* from = tile.query(queries, lane);
        for (int64_t at = start; at < start + kPanel; at++) columns[at * kPanel + lane] = from[at];
      }
    }
  }

  static void multiply_keys(const LatentAttention& a, const Span& span, const float* columns, float* scores) {
    static thread_local Scratch<float> scratch;
    const int64_t width = a.latents.width + a.rotary_keys.width;
    float* keys = scratch.take(kTileRows * width);
    const auto multiply = span.tile.count > kLanes ? multiply_key_rows<2> : multiply_key_rows<1>;
    for (int first = span.start; first < span.end; first += kTileRows) {
      for (int row = 0; row < kTileRows && first + row < span.end; row++) {
        decode(span, a.latents, first + row, keys + row * width);
        decode(span, a.rotary_keys, first + row, keys + row * width + a.latents.width);
      }
      multiply(keys, columns, width, scores + (first - span.start) * kPanel);
    }
  }

  static void multiply_values(const LatentAttention& a, const Span& span, const float* weights, float* out) {
    span.tile.in_parts([&](auto rows, int first) {
      multiply_value_rows<decltype(rows)::value>(a.latents, span, weights + first, out + first * a.latents.width);
    });
  }

 private:
  static void decode(const Span& span, const CachedRows& rows, int position, float* to) {
    const Element *from = span.codes(rows, position), *next = span.codes_ahead(rows, position, kTileRows);
    const float scale = kScaled ? span.scale(rows, position) * kCodeScale : 1;
    for (int64_t at = 0; at < rows.width; at += kPanel) {
      prefetch(next + at);
      write(to + at, load(from + at) * scale);
      write(to + at + kLanes, load(from + at + kLanes) * scale);
    }
  }

  // The products of kTileRows keys with the queries in `Vectors` vectors.
  template <int Vectors>
  NOINLINE static void multiply_key_rows(const float* keys, const float* columns, int64_t width, float* scores) {
    Floats sums[kTileRows][Vectors] = {};
    for (int64_t at = 0; at < width; at++, columns += kPanel, keys++) {
      Floats queries[Vectors];
      UNROLLED_FOR (int side = 0; side < Vectors; side++) queries[side] = load(columns + side * kLanes);
      UNROLLED_FOR (int row = 0; row < kTileRows; row++) {
        const Floats key = splat(keys[row * width]);
        UNROLLED_FOR (int side = 0; side < Vectors; side++) sums[row][side] = fma(key, queries[side], sums[row][side]);
      }
    }
    UNROLLED_FOR (int row = 0; row < kTileRows; row++) {
      UNROLLED_FOR (int side = 0; side < Vectors; side++) write(scores + row * kPanel + side * kLanes, sums[row][side]);
    }
  }

  // Reads only positions that this sequence has written: a stale NaN would survive a zero weight.
  template <int Rows>
  NOINLINE static void multiply_value_rows(const CachedRows& latents, const Span& span, const float* first_weights,
                                           float* out) {
    const int64_t width = latents.width;
    for (int64_t column = 0; column < width; column += kPanel) {
      Tile<Rows> tile;
      const float* weights = first_weights;
      for (int position = span.start; position < span.end;) {
        const int page_end = std::min(position + kPageSize, span.end);
        const Element* row = span.codes(latents, position) + column;
        for (; position < page_end; position++, row += width, weights += kPanel) {
          tile.add(weights, 1, load(row), load(row + kLanes));
        }
      }
      tile.store(out + column, width);
    }
  }
};

}  // namespace pallasite
