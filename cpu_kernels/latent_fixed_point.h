// The products of latent_span.h in 16-bit integers, for a cache of integers with a scale for each latent and each
// rotary key. Queries and softmax weights are rounded as in cache_fixed_point.h, so every sum is exact.
#pragma once

#include "cache_fixed_point.h"
#include "latent_span.h"
#include "threads.h"

namespace pallasite {

// Writes `width` codes, and returns their step. A latent is both a key and a value, so it keeps to the limits of both.
inline float round_cached_row(const float* x, int64_t size, int64_t width, int16_t* codes) {
  static thread_local Scratch<float> scratch;
  float* padded = scratch.take(width);
  std::fill(std::copy_n(x, size, padded), padded + width, 0.f);
  const float step = std::max(step_of_head(padded, width), largest_magnitude(padded, width) / kLargestValueCode);
  round_to_shorts(padded, width, step, codes);
  return step;
}

template <class Code>
class FixedPointLatents {
 public:
  using Span = LatentSpan<Code>;
  static constexpr bool kScaled = true;
  static constexpr float kCodeScale = 1;

  // The part of the queries that meets the latents comes first, and then the one that meets the rotary keys.
  static void lay_out(const LatentAttention& a, const AbsorbedQueries& queries, const LatentTile& tile,
                      float* columns) {
    if (tile.count < kPanel) std::fill_n(columns, queries.width * kPanel, 0.f);
    const int64_t rank = a.latents.width;
    for (int lane = 0; lane < tile.count; lane++) {
      lay_out_part(tile.query(queries, lane), rank, columns + lane);
      lay_out_part(tile.query(queries, lane) + rank, a.rotary_keys.width, columns + rank * kPanel + lane);
    }
  }

  static void multiply_keys(const LatentAttention& a, const Span& span, const float* columns, float* scores) {
    std::fill_n(scores, round_up(span.end - span.start, kKeyRows) * kPanel, 0.f);
    const auto add = span.tile.count > kLanes ? add_key_products<2> : add_key_products<1>;
    add(a.latents, span, columns, scores);
    add(a.rotary_keys, span, columns + a.latents.width * kPanel, scores);
  }

  static void multiply_values(const LatentAttention& a, const Span& span, const float* weights, float* out) {
    const int64_t width = a.latents.width;
    const int pairs = divide_up(span.end - span.start, 2);
    RoundedWeights rounded;
    for (int lane = 0; lane < span.tile.count; lane += kLanes) rounded.fill(weights, span.end - span.start, lane);
    for (int64_t column = 0; column < width; column += kPanel) {
      alignas(kCacheLine) int16_t values[kLatentSpan * kPanel];
      pair_up(a.latents, span, column, values);
      span.tile.in_parts([&](auto rows, int first) {
        multiply_value_rows<decltype(rows)::value>(rounded, first, values, pairs, out + column, width);
      });
    }
  }

 private:
  static constexpr int kKeyRows = kRegisters / 4;
  static_assert(kPageSize % kKeyRows == 0, "so that they lie together");

  // A part of the queries is a row of their steps, and then [width / 2, kPanel] pairs of codes.
  static void lay_out_part(const float* query, int64_t width, float* column) {
    const float step = column[0] = step_of_head(query, width);
    for (int64_t start = 0; start < width; start += kPanel) {
      int32_t pairs[kLanes];
      round_to_shorts(query + start, kPanel, step, pairs);
      UNROLLED_FOR (int pair = 0; pair < kLanes; pair++) write(column + (1 + start / 2 + pair) * kPanel, pairs[pair]);
    }
  }

