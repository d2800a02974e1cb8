// Attending to cached latents. All heads read the same ones, so a vector's lanes hold queries, and a latent lies in one
// row that serves as key and as value. As in attention.cc, spans begin at absolute positions and are folded in order.
#include "cache.h"
#include "latent.h"
#include "threads.h"

namespace pallasite {
namespace {

constexpr int kSpan = 128;
constexpr float kMasked = -1e30f;

// Up to kPanel queries of one sequence. Query i is head i % heads of token i / heads.
struct QueryTile {
  const int32_t* pages;
  int64_t first_query;
  int count;
  int end;                // of the positions that any of its queries sees
  int64_t first_partial;  // where its spans' results go, when they are computed apart

  int spans() const { return divide_up(end, kSpan); }
};

// The softmax of a tile's queries over part of the context.
struct Partial {
  float* data;
  int64_t width;

  static int64_t floats(int64_t width) { return kPanel * (2 + width); }
  float* peaks() const { return data; }
  float* totals() const { return data + kPanel; }
  float* weighted(int query) const { return data + 2 * kPanel + query * width; }
  Partial after(int64_t count) const { return {data + count * floats(width), width}; }
};

// The products of kTileRows keys with the queries in `Vectors` vectors.
template <int Vectors>
NOINLINE void multiply_keys(const float* keys, const float* columns, int64_t width, float* scores) {
  Floats sums[kTileRows][Vectors] = {};
  for (int64_t at = 0; at < width; at++, columns += kPanel, keys++) {
    Floats queries[Vectors];
    UNROLLED_FOR (int side = 0; side < Vectors; side++) queries[side] = load(columns + side * kLanes);
    UNROLLED_FOR (int row = 0; row < kTileRows; row++) {
      const Floats key = splat(keys[row * width]);
      UNROLLED_FOR (int side = 0; side < Vectors; side++) sums[row][side] = fma(key, queries[side], sums[row][side]);
    }
  }
  UNROLLED_FOR (int row = 0; row < kTileRows; row++) {
    UNROLLED_FOR (int side = 0; side < Vectors; side++) write(scores + row * kPanel + side * kLanes, sums[row][side]);
  }
}

template <class Element>
class TileAttention {
 public:
  TileAttention(const LatentAttention& a, const AbsorbedQueries& queries, const QueryTile& tile)
      : a_(a), queries_(queries), tile_(tile) {}

  // Lays the queries out as [width, kPanel].
  void transpose_queries(float* columns) const {
    if (tile_.count < kPanel) std::fill_n(columns, queries_.width * kPanel, 0.f);
    for (int64_t start = 0; start < queries_.width; start += kPanel) {
      for (int lane = 0; lane < tile_.count; lane++) {
        const float* from = query(lane);
        for (int64_t at = start; at < start + kPanel; at++) columns[at * kPanel + lane] = from[at];
      }
    }
  }

  void attend_span(const float* columns, int span, Partial out) {
    start_ = span * kSpan;
    end_ = std::min(start_ + kSpan, tile_.end);
    score(columns);
    for (int lane = 0; lane < tile_.count; lane += kLanes) weigh(lane, out);
    const int parts = divide_up(tile_.count, kTileRows), part_size = divide_up(tile_.count, parts);
    for (int first = 0; first < tile_.count; first += part_size) {
      const int count = std::min(part_size, tile_.count - first);
      with_rows(count, [&](auto rows) { multiply_values<decltype(rows)::value>(first, out); });
    }
  }

  // Every query sees the first span, so `into` is never empty.
  void fold(Partial into, Partial span) const {
    for (int lane = 0; lane < tile_.count; lane++) {
      if (span.peaks()[lane] == kMasked) continue;
      const float peak = std::max(into.peaks()[lane], span.peaks()[lane]);
      const Floats old_share = exp(splat(into.peaks()[lane] - peak)), new_share = exp(splat(span.peaks()[lane] - peak));
      for (int64_t at = 0; at < into.width; at += kLanes) {
        float* sum = into.weighted(lane) + at;
        write(sum, fma(load(span.weighted(lane) + at), new_share, load(sum) * old_share));
      }
      into.totals()[lane] = into.totals()[lane] * old_share[0] + span.totals()[lane] * new_share[0];
      into.peaks()[lane] = peak;
    }
  }

