// The two ways to multiply by a span's keys and values on vectors. Both add each sum's products in the same order.
#pragma once

#include "attention_tile.h"

namespace pallasite {

// Fetches a span's keys or values, a line of every page at a time. Pages lie anywhere, so the processor cannot guess.
class PageFetcher {
 public:
  static constexpr int kPages = kSpan / kPageSize;

  PageFetcher(const Attention& a, Span span, const void* pool, int64_t block_bytes)
      : left_(span.tile ? block_bytes : 0) {
    if (!span.tile) return;
    for (int page = span.from() / kPageSize; page * kPageSize < span.to(); page++) {
      const int64_t block = span.tile->pages[page] * a.kv_heads + span.tile->kv_head;
      ends_[count_++] = static_cast<const char*>(pool) + (block + 1) * block_bytes;
    }
  }

  INLINE void advance() {
    if (left_ <= 0) return;
    for (int page = 0; page < count_; page++) prefetch(ends_[page] - left_);
    left_ -= kCacheLine;
  }

  // Keeps pace with a reader of so many bytes.
  INLINE void advance(int bytes) {
    for (; bytes > 0; bytes -= kPages * kCacheLine) advance();
  }

  // The same for a reader that numbers its steps, each of so many bytes.
  template <int Bytes>
  INLINE void advance_at(unsigned step) {
    if constexpr (kPrefetchesInBursts) {
      if (step % std::min<int>(kPages * kCacheLine / Bytes, kPageSize) == 0) advance();
    } else {
      constexpr int kStepsInLine = std::max(kCacheLine / Bytes, 1), kLinesInStep = std::max(Bytes / kCacheLine, 1);
      if (left_ <= 0 || step % kStepsInLine) return;
      const int first_page = step / kStepsInLine * kLinesInStep % kPages;
      UNROLLED_FOR (int page = first_page; page < first_page + kLinesInStep; page++) {
        if (page < count_) prefetch(ends_[page] - left_);
      }
      if (first_page + kLinesInStep == kPages) left_ -= kCacheLine;
    }
  }

  void finish() {
    while (left_ > 0) advance();
  }

 private:
  const char* ends_[kPages];
  int count_ = 0;
  int64_t left_;
};

// Reads the pages where they lie, for a span that one tile uses. Each product fetches what the next one reads, so
// that memory never rests.
template <class Element>
class PagedContext {
 public:
  PagedContext(const Attention& a, Span span, Span next)
      : a_(a),
        head_{a, span.tile->pages, span.tile->kv_head},
        own_values_(a, span, a.values, kPageSize * a.value_width * sizeof(Element)),
        next_keys_(a, next, a.keys, kPageSize * a.head_size * sizeof(Element)) {}

  template <int Rows>
  NOINLINE void multiply_keys(Span span, const float* queries, float* scores) {
    const int end = span.to();
    int position = span.from() / kPanel * kPanel;
    if constexpr (kTakesTwoPanels<Rows>) {
      for (; position + kPanel < end; position += 2 * kPanel)
        multiply_key_panels<Rows, 2>(position, queries, scores + position - span.start());
    }
    for (; position < end; position += kPanel)
      multiply_key_panels<Rows, 1>(position, queries, scores + position - span.start());
    own_values_.finish();
  }

  template <int Rows>
  NOINLINE void multiply_values(Span span, const float* weights, Partials out) {
    int64_t column = 0;
    if constexpr (kTakesTwoPanels<Rows>) {
      for (; column + kPanel < a_.value_width; column += 2 * kPanel)
        multiply_value_panels<Rows, 2>(span, column, weights, out);
    }
    for (; column < a_.value_width; column += kPanel) multiply_value_panels<Rows, 1>(span, column, weights, out);
    next_keys_.finish();
  }

 private:
  // The sums of a few rows over one panel are too few to hide the latency of an addition.
  template <int Rows>
  static constexpr bool kTakesTwoPanels = 2 * Rows <= kTileRows;
  template <int Panels>
  static constexpr int kStepBytes = Panels * kPanel * sizeof(Element);

  template <int Rows, int Panels>
  INLINE void multiply_key_panels(int position, const float* queries, float* scores) {
    const Element* columns[Panels];
    UNROLLED_FOR (int panel = 0; panel < Panels; panel++) columns[panel] = head_.keys(position + panel * kPanel);
    const int64_t head_size = a_.head_size;
    Tile<Rows> tiles[Panels];
    for (int64_t at = 0; at < head_size; at++) {
      own_values_.advance_at<kStepBytes<Panels>>(at);
      add_step(tiles, queries + at, kQueryStride, [&](int panel) { return columns[panel] + at * kPageSize; });
    }
    UNROLLED_FOR (int panel = 0; panel < Panels; panel++) tiles[panel].store(scores + panel * kPanel, kScoreStride);
  }

  // Reads only positions that this sequence has written: a stale NaN would survive a zero weight.
  template <int Rows, int Panels>
  INLINE void multiply_value_panels(Span span, int64_t column, const float* weights, Partials out) {
    const int start = span.start(), to = span.to();
    const int64_t width = a_.value_width;
    Tile<Rows> tiles[Panels];
    for (int position = span.from(); position < to;) {
      const int end = std::min<int>(to, round_up(position + 1, kPageSize));
      for (const Element* row = head_.values(position) + column; position < end; position++, row += width) {
        next_keys_.advance_at<kStepBytes<Panels>>(position);
        add_step(tiles, weights + position - start, kScoreStride, [&](int panel) { return row + panel * kPanel; });
      }
    }
    UNROLLED_FOR (int panel = 0; panel < Panels; panel++)
      tiles[panel].store(out.weighted(0) + column + panel * kPanel, out.stride());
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
