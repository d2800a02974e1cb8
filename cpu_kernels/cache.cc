// Writes a step's keys and values to their pages, rounded to the cache's format.
#include "cache.h"

#include "cache_codes.h"
#include "threads.h"

namespace pallasite {
namespace {

template <class Element>
void write_token(const Attention& a, int64_t token) {
  const int64_t offset = a.positions[token] % kPageSize;
  for (int64_t head = 0; head < a.kv_heads; head++) {
    const int64_t block = a.token_pages[token] * a.kv_heads + head, slot = block * kPageSize + offset;
    float key[kMaxHeadSize];
    Element codes[kMaxHeadSize];
    copy_rotated(a, token, a.heads + head, key);
    const float key_scale = encode_head(key, a.head_size, a.value_width, codes);
    Element* column = static_cast<Element*>(a.keys) + block * a.head_size * kPageSize + offset;
    for (int64_t at = 0; at < a.head_size; at++) column[at * kPageSize] = codes[at];

    Element* row = static_cast<Element*>(a.values) + slot * a.value_width;
    const float value_scale =
        encode_head(head_of(a, token, a.heads + a.kv_heads + head), a.head_size, a.value_width, row);
    const int64_t scale_slot = (a.token_pages[token] * a.scale_heads + head) * kPageSize + offset;
    if (a.key_scales) a.key_scales[scale_slot] = key_scale, a.value_scales[scale_slot] = value_scale;
  }
}

}  // namespace

void write_cache(const Attention& a) {
  with_element(a.format, [&](auto* element) {
    parallel_rows(a.query_starts[a.sequences], 8 * a.kv_heads * a.head_size,
                  [&](int64_t token) { write_token<std::remove_pointer_t<decltype(element)>>(a, token); });
  });
}

}  // namespace pallasite
