// The two ways to multiply by a span's keys and values on vectors. Both add each sum's products in the same order.
#pragma once

#include "attention_fetcher.h"
#include "attention_tile.h"

namespace pallasite {

// Calls pass(rows, passes, first_row) once, or twice for more rows than the registers hold. The first two are
// constants.
template <int Rows, class Pass>
INLINE void in_passes(Pass pass) {
  constexpr int kFirst = Rows <= kTileRows ? Rows : divide_up(Rows, 2);
  constexpr std::integral_constant<int, (kFirst < Rows ? 2 : 1)> passes;
  pass(std::integral_constant<int, kFirst>{}, passes, 0);
  if constexpr (kFirst < Rows) pass(std::integral_constant<int, Rows - kFirst>{}, passes, kFirst);
}

// Reads the pages where they lie, for a span that one tile uses. Each product fetches what the next one reads, so
// that memory never rests.
template <class Element>
class PagedContext {
 public:
  static constexpr int kMostRows = kMostQueryRows<Element>;

  PagedContext(const Attention& a, Span span, Span next)
      : a_(a),
        head_{a, span.tile->pages, span.tile->kv_head},
        own_values_(a, span, a.values, kPageSize * a.value_width * sizeof(Element)),
        next_keys_(a, next, a.keys, kPageSize * a.head_size * sizeof(Element)) {}

  template <int Rows>
  void multiply_keys(Span span, const float* queries, float* scores) {
    in_passes<Rows>([&](auto rows, auto passes, int first) {
      pass_over_keys<rows, passes>(span, queries + first * kQueryStride, scores + first * kScoreStride);
    });
    own_values_.finish();
  }

  template <int Rows>
  void multiply_values(Span span, const float* weights, Partials out) {
    in_passes<Rows>([&](auto rows, auto passes, int first) {
      pass_over_values<rows, passes>(span, weights + first * kScoreStride, out.from(first));
    });
    next_keys_.finish();
  }

 private:
  // The sums of a few rows over one panel are too few to hide the latency of an addition.
  template <int Rows>
  static constexpr bool kTakesTwoPanels = 2 * Rows <= kTileRows;
  // The passes share the fetching.
  template <int Panels, int Passes>
  static constexpr int kStepBytes = Panels * kPanel * sizeof(Element) / Passes;

  template <int Rows, int Passes>
  NOINLINE void pass_over_keys(Span span, const float* queries, float* scores) {
    const int end = span.to();
    int position = span.from() / kPanel * kPanel;
    if constexpr (kTakesTwoPanels<Rows>) {
      for (; position + kPanel < end; position += 2 * kPanel)
        multiply_key_panels<Rows, 2, Passes>(position, queries, scores + position - span.start());
    }
    for (; position < end; position += kPanel)
      multiply_key_panels<Rows, 1, Passes>(position, queries, scores + position - span.start());
  }

  template <int Rows, int Passes>
  NOINLINE void pass_over_values(Span span, const float* weights, Partials out) {
    int64_t column = 0;
    if constexpr (kTakesTwoPanels<Rows>) {
      for (; column + kPanel < a_.value_width; column += 2 * kPanel)
        multiply_value_panels<Rows, 2, Passes>(span, column, weights, out);
    }
    for (; column < a_.value_width; column += kPanel)
      multiply_value_panels<Rows, 1, Passes>(span, column, weights, out);
  }

  template <int Rows, int Panels, int Passes>
  INLINE void multiply_key_panels(int position, const float* queries, float* scores) {
    const Element* columns[Panels];
    UNROLLED_FOR (int panel = 0; panel < Panels; panel++) columns[panel] = head_.keys(position + panel * kPanel);
    const int64_t head_size = a_.head_size;
    Tile<Rows> tiles[Panels];
    each_step<kStepBytes<Panels, Passes>>(head_size, own_values_, [&](int64_t at) INLINE_LAMBDA {
      add_step(tiles, queries + at, kQueryStride, [&](int panel) { return columns[panel] + at * kPageSize; });
    });
    UNROLLED_FOR (int panel = 0; panel < Panels; panel++) tiles[panel].store(scores + panel * kPanel, kScoreStride);
  }

  // Reads only positions that this sequence has written: a stale NaN would survive a zero weight.
  template <int Rows, int Panels, int Passes>
  INLINE void multiply_value_panels(Span span, int64_t column, const float* weights, Partials out) {
    const int start = span.start(), to = span.to();
    const int64_t width = a_.value_width;
    Tile<Rows> tiles[Panels];
    for (int position = span.from(); position < to;) {
      const int end = std::min<int>(to, round_up(position + 1, kPageSize));
      const Element* row = head_.values(position) + column;
      const float* own_weights = weights + position - start;
      each_step<kStepBytes<Panels, Passes>>(end - position, next_keys_, [&](int64_t at) INLINE_LAMBDA {
        add_step(tiles, own_weights + at, kScoreStride, [&](int panel) { return row + panel * kPanel; });
        row += width;
      });
      position = end;
    }
    UNROLLED_FOR (int panel = 0; panel < Panels; panel++)
      tiles[panel].store(out.weighted(0) + column + panel * kPanel, out.stride());
  }

