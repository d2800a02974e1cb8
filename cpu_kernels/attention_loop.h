// Paged attention, for any element of the cache. The context is cut into spans at absolute positions; each span gets a
// softmax of its own, and spans are folded in order. So a row's bits are the same whether it is decoded, prefilled, or
// split over threads.
#pragma once

#include "attention_context.h"
#include "threads.h"

namespace pallasite {

// Widening a span pays from a few tiles on, and more tiles than these would leave the second-level cache.
constexpr int kFewestWidenedTiles = 4, kMostWidenedTiles = 192 / kTileRows;

// Less of the cache does not repay the hand-off, and the other threads do better to read the next matrix ahead.
constexpr int64_t kFewestSharedElements = 64 << 10;

// Neighbouring tiles of one sequence and KV head, which one thread takes through their context together.
struct TileBlock {
  const QueryTile* tiles;
  int count;
};

inline Span span_after(Span span, const std::vector<QueryTile>& tiles) {
  if (span.to() < span.tile->end) return {span.tile, span.number + 1};
  return span.tile == &tiles.back() ? Span{} : Span{span.tile + 1, span.tile[1].first_span()};
}

template <class Element>
void cut_into_tiles(const Attention& a, std::vector<QueryTile>& tiles) {
  const int64_t group = a.heads / a.kv_heads;
  tiles.clear();
  for (int64_t sequence = 0; sequence < a.sequences; sequence++) {
    const int64_t first = a.query_starts[sequence] * group, end = a.query_starts[sequence + 1] * group;
    const int most_rows = end - first <= kMostQueryRows<Element> ? kMostQueryRows<Element> : kQueryRows<Element>;
    for (int64_t kv_head = 0; kv_head < a.kv_heads; kv_head++) {
      for (int64_t query = first; query < end; query += most_rows) {
        const int rows = std::min<int64_t>(most_rows, end - query);
        const int oldest = a.window ? std::max<int64_t>(0, a.positions[query / group] - a.window + 1) : 0;
        const int newest = a.positions[(query + rows - 1) / group];
        tiles.push_back({a.page_table + sequence * a.max_pages, kv_head, query, rows, oldest, newest + 1, 0});
      }
    }
  }
}

inline void gather_blocks(const std::vector<QueryTile>& tiles, std::vector<TileBlock>& blocks) {
  const int64_t most = std::min<int64_t>(kMostWidenedTiles, tiles.size() / (4 * thread_count()));
  blocks.clear();
  for (size_t first = 0, end = 0; first < tiles.size(); first = end) {
    const auto shares_pages = [&](const QueryTile& tile) {
      return tile.pages == tiles[first].pages && tile.kv_head == tiles[first].kv_head;
    };
    while (end < tiles.size() && shares_pages(tiles[end])) end++;
    const int64_t count = end - first;
    const int64_t parts = std::min(count, most) < kFewestWidenedTiles ? count : divide_up(count, most);
    // The later tiles of a prompt see more, and go first, so that the threads finish on short tasks.
    for (int64_t part = parts; part > 0; part--) {
      const int64_t from = count * (part - 1) / parts, to = count * part / parts;
      blocks.push_back({&tiles[first + from], int(to - from)});
    }
  }
}

template <class Element>
void attend_tile(const Attention& a, const QueryTile& tile, const std::vector<QueryTile>& tiles) {
  alignas(kCacheLine) float room[2][kMostQueryRows<Element> * (kMaxHeadSize + kLanes)];
  const Partials result{room[0], a.value_width}, span_result{room[1], a.value_width};
  TileAttention<Element> attention;
  attention.begin(a, tile);
  attention.load_queries();
  for (Span span{&tile, tile.first_span()}; span.start() < tile.end; span.number++) {
    PagedContext<Element> context(a, span, span_after(span, tiles));
    attention.attend_span(span, context, span_result);
    attention.fold(result, span_result, span.number == tile.first_span());
  }
  attention.store(result);
}

template <class Element>
void attend_block(const Attention& a, TileBlock block) {
  static thread_local Scratch<float> context_room, result_room;
  static thread_local std::vector<TileAttention<Element>> attentions(kMostWidenedTiles);
  WidenedContext<Element> context(a, context_room.take(WidenedContext<Element>::floats_needed(a)));
  const Partials results{result_room.take((block.count + 1) * kQueryRows<Element> * (a.value_width + kLanes)),
                         a.value_width};
  const Partials span_result = results.from(block.count * kQueryRows<Element>);
  for (int index = 0; index < block.count; index++) {
    attentions[index].begin(a, block.tiles[index]);
    attentions[index].load_queries();
  }

  QueryTile whole = block.tiles[0];  // sees all that any tile of the block sees
  whole.end = block.tiles[block.count - 1].end;
  for (Span span{&whole, whole.first_span()}; span.start() < whole.end; span.number++) {
    context.widen(span);
    for (int index = 0; index < block.count; index++) {
      const Span own{&block.tiles[index], span.number};
      if (own.from() >= own.to()) continue;
      attentions[index].attend_span(own, context, span_result);
      attentions[index].fold(results.from(index * kQueryRows<Element>), span_result,
                             own.number == own.tile->first_span());
    }
  }
  for (int index = 0; index < block.count; index++) attentions[index].store(results.from(index * kQueryRows<Element>));
}

template <class Element>
void attend_by_block(const Attention& a, const std::vector<QueryTile>& tiles) {
  static thread_local std::vector<TileBlock> own_blocks;
  std::vector<TileBlock>& blocks = own_blocks;  // workers would see their own thread_local
  gather_blocks(tiles, blocks);
  parallel_for(blocks.size(), [&](int64_t index) {
    const TileBlock block = blocks[index];
    block.count > 1 ? attend_block<Element>(a, block) : attend_tile<Element>(a, *block.tiles, tiles);
  });
}

inline int64_t elements_read(const Attention& a, const std::vector<QueryTile>& tiles) {
  int64_t positions = 0;
  for (const QueryTile& tile : tiles) positions += tile.end - tile.oldest;
  return positions * (a.head_size + a.value_width);
}

// With few tiles, as when one sequence decodes, only its spans give every thread an even share.
template <class Element>
void attend_by_span(const Attention& a, std::vector<QueryTile>& tiles) {
  int64_t spans = 0;
  for (QueryTile& tile : tiles) tile.first_partial = spans, spans += tile.spans();
  static thread_local Scratch<float> scratch;
  const Partials partials{scratch.take(spans * kMostQueryRows<Element> * (a.value_width + kLanes)), a.value_width};
  const auto attend_span = [&](int64_t index) {
    const QueryTile& tile =
        std::partition_point(tiles.begin(), tiles.end(), [&](auto& t) { return t.first_partial <= index; })[-1];
    TileAttention<Element> attention;
    attention.begin(a, tile);
    attention.load_queries();
    const Span span{&tile, int(tile.first_span() + index - tile.first_partial)};
    PagedContext<Element> context(a, span, span_after(span, tiles));
    attention.attend_span(span, context, partials.from(index * kMostQueryRows<Element>));
  };
  if (elements_read(a, tiles) >= kFewestSharedElements) {
    parallel_for(spans, attend_span);
  } else {
    for (int64_t index = 0; index < spans; index++) attend_span(index);
  }
  for (const QueryTile& tile : tiles) {
    TileAttention<Element> attention;
    attention.begin(a, tile);
    const Partials result = partials.from(tile.first_partial * kMostQueryRows<Element>);
    for (int span = 1; span < tile.spans(); span++)
      attention.fold(result, result.from(span * kMostQueryRows<Element>), false);
    attention.store(result);
  }
}

template <class Element>
void attend_to(const Attention& a) {
  static thread_local std::vector<QueryTile> tiles;
  cut_into_tiles<Element>(a, tiles);
  int64_t(tiles.size()) < 8 * thread_count() ? attend_by_span<Element>(a, tiles) : attend_by_block<Element>(a, tiles);
}

}  // namespace pallasite
