// All of latent attention but the softmax: writing the cache, and each head's way into the latents' space and out.
#include "latent.h"

#include "cache.h"
#include "cache_codes.h"
#include "threads.h"

#if defined(PALLASITE_FIXED_POINT)
#include "latent_fixed_point.h"
#endif

namespace pallasite {
namespace {

constexpr int kTokensAtOnce = 96;  // bounds the room for absorbed queries, which are several times a token's others
constexpr int kSlabRows = 12;      // of weights that are widened at a time, so that they stay in the first cache
constexpr int kDotOutputs = kRegisters / 8;
static_assert(kSlabRows % kDotOutputs == 0);

template <class Weight>
void widen_rows(const Weight* from, int64_t rows, int64_t size, int64_t width, float* to) {
  for (int64_t row = 0; row < rows; row++, from += size, to += width) {
    int64_t at = 0;
    for (; at + kLanes <= size; at += kLanes) {
      prefetch(from + kSlabRows * size + at);
      write(to + at, load(from + at));
    }
    for (; at < width; at += kLanes) {
      Weight rest[kLanes] = {};
      std::copy_n(from + at, std::max<int64_t>(size - at, 0), rest);
      write(to + at, load(rest));
    }
  }
}

// Up to kSlabRows rows of `up`, as floats that are padded with zeros to the latents' width.
const float* slab_of(const LatentAttention& a, int64_t head, int64_t first_row, int64_t rows) {
  static thread_local Scratch<float> scratch;
  float* slab = scratch.take(kSlabRows * a.latents.width);
  const int64_t offset = (head * (a.key_size + a.value_size) + first_row) * a.latents.size;
  const auto widen_from = [&](auto* up) { widen_rows(up + offset, rows, a.latents.size, a.latents.width, slab); };
  if (a.weight_type == FloatType::kBfloat16) widen_from(static_cast<const Bfloat16*>(a.up));
  if (a.weight_type == FloatType::kFloat16) widen_from(static_cast<const Half*>(a.up));
  if (a.weight_type == FloatType::kFloat32) widen_from(static_cast<const float*>(a.up));
  return slab;
}

// Interleaved pairs are parted and stay so, which changes no product of a query and a key.
void rotate(const LatentAttention& a, int64_t token, const float* from, float* to) {
  const int64_t half = a.rotary_keys.size / 2;
  const float *cos = a.cos + token * half, *sin = a.sin + token * half;
  for (int64_t pair = 0; pair < half; pair++) {
    const float low = from[a.interleaved ? 2 * pair : pair];
    const float high = from[a.interleaved ? 2 * pair + 1 : half + pair];
    to[pair] = low * cos[pair] - high * sin[pair];
    to[half + pair] = high * cos[pair] + low * sin[pair];
  }
}

void write_row(CacheType format, const float* x, const CachedRows& rows, int64_t slot) {
#if defined(PALLASITE_FIXED_POINT)
  if (format == CacheType::kScaledInt16) {
    int16_t* codes = static_cast<int16_t*>(rows.codes) + slot * rows.width;
    rows.scales[slot] = round_cached_row(x, rows.size, rows.width, codes);
    return;
  }
#endif
  with_element(format, [&](auto* element) {
    auto* codes = static_cast<decltype(element)>(rows.codes) + slot * rows.width;
    const float scale = encode_head(x, rows.size, rows.width, codes);
    if (rows.scales) rows.scales[slot] = scale;
  });
}

void write_token(const LatentAttention& a, int64_t token) {
  const int64_t slot = int64_t(a.token_pages[token]) * kPageSize + a.positions[token] % kPageSize;
  static thread_local Scratch<float> scratch;
  float* rotated = scratch.take(a.rotary_keys.size);
  rotate(a, token, a.new_rotary_keys + token * a.rotary_keys.size, rotated);
  write_row(a.format, rotated, a.rotary_keys, slot);
  write_row(a.format, a.new_latents + token * a.latents.size, a.latents, slot);
}

struct Rows {
  const float* first;
  int64_t stride;
};

// Adds `x @ slab` to `sums`. Each sum is one chain in the order of the weights' rows, from slab to slab.
template <int Tokens>
void add_slab(Rows x, const float* slab, int64_t slab_rows, int64_t width, float* sums, int64_t sums_stride) {
  for (int64_t column = 0; column < width; column += kPanel) {
    Tile<Tokens> tile;
    UNROLLED_FOR (int token = 0; token < Tokens; token++) {
      tile.sums[token][0] = load(sums + token * sums_stride + column);
      tile.sums[token][1] = load(sums + token * sums_stride + column + kLanes);
    }
    const float* weights = slab + column;
    for (int64_t row = 0; row < slab_rows; row++, weights += width) {
      tile.add(x.first + row, x.stride, load(weights), load(weights + kLanes));
    }
    tile.store(sums + column, sums_stride);
  }
}

// The dot products of some tokens with kDotOutputs rows of weights, of which `outputs` are stored.
template <int Tokens>
void store_dots(Rows x, const float* weights, int64_t width, int64_t outputs, float* out, int64_t out_stride) {
  Floats sums[Tokens][kDotOutputs] = {};
  for (int64_t at = 0; at < width; at += kLanes) {
    UNROLLED_FOR (int token = 0; token < Tokens; token++) {
      const Floats input = load(x.first + token * x.stride + at);
      UNROLLED_FOR (int output = 0; output < kDotOutputs; output++) {
        sums[token][output] = fma(input, load(weights + output * width + at), sums[token][output]);
      }
    }
  }
  UNROLLED_FOR (int token = 0; token < Tokens; token++) {
    UNROLLED_FOR (int output = 0; output < kDotOutputs; output++) {
      if (output < outputs) out[token * out_stride + output] = sum_lanes(sums[token][output]);
    }
  }
}

}  // namespace

void absorb_keys(const LatentAttention& a, const AbsorbedQueries& absorbed) {
  const int64_t query_size = a.key_size + a.rotary_keys.size, stride = a.heads * query_size;
  parallel_for(a.heads, [&](int64_t head) {
    const float* queries = a.queries + absorbed.first_token * stride + head * query_size;
    for (int64_t token = 0; token < absorbed.tokens; token++) {
      float* to = absorbed.at(token, head);
      std::fill_n(to, absorbed.width, 0.f);
      if (a.shifts) std::copy_n(a.shift_of(absorbed.first_token + token, head), a.latents.size, to);
      rotate(a, absorbed.first_token + token, queries + token * stride + a.key_size, to + a.latents.width);
    }
    for (int64_t row = 0; row < a.key_size; row += kSlabRows) {
      const int64_t rows = std::min<int64_t>(kSlabRows, a.key_size - row);
      const float* slab = slab_of(a, head, row, rows);
      for (int64_t token = 0; token < absorbed.tokens; token += kTileRows) {
        with_rows(absorbed.tokens - token, [&](auto tokens) {
          add_slab<decltype(tokens)::value>({queries + token * stride + row, stride}, slab, rows, a.latents.width,
                                            absorbed.at(token, head), a.heads * absorbed.width);
        });
      }
    }
  });
}

void expand_values(const LatentAttention& a, const AbsorbedQueries& attended) {
  const int64_t width = a.latents.width, stride = a.heads * a.value_size;
  parallel_for(a.heads, [&](int64_t head) {
    for (int64_t token = 0; a.shifts && token < attended.tokens; token++) {
      std::copy_n(attended.at(token, head), a.latents.size, a.shift_of(attended.first_token + token, head));
    }
    for (int64_t row = 0; row < a.value_size; row += kSlabRows) {
      const int64_t rows = std::min<int64_t>(kSlabRows, a.value_size - row);
      const float* slab = slab_of(a, head, a.key_size + row, rows);
      for (int64_t token = 0; token < attended.tokens; token += kDotRows) {
        const Rows x{attended.at(token, head), a.heads * attended.width};
        float* out = a.out + (attended.first_token + token) * stride + head * a.value_size + row;
        with_rows<kDotRows>(attended.tokens - token, [&](auto tokens) {
          for (int64_t at = 0; at < rows; at += kDotOutputs) {
            store_dots<decltype(tokens)::value>(x, slab + at * width, width, rows - at, out + at, stride);
          }
        });
      }
    }
  });
}

void latent_attention(const LatentAttention& a) {
  const int64_t live = a.query_starts[a.sequences], width = a.latents.width + a.rotary_keys.width;
  parallel_rows(live, width, [&](int64_t token) { write_token(a, token); });
  static thread_local Scratch<float> scratch;
  for (int64_t first = 0; first < live; first += kTokensAtOnce) {
    const int64_t tokens = std::min<int64_t>(kTokensAtOnce, live - first);
    const AbsorbedQueries queries{first, tokens, a.heads, width, scratch.take(tokens * a.heads * width)};
    absorb_keys(a, queries);
    attend_to_latents(a, queries);
    expand_values(a, queries);
  }
}

}  // namespace pallasite
