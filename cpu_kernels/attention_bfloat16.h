// Attention's products over a bfloat16 cache: pairs on AVX-512, or tiles on AMX. Pages are laid out as both read them:
// keys as [head_size / 2, kPageSize, 2], and values as [kPageSize / 2, head_size, 2].
#pragma once

#include "attention_context.h"
#include "bfloat16.h"

#if defined(PALLASITE_AMX)
#include "tiles.h"
#endif

namespace pallasite {

// Queries and softmax weights are rounded to bfloat16 too. Whole pages are multiplied, so the values of a page that
// are not yet written must be finite: see `write_cache`.
template <>
class PagedContext<Bfloat16> {
 public:
  PagedContext(const Attention& a, Span span, Span next) : PagedContext(a, span, span, next) {}
  // For a span that another tile has just read.
  PagedContext(const Attention& a, Span span) : PagedContext(a, span, Span{}, Span{}) {}

  NOINLINE void multiply_keys(int rows, Span span, const float* queries, float* scores) {
    for (int64_t step = 0; step < a_.head_size / kStep; step++) {
      for (int row = 0; row < rows; row++) {
        const float* query = queries + row * kQueryStride + step * kStep;
        rounded_[step][row] = to_bfloat16(load(query), load(query + kLanes));
      }
    }
    const int first = first_position(span);
    multiply_key_pages(rows, first, pages_in(span), scores + first - span.start());
    own_values_.finish();
  }

  NOINLINE void multiply_values(int rows, Span span, const float* weights, Partials out) {
    const int first = first_position(span), pages = pages_in(span);
    const Bfloat16* values[kSpan / kPageSize];
    for (int page = 0; page < pages; page++) {
      const int position = first + page * kPageSize;
      values[page] = head_.values(position);
      // Weights were written only for the vectors of positions that the tile sees.
      const bool has_left = position + kLanes > span.from(), has_right = position + kLanes < span.to();
      for (int row = 0; row < rows; row++) {
        const float* own = weights + row * kScoreStride + position - span.start();
        rounded_[page][row] = to_bfloat16(has_left ? load(own) : Floats{}, has_right ? load(own + kLanes) : Floats{});
      }
    }
    multiply_value_pages(rows, values, pages, out);
    next_keys_.finish();
  }

 private:
  static constexpr int kStep = sizeof(Ints) / sizeof(Bfloat16);  // inputs that are added up at a time
  static constexpr int kStepBytes = kStep * kPanel * sizeof(Bfloat16);
  static_assert(kStep == kPageSize && kPanel == kPageSize);

  PagedContext(const Attention& a, Span span, Span fetched, Span next)
      : a_(a),
        head_{a, span.tile->pages, span.tile->kv_head},
        own_values_(a, fetched, a.values, kPageSize * a.value_width * sizeof(Bfloat16)),
        next_keys_(a, next, a.keys, kPageSize * a.head_size * sizeof(Bfloat16)) {}

  static int first_position(Span span) { return span.from() / kPageSize * kPageSize; }
  static int pages_in(Span span) { return divide_up(span.to() - first_position(span), kPageSize); }

#if defined(PALLASITE_AMX)

  INLINE void multiply_key_pages(int rows, int first, int pages, float* scores) {
    const int64_t steps = a_.head_size / kStep;
    tiles::configure(rows);
    const auto add_page = [&](int page, auto half) {
      const Bfloat16* keys = head_.keys(first + page * kPageSize);
      for (int64_t step = 0; step < steps; step++, keys += kStep * kPageSize) {
        own_values_.advance(kStepBytes);
        tiles::load_weights(keys);
        tiles::add_products<tiles::Product::kBfloat16, half>(rounded_[step], sizeof(Ints));
      }
    };
    by_turns(pages, add_page, scores, kScoreStride);
  }

