// Attention's products over a bfloat16 cache: pairs on AVX-512, or tiles on AMX.
#pragma once

#include "attention_context.h"
#include "bfloat16.h"

#if defined(PALLASITE_AMX)
#include "attention_bfloat16_tiles.h"
#else
#include "attention_bfloat16_pairs.h"
#endif

namespace pallasite {

// Queries and softmax weights are rounded to bfloat16 too. Whole pages are multiplied, so the values of a page that
// are not yet written must be finite: see `write_cache`.
template <bool Fetches>
class RoundingContext {
 public:
  RoundingContext(const Attention& a, Span span, Span next = {}) : a_(a), products_(a, span, next) {}

  NOINLINE void multiply_keys(int rows, Span span, const float* queries, float* scores) {
    for (int64_t step = 0; step < a_.head_size / kStep; step++) {
      for (int row = 0; row < rows; row++) {
        const float* query = queries + row * kQueryStride + step * kStep;
        rounded_[step][row] = to_bfloat16(load(query), load(query + kLanes));
      }
    }
    products_.multiply_keys(rows, rounded_, scores + SpanPages(a_, span).first - span.start());
  }

  NOINLINE void multiply_values(int rows, Span span, const float* weights, Partials out) {
    const SpanPages pages(a_, span);
    for (int page = 0; page < pages.count; page++) {
      const int position = pages.first + page * kPageSize;
      // Weights were written only for the vectors of positions that the tile sees.
      const bool has_left = position + kLanes > span.from(), has_right = position + kLanes < span.to();
      for (int row = 0; row < rows; row++) {
        const float* own = weights + row * kScoreStride + position - span.start();
        rounded_[page][row] = to_bfloat16(has_left ? load(own) : Floats{}, has_right ? load(own + kLanes) : Floats{});
      }
    }
    products_.multiply_values(rows, rounded_, out);
  }

 private:
  const Attention& a_;
  PageProducts<Fetches> products_;
  RoundedRows rounded_[kMaxHeadSize / kStep];  // queries by step, and then weights by page
};

template <>
class PagedContext<Bfloat16> : public RoundingContext<true> {
  using RoundingContext::RoundingContext;
};

// Pages are multiplied as they are, so a prompt has nothing to widen. Its tiles find them in the caches.
template <>
class WidenedContext<Bfloat16> {
 public:
  static int64_t floats_needed(const Attention&) { return 0; }

  WidenedContext(const Attention& a, float*) : a_(a) {}
  void widen(Span) {}

  void multiply_keys(int rows, Span span, const float* queries, float* scores) const {
    RoundingContext<false>(a_, span).multiply_keys(rows, span, queries, scores);
  }
  void multiply_values(int rows, Span span, const float* weights, Partials out) const {
    RoundingContext<false>(a_, span).multiply_values(rows, span, weights, out);
  }

 private:
  const Attention& a_;
};

}  // namespace pallasite
