// Products with a span's bfloat16 pages, in pairs on AVX-512.
#pragma once

#include "attention_bfloat16_pages.h"
#include "bfloat16.h"

namespace pallasite {

// One that `Fetches` gets the next page while it reads a page. Zen 5 is slower if it runs further ahead.
template <bool Fetches>
class PageProducts {
 public:
  PageProducts(const Attention& a, Span span, Span next)
      : pages_(a, span), width_(a.head_size), next_keys_(next.tile ? SpanPages(a, next).keys(0) : nullptr) {}

  void multiply_keys(int rows, const RoundedRows* queries, float* scores) const {
    with_rows(rows, [&](auto count) { multiply_key_rows<decltype(count)::value>(queries, scores); });
  }

  void multiply_values(int rows, const RoundedRows* weights, Partials out) const {
    with_rows(rows, [&](auto count) { multiply_value_rows<decltype(count)::value>(weights, out); });
  }

 private:
  template <int Rows>
  NOINLINE void multiply_key_rows(const RoundedRows* queries, float* scores) const {
    for (int page = 0; page < pages_.count; page++) {
      const Bfloat16* keys = pages_.keys(page);
      const Bfloat16* next = page + 1 < pages_.count ? pages_.keys(page + 1) : pages_.values(0);
      Tile<Rows> tile;
      for (int64_t at = 0; at < width_; at += kStep)
        add_step(tile, queries[at / kStep], keys + at * kPageSize, 2 * kPageSize, next + at * kPageSize);
      tile.store(scores + page * kPageSize, kScoreStride);
    }
  }

  // To fetch, it finishes each page before the next, and the sums wait in `out`. Otherwise they stay in registers.
  template <int Rows>
  NOINLINE void multiply_value_rows(const RoundedRows* weights, Partials out) const {
    const Bfloat16* values[kSpan / kPageSize + 1];
    for (int page = 0; page < pages_.count; page++) values[page] = pages_.values(page);
    values[pages_.count] = next_keys_ ? next_keys_ : values[pages_.count - 1];
    const int pages_at_once = Fetches ? 1 : pages_.count;
    for (int first = 0; first < pages_.count; first += pages_at_once) {
      for (int64_t column = 0; column < width_; column += kPanel) {
        Tile<Rows> tile;
        if (first > 0) tile.load(out.weighted(0) + column, out.stride());
        for (int page = first; page < first + pages_at_once; page++)
          add_step(tile, weights[page], values[page] + 2 * column, 2 * width_, values[page + 1] + column * kPageSize);
        tile.store(out.weighted(0) + column, out.stride());
      }
    }
  }

  // It fetches as many bytes as it reads.
  template <int Rows>
  static INLINE void add_step(Tile<Rows>& tile, const Ints* inputs, const Bfloat16* cached, int64_t pair_stride,
                              const Bfloat16* fetched) {
    TWICE_UNROLLED_FOR (int pair = 0; pair < kStep / 2; pair++, cached += pair_stride, fetched += 2 * kStep) {
      if constexpr (Fetches) {
        UNROLLED_FOR (int side = 0; side < 2; side++) __builtin_prefetch(fetched + side * kStep, 0, kReadOnce);
      }
      add_pairs(tile, inputs, pair, read<Ints>(cached), read<Ints>(cached + kStep));
    }
  }

  const SpanPages pages_;
  const int64_t width_;  // of keys and of values
  const Bfloat16* const next_keys_;
};

}  // namespace pallasite
