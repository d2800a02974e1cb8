// Attention's products over the pages of cache_fixed_point.h. Queries and softmax weights are rounded to 16-bit
// integers too, so every sum is exact.
#pragma once

#include "attention_context.h"
#include "cache_fixed_point.h"

namespace pallasite {

template <class Code>
class Queries<InSquares<Code>> {
 public:
  static constexpr int kStride = kMaxHeadSize / 2 + kLanes;

  int32_t pairs[kMostQueryRows<InSquares<Code>> * kStride];
  float steps[kMostQueryRows<InSquares<Code>>];

  void load(const Attention& a, int64_t token, int64_t head, int row) {
    float query[kMaxHeadSize];
    copy_rotated(a, token, head, query);
    steps[row] = step_of_head(query, a.head_size);
    round_to_shorts(query, a.head_size, steps[row], pairs + row * kStride);
  }
  const Queries& rows() const { return *this; }
};

// Where one span's squares lie, and the steps of their positions.
// Its loops call `fetch` in step with their reading: `open` for each vector of positions, the products for each pair
// of a square's inputs.
template <class Code>
class SpanOfSquares {
 public:
  using Element = InSquares<Code>;

  template <class Fetch>
  NOINLINE void open(const Attention& a, Span span, Fetch fetch) {
    const HeadPages<Code> head{a, span.tile->pages, span.tile->kv_head};
    const int from = span.from(), to = span.to();
    squares_in_head_ = a.head_size / kPanel;
    for (int panel = first_panel(span); panel < end_panel(span); panel++) {
      const int first = span.start() + panel * kPanel;
      values_[panel] = head.values(first);
      keys_[panel] = static_cast<const Code*>(a.keys) + (values_[panel] - static_cast<const Code*>(a.values));
      UNROLLED_FOR (int side = 0; side < 2; side++) {
        const int position = first + side * kLanes;
        Floats key_steps, value_steps;
        fetch();
        if constexpr (sizeof(Code) == 1) {
          key_steps = load(a.key_scales + head.scale_slot(position));
          value_steps = load(a.value_scales + head.scale_slot(position));
        } else {
          const Ints bytes = step_bytes_of(keys_[panel] + place_in_square(0, side * kLanes));
          key_steps = StepByte::steps(bytes), value_steps = StepByte::steps(bytes >> 16);
        }
        // A stale NaN would survive a weight of zero.
        const Ints is_seen = (lane_ids() + position >= from) & (lane_ids() + position < to);
        key_steps_[panel][side] = key_steps;
        value_steps_[panel][side] = select(is_seen, value_steps, Floats{});
      }
    }
  }

  template <int Rows, class Fetch>
  NOINLINE void multiply_keys(Span span, const Queries<Element>& queries, int first_row, float* scores,
                              Fetch fetch) const {
    constexpr int kStride = Queries<Element>::kStride;
    for (int panel = first_panel(span), end = end_panel(span); panel < end; panel++) {
      Ints dots[Rows][2] = {};
      for (int64_t square = 0; square < squares_in_head_; square++) {
        const int32_t* inputs = queries.pairs + first_row * kStride + square * kPairsInSquare;
        add_square<kStride>(dots, inputs, keys_[panel] + square * kSquareSize, fetch);
      }
      UNROLLED_FOR (int row = 0; row < Rows; row++) {
        UNROLLED_FOR (int side = 0; side < 2; side++) {
          write(scores + (first_row + row) * kScoreStride + panel * kPanel + side * kLanes,
                to_floats(dots[row][side]) * key_steps_[panel][side] * queries.steps[first_row + row]);
        }
      }
    }
  }

  template <int Rows, class Fetch>
  NOINLINE void multiply_values(Span span, float* weights, int first_row, Partials out, Fetch fetch) const {
    constexpr int kStride = kSpan / 2 + kLanes;
    alignas(kCacheLine) int32_t pairs[Rows * kStride];
    float steps[Rows];
    for (int row = 0; row < Rows; row++) steps[row] = scale_weights(span, weights + (first_row + row) * kScoreStride);
    const int first = first_panel(span), end = end_panel(span);
    for (int row = 0; row < Rows; row++) {
      round_to_shorts(weights + (first_row + row) * kScoreStride + first * kPanel, (end - first) * kPanel, steps[row],
                      pairs + row * kStride + first * kPairsInSquare);
    }
    for (int64_t square = 0; square < squares_in_head_; square++) {
      Ints dots[Rows][2] = {};
      for (int panel = first; panel < end; panel++)
        add_square<kStride>(dots, pairs + panel * kPairsInSquare, values_[panel] + square * kSquareSize, fetch);
      UNROLLED_FOR (int row = 0; row < Rows; row++) {
        UNROLLED_FOR (int side = 0; side < 2; side++)
          write(out.weighted(first_row + row) + square * kPanel + side * kLanes,
                to_floats(dots[row][side]) * steps[row]);
      }
    }
  }

 private:
  static constexpr int kPanels = kSpan / kPanel, kPairsInSquare = kPanel / 2;

