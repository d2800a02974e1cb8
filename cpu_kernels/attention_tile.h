// The arithmetic of paged attention: a few queries against one span of their context.
#pragma once

#include "cache.h"

namespace pallasite {

constexpr int kSpan = 256;
constexpr float kMasked = -1e30f;

template <class Element>
constexpr bool kInPairs = std::is_same_v<Element, Bfloat16>;
#if defined(PALLASITE_AMX)
template <class Element>
constexpr int kQueryRows = kInPairs<Element> ? 16 : kTileRows;
#else
template <class Element>
constexpr int kQueryRows = kTileRows;
#endif

// A sequence with so few queries for each KV head has one tile, and so reads its pages once. Where registers are short,
// that tile takes two passes.
template <class Element>
constexpr int kMostQueryRows = kInPairs<Element> ? kQueryRows<Element> : std::max(kTileRows, 12);

// A few queries that read one KV head of one sequence. Query i is head i % group of token i / group.
struct QueryTile {
  const int32_t* pages;
  int64_t kv_head, first_query;
  int rows;
  int oldest, end;        // the positions that any of its rows sees
  int64_t first_partial;  // where its spans' results go, when they are computed apart

  int first_span() const { return oldest / kSpan; }
  int spans() const { return (end - 1) / kSpan - first_span() + 1; }
};

struct Span {
  const QueryTile* tile;  // null for none
  int number;

  int start() const { return number * kSpan; }
  int from() const { return std::max(start(), tile->oldest); }  // the part that its tile sees
  int to() const { return std::min(start() + kSpan, tile->end); }
};

// A row's softmax over part of the context: [weighted values..., peak score, total weight].
struct Partials {
  float* data;
  int64_t value_width;

  int64_t stride() const { return value_width + kLanes; }
  float* weighted(int row) const { return data + row * stride(); }
  float& peak(int row) const { return weighted(row)[value_width]; }
  float& total(int row) const { return weighted(row)[value_width + 1]; }
  Partials from(int64_t row) const { return {data + row * stride(), value_width}; }
};

// Where one KV head of one sequence lies in the pool.
template <class Element>
struct HeadPages {
  const Attention& a;
  const int32_t* pages;
  int64_t kv_head;

  int64_t block(unsigned position) const { return pages[position / kPageSize] * a.kv_heads + kv_head; }
  int64_t scale_slot(unsigned position) const {
    return (pages[position / kPageSize] * a.scale_heads + kv_head) * kPageSize + position % kPageSize;
  }
  const Element* keys(unsigned position) const {
    return static_cast<const Element*>(a.keys) + block(position) * a.head_size * kPageSize + position % kPageSize;
  }
  const Element* values(unsigned position) const {
    return static_cast<const Element*>(a.values) + (block(position) * kPageSize + position % kPageSize) * a.value_width;
  }
};

// A tile's rotated queries, or its scores in one span. Rows lie off each other's cache sets.
constexpr int kQueryStride = kMaxHeadSize + kLanes, kScoreStride = kSpan + kLanes;

// A tile's queries, as the products with this kind of cache read them.
template <class Element>
class Queries {
 public:
  void load(const Attention& a, int64_t token, int64_t head, int row) {
    copy_rotated(a, token, head, rotated_ + row * kQueryStride);
  }
  const float* rows() const { return rotated_; }

 private:
  alignas(kCacheLine) float rotated_[kMostQueryRows<Element> * kQueryStride];
};

template <class Element>
class TileAttention {
 public:
  void begin(const Attention& a, const QueryTile& tile) {
    a_ = &a, tile_ = &tile;
    const int group = a.heads / a.kv_heads;
    for (int row = 0; row < tile.rows; row++) {
      tokens_[row] = (tile.first_query + row) / group;
      heads_[row] = tile.kv_head * group + (tile.first_query + row) % group;
    }
  }

  void load_queries() {
    for (int row = 0; row < tile_->rows; row++) queries_.load(*a_, tokens_[row], heads_[row], row);
  }

  // `context` multiplies by the span's keys and values, wherever it holds them.
  template <class Context>
  void attend_span(Span span, Context& context, Partials out) const {
    alignas(kCacheLine) float scores[kMostQueryRows<Element> * kScoreStride];
    if constexpr (kInPairs<Element>) {
      context.multiply_keys(tile_->rows, span, queries_.rows(), scores);
      weigh(span, scores, out);
      context.multiply_values(tile_->rows, span, scores, out);
    } else {
      with_rows<Context::kMostRows>(tile_->rows, [&](auto rows) {
        context.template multiply_keys<decltype(rows)::value>(span, queries_.rows(), scores);
      });
      weigh(span, scores, out);
      with_rows<Context::kMostRows>(
          tile_->rows, [&](auto rows) { context.template multiply_values<decltype(rows)::value>(span, scores, out); });
    }
  }