  void store(Partial result) const {
    for (int lane = 0; lane < tile_.count; lane++) {
      const float factor = kCodeScale / result.totals()[lane];
      for (int64_t at = 0; at < result.width; at += kLanes) {
        write(query(lane) + at, load(result.weighted(lane) + at) * factor);
      }
    }
  }

 private:
  static constexpr bool kScaled = sizeof(Element) == 1;
  static constexpr float kCodeScale = std::is_same_v<Element, Fp8> ? kFp8Scale : 1;

  float* query(int lane) const { return queries_.data + (tile_.first_query + lane) * queries_.width; }
  int64_t slot(int position) const {
    return int64_t(tile_.pages[position / kPageSize]) * kPageSize + position % kPageSize;
  }
  const Element* codes(const CachedRows& rows, int position) const {
    return static_cast<const Element*>(rows.codes) + slot(position) * rows.width;
  }

  // Also fetches the row that takes this one's place next: pages lie anywhere, so the processor cannot guess it.
  void decode(const CachedRows& rows, int position, float* to) const {
    const Element* from = codes(rows, position);
    const Element* next = codes(rows, std::min(position + kTileRows, tile_.end - 1));
    const float scale = kScaled ? rows.scales[slot(position)] * kCodeScale : 1;
    for (int64_t at = 0; at < rows.width; at += kPanel) {
      prefetch(next + at);
      write(to + at, load(from + at) * scale);
      write(to + at + kLanes, load(from + at + kLanes) * scale);
    }
  }

  void score(const float* columns) {
    static thread_local Scratch<float> scratch;
    const int64_t width = queries_.width;
    float* keys = scratch.take(kTileRows * width);
    const auto multiply = tile_.count > kLanes ? multiply_keys<2> : multiply_keys<1>;
    for (int first = start_; first < end_; first += kTileRows) {
      for (int row = 0; row < kTileRows && first + row < end_; row++) {
        decode(a_.latents, first + row, keys + row * width);
        decode(a_.rotary_keys, first + row, keys + row * width + a_.latents.width);
      }
      multiply(keys, columns, width, scores_ + (first - start_) * kPanel);
    }
  }

  // Turns the products of a vector of queries into softmax weights, which are exactly zero for keys they do not see.
  void weigh(int first_lane, Partial out) {
    Ints own{};
    for (int lane = 0; lane < kLanes && first_lane + lane < tile_.count; lane++) {
      own[lane] = a_.positions[queries_.first_token + (tile_.first_query + first_lane + lane) / a_.heads];
    }
    const auto scores_at = [&](int position) { return scores_ + (position - start_) * kPanel + first_lane; };
    Floats peaks = splat(kMasked), totals{};
    for (int position = start_; position < end_; position++) {
      const Floats score = select(own >= position, load(scores_at(position)) * a_.scale, splat(2 * kMasked));
      write(scores_at(position), score);
      peaks = larger(score, peaks);
    }
    for (int position = start_; position < end_; position++) {
      Floats weights = exp(load(scores_at(position)) - peaks);
      totals += weights;
      if constexpr (kScaled) weights *= a_.latents.scales[slot(position)];
      write(scores_at(position), weights);
    }
    write(out.peaks() + first_lane, peaks);
    write(out.totals() + first_lane, totals);
  }

  // Reads only positions that this sequence has written: a stale NaN would survive a zero weight.
  template <int Rows>
  NOINLINE void multiply_values(int first_lane, Partial out) const {
    const int64_t width = a_.latents.width;
    for (int64_t column = 0; column < width; column += kPanel) {
      Tile<Rows> tile;
      const float* weights = scores_ + first_lane;
      for (int position = start_; position < end_;) {
        const int page_end = std::min(position + kPageSize, end_);
        const Element* row = codes(a_.latents, position) + column;
        for (; position < page_end; position++, row += width, weights += kPanel) {
          tile.add(weights, 1, load(row), load(row + kLanes));
        }
      }
      tile.store(out.weighted(first_lane) + column, width);
    }
  }