  static int first_panel(Span span) { return (span.from() - span.start()) / kPanel; }
  static int end_panel(Span span) { return divide_up(span.to() - span.start(), kPanel); }

  // Multiplies a row's weights by their values' steps, and returns the finest step for their own codes.
  INLINE float scale_weights(Span span, float* weights) const {
    const int first = first_panel(span), end = end_panel(span);
    // Weights were written only for the vectors of positions that the tile sees.
    if (span.from() % kPanel >= kLanes) write(weights + first * kPanel, Floats{});
    if ((span.to() - 1) % kPanel < kLanes) write(weights + end * kPanel - kLanes, Floats{});
    Floats totals[2] = {}, peaks[2] = {};
    for (int panel = first; panel < end; panel++) {
      UNROLLED_FOR (int side = 0; side < 2; side++) {
        float* own = weights + panel * kPanel + side * kLanes;
        const Floats scaled = load(own) * value_steps_[panel][side];
        write(own, scaled);
        totals[side] += scaled, peaks[side] = larger(peaks[side], scaled);
      }
    }
    const float total = sum_lanes(totals[0] + totals[1]), peak = largest_lane(larger(peaks[0], peaks[1]));
    return std::max({total * (1 / largest_total_of_weights(kSpan)), peak * (1 / kLargestShort), kFinestWeightStep});
  }

  template <int Stride, int Rows, class Fetch>
  static INLINE void add_square(Ints (&dots)[Rows][2], const int32_t* inputs, const Code* square, Fetch& fetch) {
    // AVX-512's larger squares are no faster unrolled whole, and take three times as long to compile.
    constexpr int kUnrolled = kLanes == 8 ? kPairsInSquare : 4;
    NEVER_UNROLLED_FOR (int first = 0; first < kPairsInSquare; first += kUnrolled) {
      UNROLLED_FOR (int pair = first; pair < first + kUnrolled; pair++) {
        fetch(pair);
        add_pair(dots, inputs + pair, Stride, square + place_in_square(2 * pair, 0));
      }
    }
  }

  int64_t squares_in_head_;
  const Code *keys_[kPanels], *values_[kPanels];
  Floats key_steps_[kPanels][2], value_steps_[kPanels][2];
};

template <class Code>
class PagedContext<InSquares<Code>> {
 public:
  using Element = InSquares<Code>;
  static constexpr int kMostRows = kMostQueryRows<Element>;

  PagedContext(const Attention& a, Span span, Span next)
      : own_values_(a, span, a.values, kPageSize * a.head_size * sizeof(Code)),
        next_keys_(a, next, a.keys, kPageSize * a.head_size * sizeof(Code)) {
    squares_.open(a, span, [&] { own_values_.advance(kBytesFetchedInOpening); });
  }

  template <int Rows>
  void multiply_keys(Span span, const Queries<Element>& queries, float* scores) {
    in_fetching_passes<Rows>(own_values_, [&](auto rows, int first_row, auto fetch) {
      squares_.template multiply_keys<decltype(rows)::value>(span, queries, first_row, scores, fetch);
    });
  }

  template <int Rows>
  void multiply_values(Span span, float* weights, Partials out) {
    in_fetching_passes<Rows>(next_keys_, [&](auto rows, int first_row, auto fetch) {
      squares_.template multiply_values<decltype(rows)::value>(span, weights, first_row, out, fetch);
    });
  }

 private:
  // Memory would otherwise idle while the steps are picked out of 16-bit keys.
  static constexpr int kBytesFetchedInOpening = sizeof(Code) == 2 ? 4 * kCacheLine : 0;

  // The passes share the fetching.
  template <int Rows, class Pass>
  static INLINE void in_fetching_passes(PageFetcher& fetcher, Pass pass) {
    in_passes<Rows>([&](auto rows, auto passes, int first_row) {
      constexpr int kPairsForFetch = passes * PageFetcher::kBytesAtOnce / (2 * kPanel * sizeof(Code));
      pass(rows, first_row, [&](int pair) INLINE_LAMBDA {
        if (pair % kPairsForFetch == 0) fetcher.advance(PageFetcher::kBytesAtOnce);
      });
    });
    fetcher.finish();
  }

  SpanOfSquares<Code> squares_;
  PageFetcher own_values_, next_keys_;
};

// Pages are multiplied as they are, so a prompt's tiles share only the steps.
template <class Code>
class WidenedContext<InSquares<Code>> {
 public:
  static constexpr int kMostRows = kTileRows;

  static int64_t floats_needed(const Attention&) { return 0; }

  WidenedContext(const Attention& a, float*) : a_(a) {}
  void widen(Span span) {
    squares_.open(a_, span, [] {});
  }

  template <int Rows>
  void multiply_keys(Span span, const Queries<InSquares<Code>>& queries, float* scores) const {
    squares_.template multiply_keys<Rows>(span, queries, 0, scores, [](int) {});
  }
  template <int Rows>
  void multiply_values(Span span, float* weights, Partials out) const {
    squares_.template multiply_values<Rows>(span, weights, 0, out, [](int) {});
  }

 private:
  const Attention& a_;
  SpanOfSquares<Code> squares_;
};

}  // namespace pallasite