  // The tiles are still configured from the keys.
  INLINE void multiply_value_pages(int /*rows*/, const Bfloat16* const* values, int pages, Partials out) {
    const auto add_panel = [&](int panel, auto half) {
      for (int page = 0; page < pages; page++) {
        next_keys_.advance(kStepBytes);
        tiles::load_weights(values[page] + 2 * panel * kPanel, 2 * a_.value_width * sizeof(Bfloat16));
        tiles::add_products<tiles::Product::kBfloat16, half>(rounded_[page], sizeof(Ints));
      }
    };
    by_turns(a_.value_width / kPanel, add_panel, out.weighted(0), out.stride());
    tiles::release();
  }

  // Computes `count` panels of sums, each while the one before it is stored.
  template <class AddPanel>
  static INLINE void by_turns(int count, const AddPanel& add_panel, float* out, int64_t stride) {
    for (int pair = 0; pair <= count; pair += 2) {
      tiles::for_halves<2>([&](auto half) {
        const int panel = pair + half;
        if (panel < count) tiles::zero_sums<half>(), add_panel(panel, half);
        if (panel >= 1 && panel <= count)
          tiles::store_sums<1 - half>(out + (panel - 1) * kPanel, stride * sizeof(float));
      });
    }
  }

#else

  INLINE void multiply_key_pages(int rows, int first, int pages, float* scores) {
    with_rows(rows, [&](auto count) { multiply_key_rows<decltype(count)::value>(first, pages, scores); });
  }

  INLINE void multiply_value_pages(int rows, const Bfloat16* const* values, int pages, Partials out) {
    with_rows(rows, [&](auto count) { multiply_value_rows<decltype(count)::value>(values, pages, out); });
  }

  template <int Rows>
  NOINLINE void multiply_key_rows(int first, int pages, float* scores) {
    const int64_t steps = a_.head_size / kStep;
    for (int page = 0; page < pages; page++) {
      const Bfloat16* keys = head_.keys(first + page * kPageSize);
      Tile<Rows> tile;
      for (int64_t step = 0; step < steps; step++, keys += kStep * kPageSize) {
        own_values_.advance(kStepBytes);
        add_step(tile, rounded_[step], keys, 2 * kPageSize);
      }
      tile.store(scores + page * kPageSize, kScoreStride);
    }
  }

  template <int Rows>
  NOINLINE void multiply_value_rows(const Bfloat16* const* values, int pages, Partials out) {
    const int64_t width = a_.value_width;
    for (int64_t column = 0; column < width; column += kPanel) {
      Tile<Rows> tile;
      for (int page = 0; page < pages; page++) {
        next_keys_.advance(kStepBytes);
        add_step(tile, rounded_[page], values[page] + 2 * column, 2 * width);
      }
      tile.store(out.weighted(0) + column, out.stride());
    }
  }

  template <int Rows>
  static INLINE void add_step(Tile<Rows>& tile, const Ints* inputs, const Bfloat16* cached, int64_t pair_stride) {
    TWICE_UNROLLED_FOR (int pair = 0; pair < kStep / 2; pair++, cached += pair_stride)
      add_pairs(tile, inputs, pair, read<Ints>(cached), read<Ints>(cached + kStep));
  }

#endif

  const Attention& a_;
  const HeadPages<Bfloat16> head_;
  PageFetcher own_values_, next_keys_;
  Ints rounded_[kMaxHeadSize / kStep][kQueryRows<Bfloat16>];  // queries by step, and then weights by page
};

// Pages are multiplied as they are, so a prompt has nothing to widen.
template <>
class WidenedContext<Bfloat16> {
 public:
  static int64_t floats_needed(const Attention&) { return 0; }

  WidenedContext(const Attention& a, float*) : a_(a) {}
  void widen(Span) {}

  void multiply_keys(int rows, Span span, const float* queries, float* scores) const {
    PagedContext<Bfloat16>(a_, span).multiply_keys(rows, span, queries, scores);
  }
  void multiply_values(int rows, Span span, const float* weights, Partials out) const {
    PagedContext<Bfloat16>(a_, span).multiply_values(rows, span, weights, out);
  }

 private:
  const Attention& a_;
};

}  // namespace pallasite
