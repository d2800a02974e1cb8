// Writes a step's keys and values to their pages, rounded to the cache's format.
#include "cache.h"

#include "cache_codes.h"
#include "threads.h"

#if defined(PALLASITE_BF16)
#include "bfloat16.h"
#endif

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

#if defined(PALLASITE_BF16)

// In the layout of attention_bfloat16_pages.h.
void write_token_in_pairs(const Attention& a, int64_t token) {
  const int64_t offset = a.positions[token] % kPageSize, block_size = a.head_size * kPageSize;
  for (int64_t head = 0; head < a.kv_heads; head++) {
    const int64_t block = a.token_pages[token] * a.kv_heads + head;
    float key[kMaxHeadSize];
    copy_rotated(a, token, a.heads + head, key);
    const float* value = head_of(a, token, a.heads + a.kv_heads + head);
    Bfloat16* keys = static_cast<Bfloat16*>(a.keys) + block * block_size + 2 * offset;
    Bfloat16* values =
        static_cast<Bfloat16*>(a.values) + block * block_size + offset / 2 * 2 * a.head_size + offset % 2;
    for (int64_t at = 0; at < a.head_size; at += kPanel) {
      const Ints key_pairs = to_bfloat16(load(key + at), load(key + at + kLanes));
      for (int pair = 0; pair < kLanes; pair++) write(keys + (at + 2 * pair) * kPageSize, key_pairs[pair]);
      const WideShorts elements = (WideShorts)to_bfloat16(load(value + at), load(value + at + kLanes));
      for (int element = 0; element < kPanel; element++) write(values + 2 * (at + element), elements[element]);
    }
  }
}

// A page's values are multiplied all at once, and a stale NaN would survive a weight of zero.
// Other threads clear the keys meanwhile, so that the system hands out both arrays' untouched memory at once.
void clear_new_pages(const Attention& a) {
  const int64_t tokens = a.query_starts[a.sequences];
  const int64_t page_bytes = a.kv_heads * kPageSize * a.head_size * sizeof(Bfloat16);
  parallel_rows(2 * tokens, a.head_size, [&](int64_t row) {
    const int64_t token = row % tokens;
    char* array = static_cast<char*>(row < tokens ? a.keys : a.values);
    if (a.positions[token] % kPageSize == 0) std::memset(array + a.token_pages[token] * page_bytes, 0, page_bytes);
  });
}

#endif

void each_token(const Attention& a, void (*write_one)(const Attention&, int64_t)) {
  constexpr int kCostOfScattering = 8;  // a key's elements go to many cache lines
  parallel_rows(a.query_starts[a.sequences], kCostOfScattering * a.kv_heads * a.head_size,
                [&](int64_t token) { write_one(a, token); });
}

}  // namespace

void write_cache(const Attention& a) {
  if (has_pages_of_squares(a)) return each_token(a, write_token_to_squares);
#if defined(PALLASITE_BF16)
  if (a.format == CacheType::kBfloat16) {
    clear_new_pages(a);
    return each_token(a, write_token_in_pairs);
  }
#endif
  with_element(a.format, [&](auto* element) { each_token(a, write_token<std::remove_pointer_t<decltype(element)>>); });
}

}  // namespace pallasite
