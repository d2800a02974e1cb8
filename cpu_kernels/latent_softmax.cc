// Attending to cached latents. All heads read the same ones, so a vector's lanes hold queries, and a latent lies in one
// row that serves as key and as value. As in attention_loop.h, spans begin at absolute positions and are folded in
// order.
#include "latent_floats.h"

#if defined(PALLASITE_FIXED_POINT)
#include "latent_fixed_point.h"
#endif

namespace pallasite {
namespace {

constexpr float kMasked = -1e30f;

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

template <class Products>
class TileAttention {
 public:
  TileAttention(const LatentAttention& a, const AbsorbedQueries& queries, const LatentTile& tile)
      : a_(a), queries_(queries), tile_(tile) {}

  void lay_out(float* columns) const { Products::lay_out(a_, queries_, tile_, columns); }

  void attend_span(const float* columns, int index, Partial out) {
    const Span span(tile_, index);
    Products::multiply_keys(a_, span, columns, scores_);
    for (int lane = 0; lane < tile_.count; lane += kLanes) weigh(span, lane, out);
    Products::multiply_values(a_, span, scores_, out.weighted(0));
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
      const float factor = Products::kCodeScale / result.totals()[lane];
      for (int64_t at = 0; at < result.width; at += kLanes) {
        write(tile_.query(queries_, lane) + at, load(result.weighted(lane) + at) * factor);
      }
    }
  }

 private:
  using Span = typename Products::Span;

  // Turns the products of a vector of queries into softmax weights, which are exactly zero for keys they do not see.
  void weigh(const Span& span, int first_lane, Partial out) {
    Ints own{};
    for (int lane = 0; lane < kLanes && first_lane + lane < tile_.count; lane++) {
      own[lane] = a_.positions[queries_.first_token + (tile_.first_query + first_lane + lane) / a_.heads];
    }
    const auto scores_at = [&](int position) { return scores_ + (position - span.start) * kPanel + first_lane; };
    Floats peaks = splat(kMasked), totals{};
    for (int position = span.start; position < span.end; position++) {
      const Floats score = select(own >= position, load(scores_at(position)) * a_.scale, splat(2 * kMasked));
      write(scores_at(position), score);
      peaks = larger(score, peaks);
    }
    for (int position = span.start; position < span.end; position++) {
      Floats weights = exp(load(scores_at(position)) - peaks);
      totals += weights;
      if constexpr (Products::kScaled) weights *= span.scale(a_.latents, position);
      write(scores_at(position), weights);
    }
    write(out.peaks() + first_lane, peaks);
    write(out.totals() + first_lane, totals);
  }

  const LatentAttention& a_;
  const AbsorbedQueries& queries_;
  const LatentTile& tile_;
  alignas(kCacheLine) float scores_[(kLatentSpan + kTileRows) * kPanel];
};

void cut_into_tiles(const LatentAttention& a, const AbsorbedQueries& queries, std::vector<LatentTile>& tiles) {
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

template <class Products>
void attend_by_tile(const LatentAttention& a, const AbsorbedQueries& queries, const std::vector<LatentTile>& tiles) {
  parallel_for(tiles.size(), [&](int64_t index) {
    static thread_local Scratch<float> column_scratch, partial_scratch;
    float* columns = column_scratch.take(queries.width * kPanel);
    const Partial result{partial_scratch.take(2 * Partial::floats(a.latents.width)), a.latents.width};
    TileAttention<Products> attention(a, queries, tiles[index]);
    attention.lay_out(columns);
    attention.attend_span(columns, 0, result);
    for (int span = 1; span < tiles[index].spans(); span++) {
      attention.attend_span(columns, span, result.after(1));
      attention.fold(result, result.after(1));
    }
    attention.store(result);
  });
}

// With few tiles, as when one sequence decodes, only its spans give every thread an even share.
template <class Products>
void attend_by_span(const LatentAttention& a, const AbsorbedQueries& queries, std::vector<LatentTile>& tiles) {
  int64_t spans = 0;
  for (LatentTile& tile : tiles) tile.first_partial = spans, spans += tile.spans();
  static thread_local Scratch<float> column_scratch, partial_scratch;
  const int64_t tile_floats = queries.width * kPanel;
  float* columns = column_scratch.take(tiles.size() * tile_floats);
  const Partial partials{partial_scratch.take(spans * Partial::floats(a.latents.width)), a.latents.width};
  const auto attention_of = [&](int64_t index) { return TileAttention<Products>(a, queries, tiles[index]); };

  parallel_for(tiles.size(), [&](int64_t index) { attention_of(index).lay_out(columns + index * tile_floats); });
  parallel_for(spans, [&](int64_t task) {
    const auto starts_by_task = [&](const LatentTile& tile) { return tile.first_partial <= task; };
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

template <class Products>
void attend_with(const LatentAttention& a, const AbsorbedQueries& queries) {
  static thread_local std::vector<LatentTile> tiles;
  cut_into_tiles(a, queries, tiles);
  if (int64_t(tiles.size()) < 4 * thread_count()) return attend_by_span<Products>(a, queries, tiles);
  attend_by_tile<Products>(a, queries, tiles);
}

}  // namespace

void attend_to_latents(const LatentAttention& a, const AbsorbedQueries& queries) {
#if defined(PALLASITE_FIXED_POINT)
  if (a.format == CacheType::kScaledInt16) return attend_with<FixedPointLatents<int16_t>>(a, queries);
  if (a.format == CacheType::kInt8 && a.may_round) return attend_with<FixedPointLatents<int8_t>>(a, queries);
#endif
  with_element(a.format,
               [&](auto* element) { attend_with<FloatLatents<std::remove_pointer_t<decltype(element)>>>(a, queries); });
}

}  // namespace pallasite