  const LatentAttention& a_;
  const AbsorbedQueries& queries_;
  const QueryTile& tile_;
  int start_ = 0, end_ = 0;  // the part of the span that the tile sees
  alignas(kCacheLine) float scores_[(kSpan + kTileRows) * kPanel];
};

void cut_into_tiles(const LatentAttention& a, const AbsorbedQueries& queries, std::vector<QueryTile>& tiles) {
  const auto first_query_of = [&](int64_t sequence) {
    return std::clamp<int64_t>(a.query_starts[sequence] - queries.first_token, 0, queries.tokens) * a.heads;
  };
  tiles.clear();
  for (int64_t sequence = 0; sequence < a.sequences; sequence++) {
    const int64_t end = first_query_of(sequence + 1);
    for (int64_t query = first_query_of(sequence); query < end; query += kPanel) {
      const int count = std::min<int64_t>(kPanel, end - query);
      const int newest = a.positions[queries.first_token + (query + count - 1) / a.heads];
      tiles.push_back({a.page_table + sequence * a.max_pages, query, count, newest + 1, 0});
    }
  }
}

template <class Element>
void attend_by_tile(const LatentAttention& a, const AbsorbedQueries& queries, const std::vector<QueryTile>& tiles) {
  parallel_for(tiles.size(), [&](int64_t index) {
    static thread_local Scratch<float> column_scratch, partial_scratch;
    float* columns = column_scratch.take(queries.width * kPanel);
    const Partial result{partial_scratch.take(2 * Partial::floats(a.latents.width)), a.latents.width};
    TileAttention<Element> attention(a, queries, tiles[index]);
    attention.transpose_queries(columns);
    attention.attend_span(columns, 0, result);
    for (int span = 1; span < tiles[index].spans(); span++) {
      attention.attend_span(columns, span, result.after(1));
      attention.fold(result, result.after(1));
    }
    attention.store(result);
  });
}

// With few tiles, as when one sequence decodes, only its spans give every thread an even share.
template <class Element>
void attend_by_span(const LatentAttention& a, const AbsorbedQueries& queries, std::vector<QueryTile>& tiles) {
  int64_t spans = 0;
  for (QueryTile& tile : tiles) tile.first_partial = spans, spans += tile.spans();
  static thread_local Scratch<float> column_scratch, partial_scratch;
  const int64_t tile_floats = queries.width * kPanel;
  float* columns = column_scratch.take(tiles.size() * tile_floats);
  const Partial partials{partial_scratch.take(spans * Partial::floats(a.latents.width)), a.latents.width};
  const auto attention_of = [&](int64_t index) { return TileAttention<Element>(a, queries, tiles[index]); };

  parallel_for(tiles.size(),
               [&](int64_t index) { attention_of(index).transpose_queries(columns + index * tile_floats); });
  parallel_for(spans, [&](int64_t task) {
    const auto starts_by_task = [&](const QueryTile& tile) { return tile.first_partial <= task; };
    const int64_t index = std::partition_point(tiles.begin(), tiles.end(), starts_by_task) - tiles.begin() - 1;
    const int span = task - tiles[index].first_partial;
    attention_of(index).attend_span(columns + index * tile_floats, span, partials.after(task));
  });
  parallel_for(tiles.size(), [&](int64_t index) {
    const auto attention = attention_of(index);
    const Partial result = partials.after(tiles[index].first_partial);
    for (int span = 1; span < tiles[index].spans(); span++) attention.fold(result, result.after(span));
    attention.store(result);
  });
}

}  // namespace

void attend_to_latents(const LatentAttention& a, const AbsorbedQueries& queries) {
  static thread_local std::vector<QueryTile> tiles;
  cut_into_tiles(a, queries, tiles);
  with_element(a.format, [&](auto* element) {
    using Element = std::remove_pointer_t<decltype(element)>;
    if (int64_t(tiles.size()) < 4 * thread_count()) return attend_by_span<Element>(a, queries, tiles);
    attend_by_tile<Element>(a, queries, tiles);
  });
}

}  // namespace pallasite