  void fold(Partials into, Partials span, bool first) const {
    const int rows = tile_->rows;
    if (first) {
      std::copy_n(span.data, rows * span.stride(), into.data);
      return;
    }

    // What each row's old sums and new ones count for. All rows share the exponentials.
    float shares[round_up(2 * kMostQueryRows<Element>, kLanes)] = {};
    for (int row = 0; row < rows; row++) {
      const float peak = std::max(into.peak(row), span.peak(row));
      shares[2 * row] = into.peak(row) - peak, shares[2 * row + 1] = span.peak(row) - peak;
    }
    for (int at = 0; at < 2 * rows; at += kLanes) write(shares + at, exp(load(shares + at)));

    for (int row = 0, width = a_->value_width; row < rows; row++) {
      if (into.peak(row) == kMasked) {
        std::copy_n(span.weighted(row), span.stride(), into.weighted(row));
      } else if (span.peak(row) != kMasked) {
        const float old_share = shares[2 * row], new_share = shares[2 * row + 1];
        float* sums = into.weighted(row);
        for (int at = 0; at < width; at += kLanes)
          write(sums + at, fma(load(span.weighted(row) + at), splat(new_share), load(sums + at) * old_share));
        into.total(row) = into.total(row) * old_share + span.total(row) * new_share;
        into.peak(row) = std::max(into.peak(row), span.peak(row));
      }
    }
  }

  void store(Partials result) const {
    for (int row = 0; row < tile_->rows; row++) {
      float* out = a_->out + (tokens_[row] * a_->heads + heads_[row]) * a_->head_size;
      float total = result.total(row);
      if (a_->sinks) total += exp(splat(a_->sinks[heads_[row]] - result.peak(row)))[0];
      for (int64_t at = 0; at < a_->head_size; at += kLanes) {
        store_first(out + at, load(result.weighted(row) + at) * (kCodeScale / total), a_->head_size - at);
      }
    }
  }

 private:
  static constexpr bool kScaled = sizeof(Element) == 1 && !kInSquares<Element>;  // those products do their own scaling
  static constexpr float kCodeScale = std::is_same_v<Element, Fp8> ? kFp8Scale : 1;

  // Turns products into softmax weights, which are exactly zero for the keys that a row does not see.
  NOINLINE void weigh(Span span, float* scores, Partials out) const {
    const int rows = tile_->rows;
    Floats by_lane[kMostQueryRows<Element>];  // combining lanes is a long chain, so the rows do it side by side
    for (int row = 0; row < rows; row++) by_lane[row] = score(span, row, scores + row * kScoreStride);
    for (int row = 0; row < rows; row++) out.peak(row) = largest_lane(by_lane[row]);
    for (int row = 0; row < rows; row++) by_lane[row] = weigh_row(span, out.peak(row), scores + row * kScoreStride);
    for (int row = 0; row < rows; row++) out.total(row) = sum_lanes(by_lane[row]);
  }

  // Scales, biases and masks a row's products in place, and returns the peak of each lane.
  INLINE Floats score(Span span, int row, float* products) const {
    const Attention& a = *a_;
    const HeadPages<Element> head{a, tile_->pages, tile_->kv_head};
    const int32_t own = a.positions[tokens_[row]], oldest = a.window ? own - a.window + 1 : 0;
    const int first = span.from() / kLanes * kLanes, end = span.to();
    const float scale = a.scale * kCodeScale, cap = a.soft_cap,
                slope = a.alibi_slopes ? a.alibi_slopes[heads_[row]] : 0;
    float* scores = products - span.start();
    Floats peaks = splat(kMasked);
    const auto each = [&](auto adjust) {
      TWICE_UNROLLED_FOR (int position = first; position < end; position += kLanes) {
        Floats score = load(scores + position) * scale;
        if constexpr (kScaled) score *= load(a.key_scales + head.scale_slot(position));
        score = adjust(score, lane_ids() + position);
        write(scores + position, score);
        peaks = larger(score, peaks);
      }
    };
    const bool sees_all = first >= oldest && round_up(end, kLanes) - 1 <= own;
    if (sees_all && !cap && !slope) {
      each([](Floats score, Ints) { return score; });
    } else {
      each([&](Floats score, Ints seen) {
        if (cap) score = cap * tanh(score / cap);
        if (slope) score = fma(to_floats(seen - own), splat(slope), score);
        return select((seen >= oldest) & (seen <= own), score, splat(2 * kMasked));
      });
    }
    return peaks;
  }

  // Replaces a row's scores by their weights, and returns the total of each lane.
  INLINE Floats weigh_row(Span span, float peak, float* row_scores) const {
    const HeadPages<Element> head{*a_, tile_->pages, tile_->kv_head};
    const int end = span.to();
    float* scores = row_scores - span.start();
    Floats totals{};
    int position = span.from() / kLanes * kLanes;
    const auto take = [&](auto count) {
      constexpr int kCount = decltype(count)::value;
      Floats weights[kCount];
      UNROLLED_FOR (int at = 0; at < kCount; at++) weights[at] = load(scores + position + at * kLanes) - peak;
      kInPairs<Element> || kInSquares<Element> ? exponentiate_roughly(weights) : exponentiate(weights);
      UNROLLED_FOR (Floats weight : weights) {
        totals += weight;
        if constexpr (kScaled) weight *= load(a_->value_scales + head.scale_slot(position));
        write(scores + position, weight);
        position += kLanes;
      }
    };
    while (position + 3 * kLanes < end) take(std::integral_constant<int, 4>{});
    while (position < end) take(std::integral_constant<int, 1>{});
    return totals;
  }

  const Attention* a_;
  const QueryTile* tile_;
  int64_t tokens_[kMostQueryRows<Element>], heads_[kMostQueryRows<Element>];
  Queries<Element> queries_;
};

}  // namespace pallasite
