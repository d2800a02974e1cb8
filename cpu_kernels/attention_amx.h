// Attention's products on AMX, over a bfloat16 cache whose pages are laid out as tiles read them:
// keys as [head_size / 2, kPageSize, 2], and values as [kPageSize / 2, head_size, 2].
#pragma once

#include "attention_context.h"
#include "bfloat16.h"
#include "tiles.h"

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
    const int64_t steps = a_.head_size / kStep;
    for (int64_t step = 0; step < steps; step++) {
      for (int row = 0; row < rows; row++) {
        const float* query = queries + row * kQueryStride + step * kStep;
        rounded_[step][row] = to_bfloat16(load(query), load(query + kLanes));
      }
    }
    tiles::configure(rows);
    const int first = first_position(span);
    const auto add_page = [&](int page, auto half) {
      const Bfloat16* keys = head_.keys(first + page * kPageSize);
      for (int64_t step = 0; step < steps; step++, keys += kStep * kPageSize) {
        own_values_.advance(kStep * kPageSize * sizeof(Bfloat16));
        tiles::load_weights(keys);
        tiles::add_products<tiles::Product::kBfloat16, half>(rounded_[step], sizeof(Ints));
      }
    };
    by_turns(pages_in(span), add_page, scores + first - span.start(), kScoreStride);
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
    const auto add_panel = [&](int panel, auto half) {
      for (int page = 0; page < pages; page++) {
        next_keys_.advance(kPanel * kPageSize * sizeof(Bfloat16));
        tiles::load_weights(values[page] + 2 * panel * kPanel, 2 * a_.value_width * sizeof(Bfloat16));
        tiles::add_products<tiles::Product::kBfloat16, half>(rounded_[page], sizeof(Ints));
      }
    };
    by_turns(a_.value_width / kPanel, add_panel, out.weighted(0), out.stride());
    tiles::release();
    next_keys_.finish();
  }

 private:
  static constexpr int kStep = sizeof(Ints) / sizeof(Bfloat16);  // elements that a product of tiles adds up
  static_assert(kStep == kPageSize && kPanel == kPageSize);

  PagedContext(const Attention& a, Span span, Span fetched, Span next)
      : a_(a),
        head_{a, span.tile->pages, span.tile->kv_head},
        own_values_(a, fetched, a.values, kPageSize * a.value_width * sizeof(Bfloat16)),
        next_keys_(a, next, a.keys, kPageSize * a.head_size * sizeof(Bfloat16)) {}

  static int first_position(Span span) { return span.from() / kPageSize * kPageSize; }
  static int pages_in(Span span) { return divide_up(span.to() - first_position(span), kPageSize); }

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

  const Attention& a_;
  const HeadPages<Bfloat16> head_;
  PageFetcher own_values_, next_keys_;
  Ints rounded_[kMaxHeadSize / kStep][tiles::kRows];  // queries by step, and then weights by page
};

// Tiles read pages as they are, so a prompt has nothing to widen.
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