  // Calls step(0) to step(count - 1), and fetches as many bytes as they read.
  template <int StepBytes, class Step>
  static INLINE void each_step(int64_t count, PageFetcher& fetcher, Step step) {
    constexpr int kRun = std::max(PageFetcher::kBytesAtOnce / StepBytes, 1);
    int64_t at = 0;
    if constexpr (!kPrefetchesInBursts) {  // a run is then too short for a loop of its own
      for (; at + kRun <= count; at += kRun) {
        fetcher.advance(kRun * StepBytes);
        UNROLLED_FOR (int within = 0; within < kRun; within++) step(at + within);
      }
    }
    while (at < count) {
      fetcher.advance(kRun * StepBytes);
      const int64_t end = std::min(at + kRun, count);
      NEVER_UNROLLED_FOR (; at < end; at++) step(at);
    }
  }

  template <int Rows, int Panels, class Address>
  static INLINE void add_step(Tile<Rows> (&tiles)[Panels], const float* x, int64_t row_stride, Address panel_at) {
    if constexpr (Panels == 1) {
      tiles[0].add(x, row_stride, load(panel_at(0)), load(panel_at(0) + kLanes));
    } else {
      // With the inputs held and one vector loaded at a time, sixteen registers are just enough.
      Floats inputs[Rows];
      UNROLLED_FOR (int row = 0; row < Rows; row++) inputs[row] = splat(x[row * row_stride]);
      UNROLLED_FOR (int vector = 0; vector < 2 * Panels; vector++) {
        const Floats cached = in_register(load(panel_at(vector / 2) + vector % 2 * kLanes));
        UNROLLED_FOR (int row = 0; row < Rows; row++) {
          Floats& sum = tiles[vector / 2].sums[row][vector % 2];
          sum = fma(inputs[row], cached, sum);
        }
      }
    }
  }

  const Attention& a_;
  const HeadPages<Element> head_;
  PageFetcher own_values_, next_keys_;
};

// Copies a span to floats, panel by panel, for the many tiles of a prompt: none of them then converts an element,
// looks up a page or waits for memory.
template <class Element>
class WidenedContext {
 public:
  static constexpr int kMostRows = kTileRows;

  static int64_t floats_needed(const Attention& a) { return kSpan * (a.head_size + a.value_width); }

  WidenedContext(const Attention& a, float* room) : a_(a), keys_(room), values_(room + kSpan * a.head_size) {}

  void widen(Span span) {
    const HeadPages<Element> head{a_, span.tile->pages, span.tile->kv_head};
    const int start = span.start(), from = span.from(), to = span.to();
    for (int position = from / kPanel * kPanel; position < to; position += kPanel) {
      const Element* column = head.keys(position);
      float* panel = key_panel(position - start);
      for (int64_t at = 0; at < a_.head_size; at++) widen_row(column + at * kPageSize, panel + at * kPanel);
    }
    for (int position = from; position < to; position++) {
      const Element* row = head.values(position);
      for (int64_t column = 0; column < a_.value_width; column += kPanel)
        widen_row(row + column, value_panel(column) + (position - start) * kPanel);
    }
  }

  template <int Rows>
  NOINLINE void multiply_keys(Span span, const float* queries, float* scores) const {
    const int end = span.to() - span.start();
    for (int offset = (span.from() - span.start()) / kPanel * kPanel; offset < end; offset += kPanel)
      multiply<Rows, kQueryStride>(queries, key_panel(offset), a_.head_size).store(scores + offset, kScoreStride);
  }

  template <int Rows>
  NOINLINE void multiply_values(Span span, const float* weights, Partials out) const {
    const int first = span.from() - span.start(), steps = span.to() - span.from();
    for (int64_t column = 0; column < a_.value_width; column += kPanel) {
      multiply<Rows, kScoreStride>(weights + first, value_panel(column) + first * kPanel, steps)
          .store(out.weighted(0) + column, out.stride());
    }
  }

 private:
  float* key_panel(int offset) const { return keys_ + offset * a_.head_size; }
  float* value_panel(int64_t column) const { return values_ + column * kSpan; }

  static INLINE void widen_row(const Element* from, float* to) {
    write(to, load(from));
    write(to + kLanes, load(from + kLanes));
  }

  template <int Rows, int RowStride>
  static INLINE Tile<Rows> multiply(const float* x, const float* panel, int64_t steps) {
    Tile<Rows> tile;
    TWICE_UNROLLED_FOR (const float* end = x + steps; x < end; x++, panel += kPanel)
      tile.add(x, RowStride, in_register(load(panel)), in_register(load(panel + kLanes)));
    return tile;
  }

  const Attention& a_;
  float *keys_, *values_;
};

}  // namespace pallasite
