// Paged attention. The context is cut into spans at absolute positions; each span gets a softmax of its own, and
// spans are folded in order. So a row's bits are the same whether it is decoded, prefilled, or split over threads.
#include <cmath>

#include "cache.h"
#include "threads.h"

namespace pallasite {
namespace {

constexpr int kSpan = 256;
constexpr float kMasked = -1e30f;

// Up to kTileRows queries that read one KV head of one sequence. Query i is head i % group of token i / group.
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

Span span_after(Span span, const std::vector<QueryTile>& tiles) {
  if (span.to() < span.tile->end) return {span.tile, span.number + 1};
  return span.tile == &tiles.back() ? Span{} : Span{span.tile + 1, span.tile[1].first_span()};
}

// Fetches a span's keys or values, a line of every page at a time. Pages lie anywhere, so the processor cannot guess.
class PageFetcher {
 public:
  static constexpr int kPages = kSpan / kPageSize;

  PageFetcher(const Attention& a, Span span, const void* pool, int64_t block_bytes) : left_(block_bytes) {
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

  void finish() {
    while (left_ > 0) advance();
  }

 private:
  const char* ends_[kPages];
  int count_ = 0;
  int64_t left_;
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

template <class Element>
class TileAttention {
 public:
  TileAttention(const Attention& a, const QueryTile& tile) : a_(a), tile_(tile), group_(a.heads / a.kv_heads) {}

  void load_queries() {
    for (int row = 0; row < tile_.rows; row++) copy_rotated(a_, token(row), head(row), queries_ + row * kQueryStride);
  }

  // Each product fetches what the next one reads, so that memory never rests.
  void attend_span(Span span, Span next, Partials out) {
    start_ = span.start(), from_ = span.from(), to_ = span.to();
    PageFetcher own_values(a_, span, a_.values, kPageSize * a_.value_width * sizeof(Element));
    PageFetcher next_keys(a_, next, a_.keys, kPageSize * a_.head_size * sizeof(Element));
    with_rows(tile_.rows, [&](auto rows) { multiply_keys<decltype(rows)::value>(own_values); });
    for (int row = 0; row < tile_.rows; row++) weigh(row, out);
    with_rows(tile_.rows, [&](auto rows) { multiply_values<decltype(rows)::value>(out, next_keys); });
  }

  void fold(Partials into, Partials span, bool first) const {
    for (int row = 0; row < tile_.rows; row++) {
      if (first || into.peak(row) == kMasked) {
        std::copy_n(span.weighted(row), span.stride(), into.weighted(row));
      } else if (span.peak(row) != kMasked) {
        const float peak = std::max(into.peak(row), span.peak(row));
        const Floats old_share = exp(splat(into.peak(row) - peak)), new_share = exp(splat(span.peak(row) - peak));
        for (int64_t at = 0; at < a_.value_width; at += kLanes) {
          float* sum = into.weighted(row) + at;
          write(sum, fma(load(span.weighted(row) + at), new_share, load(sum) * old_share));
        }
        into.total(row) = into.total(row) * old_share[0] + span.total(row) * new_share[0];
        into.peak(row) = peak;
      }
    }
  }

  void store(Partials result) const {
    for (int row = 0; row < tile_.rows; row++) {
      float* out = a_.out + (token(row) * a_.heads + head(row)) * a_.head_size;
      float total = result.total(row);
      if (a_.sinks) total += exp(splat(a_.sinks[head(row)] - result.peak(row)))[0];
      for (int64_t at = 0; at < a_.head_size; at += kLanes) {
        store_first(out + at, load(result.weighted(row) + at) * (kCodeScale / total), a_.head_size - at);
      }
    }
  }

 private:
  static constexpr int kQueryStride = kMaxHeadSize + kLanes, kScoreStride = kSpan + kLanes;  // off the same cache sets
  static constexpr int kStepsPerFetch =
      std::min<int>(PageFetcher::kPages * kCacheLine / (kPanel * sizeof(Element)), kPageSize);
  static constexpr bool kScaled = sizeof(Element) == 1;
  static constexpr float kCodeScale = std::is_same_v<Element, Fp8> ? kFp8Scale : 1;

  int64_t token(int row) const { return (tile_.first_query + row) / group_; }
  int64_t head(int row) const { return tile_.kv_head * group_ + (tile_.first_query + row) % group_; }
  int64_t block(int position) const { return tile_.pages[position / kPageSize] * a_.kv_heads + tile_.kv_head; }
  int64_t slot(int position) const { return block(position) * kPageSize + position % kPageSize; }
  int64_t scale_slot(int position) const {
    return (tile_.pages[position / kPageSize] * a_.scale_heads + tile_.kv_head) * kPageSize + position % kPageSize;
  }
  const Element* keys(int position) const {
    return static_cast<const Element*>(a_.keys) + block(position) * a_.head_size * kPageSize + position % kPageSize;
  }
  const Element* values(int position) const {
    return static_cast<const Element*>(a_.values) + slot(position) * a_.value_width;
  }

  template <int Rows>
  NOINLINE void multiply_keys(PageFetcher& fetcher) {
    for (int position = from_ / kPanel * kPanel; position < to_; position += kPanel) {
      const Element* column = keys(position);
      Tile<Rows> tile;
      for (int64_t at = 0; at < a_.head_size;) {
        fetcher.advance();
        for (const int64_t end = std::min(at + kStepsPerFetch, a_.head_size); at < end; at++, column += kPageSize) {
          tile.add(queries_ + at, kQueryStride, load(column), load(column + kLanes));
        }
      }
      tile.store(scores_ + position - start_, kScoreStride);
    }
    fetcher.finish();
  }

  // Turns a row's products into softmax weights, which are exactly zero for the keys that it does not see.
  void weigh(int row, Partials out) {
    const int32_t own = a_.positions[token(row)], oldest = a_.window ? own - a_.window + 1 : 0;
    const int first = from_ / kLanes * kLanes, end = to_;
    const float scale = a_.scale * kCodeScale, cap = a_.soft_cap,
                slope = a_.alibi_slopes ? a_.alibi_slopes[head(row)] : 0;
    float* scores = scores_ + row * kScoreStride - start_;
    Floats peaks = splat(kMasked), totals{};
    for (int position = first; position < end; position += kLanes) {
      Floats score = load(scores + position) * scale;
      const Ints seen = lane_ids() + position;
      if constexpr (kScaled) score *= load(a_.key_scales + scale_slot(position));
      if (cap) score = cap * tanh(score / cap);
      if (slope) score = fma(to_floats(seen - own), splat(slope), score);
      if (position < oldest || position + kLanes - 1 > own)
        score = select((seen >= oldest) & (seen <= own), score, splat(2 * kMasked));
      write(scores + position, score);
      peaks = larger(score, peaks);
    }
    const float peak = largest_lane(peaks);
    for (int position = first; position < end; position += kLanes) {
      Floats weight = exp(load(scores + position) - peak);
      totals += weight;
      if constexpr (kScaled) weight *= load(a_.value_scales + scale_slot(position));
      write(scores + position, weight);
    }
    out.peak(row) = peak, out.total(row) = sum_lanes(totals);
  }

  // Reads only positions that this sequence has written: a stale NaN would survive a zero weight.
  template <int Rows>
  NOINLINE void multiply_values(Partials out, PageFetcher& fetcher) const {
    for (int64_t column = 0; column < a_.value_width; column += kPanel) {
      Tile<Rows> tile;
      for (int position = from_; position < to_;) {
        fetcher.advance();
        const int end = std::min<int>(to_, round_up(position + 1, kStepsPerFetch));  // within one page
        for (const Element* row = values(position) + column; position < end; position++, row += a_.value_width) {
          tile.add(scores_ + position - start_, kScoreStride, load(row), load(row + kLanes));
        }
      }
      tile.store(out.weighted(0) + column, out.stride());
    }
    fetcher.finish();
  }

  const Attention& a_;
  const QueryTile& tile_;
  const int64_t group_;
  int start_ = 0, from_ = 0, to_ = 0;  // the span's first position, and the part of it that the tile sees
  alignas(kCacheLine) float queries_[kTileRows * kQueryStride];
  alignas(kCacheLine) float scores_[kTileRows * kScoreStride];
};

void cut_into_tiles(const Attention& a, std::vector<QueryTile>& tiles) {
  const int64_t group = a.heads / a.kv_heads;
  tiles.clear();
  for (int64_t sequence = 0; sequence < a.sequences; sequence++) {
    const int64_t first = a.query_starts[sequence] * group, end = a.query_starts[sequence + 1] * group;
    for (int64_t kv_head = 0; kv_head < a.kv_heads; kv_head++) {
      for (int64_t query = first; query < end; query += kTileRows) {
        const int rows = std::min<int64_t>(kTileRows, end - query);
        const int oldest = a.window ? std::max<int64_t>(0, a.positions[query / group] - a.window + 1) : 0;
        const int newest = a.positions[(query + rows - 1) / group];
        tiles.push_back({a.page_table + sequence * a.max_pages, kv_head, query, rows, oldest, newest + 1, 0});
      }
    }
  }
}

template <class Element>
void attend_by_tile(const Attention& a, const std::vector<QueryTile>& tiles) {
  parallel_for(tiles.size(), [&](int64_t index) {
    const QueryTile& tile = tiles[index];
    alignas(kCacheLine) float room[2][kTileRows * (kMaxHeadSize + kLanes)];
    const Partials result{room[0], a.value_width}, span_result{room[1], a.value_width};
    TileAttention<Element> attention(a, tile);
    attention.load_queries();
    for (Span span{&tile, tile.first_span()}; span.start() < tile.end; span.number++) {
      attention.attend_span(span, span_after(span, tiles), span_result);
      attention.fold(result, span_result, span.number == tile.first_span());
    }
    attention.store(result);
  });
}

// With few tiles, as when one sequence decodes, only its spans give every thread an even share.
template <class Element>
void attend_by_span(const Attention& a, std::vector<QueryTile>& tiles) {
  int64_t spans = 0;
  for (QueryTile& tile : tiles) tile.first_partial = spans, spans += tile.spans();
  static thread_local Scratch<float> scratch;
  const Partials partials{scratch.take(spans * kTileRows * (a.value_width + kLanes)), a.value_width};
  parallel_for(spans, [&](int64_t index) {
    const QueryTile& tile =
        std::partition_point(tiles.begin(), tiles.end(), [&](auto& t) { return t.first_partial <= index; })[-1];
    TileAttention<Element> attention(a, tile);
    attention.load_queries();
    const Span span{&tile, int(tile.first_span() + index - tile.first_partial)};
    attention.attend_span(span, span_after(span, tiles), partials.from(index * kTileRows));
  });
  for (const QueryTile& tile : tiles) {
    const TileAttention<Element> attention(a, tile);
    const Partials result = partials.from(tile.first_partial * kTileRows);
    for (int span = 1; span < tile.spans(); span++) attention.fold(result, result.from(span * kTileRows), false);
    attention.store(result);
  }
}

}  // namespace

void attend(const Attention& a) {
  static thread_local std::vector<QueryTile> tiles;
  cut_into_tiles(a, tiles);
  with_element(a.format, [&](auto* element) {
    using Element = std::remove_pointer_t<decltype(element)>;
    int64_t(tiles.size()) < 8 * thread_count() ? attend_by_span<Element>(a, tiles) : attend_by_tile<Element>(a, tiles);
  });
}

}  // namespace pallasite