  // The last rows may be stale ones past the span's end, whose scores nothing reads.
  template <int Sides>
  NOINLINE static void add_key_products(const CachedRows& rows, const Span& span, const float* columns, float* scores) {
    const int16_t* queries = reinterpret_cast<const int16_t*>(columns + kPanel);
    const int64_t pairs = rows.width / 2;
    for (int first = span.start; first < span.end; first += kKeyRows, scores += kKeyRows * kPanel) {
      const int32_t* keys = as_pairs(span.codes(rows, first), kKeyRows * rows.width);
      const Code* next = span.codes_ahead(rows, first, kKeyRows);
      Ints dots[kKeyRows][Sides] = {};
      NEVER_UNROLLED_FOR (int64_t pair = 0; pair < pairs; pair++) {
        prefetch(next + pair * 2 * kKeyRows);
        add_pair(dots, keys + pair, pairs, queries + 2 * pair * kPanel);
      }
      const float* steps = &span.scale(rows, first);
      UNROLLED_FOR (int row = 0; row < kKeyRows; row++) {
        UNROLLED_FOR (int side = 0; side < Sides; side++) {
          float* score = scores + row * kPanel + side * kLanes;
          write(score, fma(to_floats(dots[row][side]) * steps[row], load(columns + side * kLanes), load(score)));
        }
      }
    }
  }

  static const int32_t* as_pairs(const int16_t* codes, int64_t) { return reinterpret_cast<const int32_t*>(codes); }
  static const int32_t* as_pairs(const int8_t* codes, int64_t count) {
    static thread_local Scratch<int32_t> scratch;
    int32_t* pairs = scratch.take(count / 2);
    for (int64_t at = 0; at < count; at += kPanel) write(pairs + at / 2, load_shorts(codes + at));
    return pairs;
  }

  struct RoundedWeights {
    alignas(kCacheLine) int32_t pairs[kLatentSpan / 2][kPanel];  // of neighbouring positions
    float steps[kPanel];

    // For the vector of queries from `lane` on.
    INLINE void fill(const float* weights, int positions, int lane) {
      const auto weight = [&](int position) {
        return position < positions ? load(weights + position * kPanel + lane) : Floats{};
      };
      Floats total{}, peak{};
      for (int position = 0; position < positions; position++)
        total += weight(position), peak = larger(peak, weight(position));
      // The total comes last, since `larger` passes on a NaN only from its second argument.
      const Floats fitting = larger(peak * (1 / kLargestShort), total * (1 / largest_total_of_weights(kLatentSpan)));
      const Floats step = larger(splat(kFinestWeightStep), fitting), inverse = 1 / step;
      write(steps + lane, step);
      const auto code = [&](int position) { return round_to_ints(weight(position) * inverse); };
      for (int position = 0; position < positions; position += 2)
        write(pairs[position / 2] + lane, code(position) | code(position + 1) << 16);
    }
  };

  // A panel of the latents, as pairs of neighbouring positions. A last pair may hold stale codes, which weigh nothing.
  static INLINE void pair_up(const CachedRows& latents, const Span& span, int64_t column, int16_t* values) {
    for (int position = span.start; position < span.end;) {
      const int page_end = std::min(position + kPageSize, span.end);
      const Code* row = span.codes(latents, position) + column;
      for (; position < page_end; position += 2, row += 2 * latents.width, values += 2 * kPanel) {
        const Ints first = load_shorts(row), second = load_shorts(row + latents.width);
        UNROLLED_FOR (int side = 0; side < 2; side++) write(values + side * kPanel, join_shorts(first, second, side));
      }
    }
  }

  template <int Rows>
  NOINLINE static void multiply_value_rows(const RoundedWeights& weights, int first, const int16_t* values, int pairs,
                                           float* out, int64_t width) {
    Ints dots[Rows][2] = {};
    NEVER_UNROLLED_FOR (int pair = 0; pair < pairs; pair++)
      add_pair(dots, weights.pairs[pair] + first, 1, values + 2 * pair * kPanel);
    UNROLLED_FOR (int row = 0; row < Rows; row++) {
      UNROLLED_FOR (int side = 0; side < 2; side++) {
        const Floats sums = to_floats(interleave_quads(dots[row][0], dots[row][1], side));
        write(out + (first + row) * width + side * kLanes, sums * weights.steps[first + row]);
      }
    }
  }
};

}  // namespace pallasite
