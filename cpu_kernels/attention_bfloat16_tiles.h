// Products with a span's bfloat16 pages, in tiles on AMX.
#pragma once

#include "attention_bfloat16_pages.h"
#include "attention_fetcher.h"
#include "tiles.h"

namespace pallasite {

// In one that `Fetches`, each product gets what the next one reads.
template <bool Fetches>
class PageProducts {
 public:
  PageProducts(const Attention& a, Span span, Span next)
      : a_(a),
        pages_(a, span),
        own_values_(a, Fetches ? span : Span{}, a.values, kPageSize * a.value_width * sizeof(Bfloat16)),
        next_keys_(a, next, a.keys, kPageSize * a.head_size * sizeof(Bfloat16)) {}

  INLINE void multiply_keys(int rows, const RoundedRows* queries, float* scores) {
    const int64_t steps = a_.head_size / kStep;
    tiles::configure(rows);
    const auto add_page = [&](int page, auto half) {
      const Bfloat16* keys = pages_.keys(page);
      for (int64_t step = 0; step < steps; step++, keys += kStep * kPageSize) {
        own_values_.advance(kStepBytes);
        tiles::load_weights(keys);
        tiles::add_products<tiles::Product::kBfloat16, half>(queries[step], sizeof(Ints));
      }
    };
    by_turns(pages_.count, add_page, scores, kScoreStride);
    own_values_.finish();
  }

  // The tiles are still configured from the keys.
  INLINE void multiply_values(int /*rows*/, const RoundedRows* weights, Partials out) {
    const Bfloat16* values[kSpan / kPageSize];
    for (int page = 0; page < pages_.count; page++) values[page] = pages_.values(page);
    const auto add_panel = [&](int panel, auto half) {
      for (int page = 0; page < pages_.count; page++) {
        next_keys_.advance(kStepBytes);
        tiles::load_weights(values[page] + 2 * panel * kPanel, 2 * a_.value_width * sizeof(Bfloat16));
        tiles::add_products<tiles::Product::kBfloat16, half>(weights[page], sizeof(Ints));
      }
    };
    by_turns(a_.value_width / kPanel, add_panel, out.weighted(0), out.stride());
    tiles::release();
    next_keys_.finish();
  }

 private:
  static constexpr int kStepBytes = kStep * kPanel * sizeof(Bfloat16);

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
  const SpanPages pages_;
  PageFetcher own_values_, next_keys_;
};

}  // namespace pallasite
