// Writing pages of integers and attending to them. It stands apart so that the builds with VNNI share one object file.
#include "attention_loop.h"

#if defined(PALLASITE_FIXED_POINT)
#include "attention_fixed_point.h"
#include "cache_codes.h"

namespace pallasite {
namespace {

template <class Code>
void write_token(const Attention& a, int64_t token) {
  const int64_t offset = a.positions[token] % kPageSize, size = a.head_size, position = offset % kPanel;
  for (int64_t head = 0; head < a.kv_heads; head++) {
    float key[kMaxHeadSize];
    copy_rotated(a, token, a.heads + head, key);
    const float* value = head_of(a, token, a.heads + a.kv_heads + head);
    Code key_codes[kMaxHeadSize], value_codes[kMaxHeadSize];
    if constexpr (sizeof(Code) == 1) {
      const int64_t scale_slot = (a.token_pages[token] * a.scale_heads + head) * kPageSize + offset;
      a.key_scales[scale_slot] = encode_head(key, size, size, key_codes);
      a.value_scales[scale_slot] = encode_head(value, size, size, value_codes);
    } else {
      const int key_byte = StepByte::at_least(step_of_head(key, size));
      const int value_byte = StepByte::at_least(largest_magnitude(value, size) / kLargestValueCode);
      round_key(key, size, key_byte, value_byte, key_codes);
      round_to_shorts(value, size, StepByte::steps(splat(value_byte))[0], value_codes);
    }
    const int64_t first = ((a.token_pages[token] * a.kv_heads + head) * kPageSize + offset - position) * size;
    Code *keys = static_cast<Code*>(a.keys) + first, *values = static_cast<Code*>(a.values) + first;
    for (int64_t at = 0; at < size; at += kPanel, keys += kSquareSize, values += kSquareSize) {
      UNROLLED_FOR (int element = 0; element < kPanel; element += 2)
        std::memcpy(keys + place_in_square(element, position), key_codes + at + element, 2 * sizeof(Code));
      UNROLLED_FOR (int element = 0; element < kPanel; element++)
        values[place_in_square(position, element)] = value_codes[at + element];
    }
  }
}

}  // namespace

bool has_pages_of_squares(const Attention& a) {
  return a.format == CacheType::kInt16 || (a.format == CacheType::kInt8 && a.head_size % kPanel == 0);
}

void write_token_to_squares(const Attention& a, int64_t token) {
  a.format == CacheType::kInt16 ? write_token<int16_t>(a, token) : write_token<int8_t>(a, token);
}

void attend_to_squares(const Attention& a) {
  a.format == CacheType::kInt16 ? attend_to<InSquares<int16_t>>(a) : attend_to<InSquares<int8_t>>(a);
}

}  // namespace pallasite

#else
#include <cstdlib>

namespace pallasite {

bool has_pages_of_squares(const Attention&) { return false; }
void write_token_to_squares(const Attention&, int64_t) { std::abort(); }
void attend_to_squares(const Attention&) { std::abort(); }

}  // namespace pallasite

#endif
