// The causal convolution. A task is one sequence's tokens in one block of channels.
#include <type_traits>

#include "recurrence.h"
#include "threads.h"
#include "vector_math.h"

namespace pallasite {
namespace {

using UsualTaps = std::integral_constant<int64_t, 4>;
constexpr int64_t kBlock = 512;  // channels

// `taps` is a number, or a constant that lets the compiler unroll the loops over it.
template <class Taps>
void convolve_block(const Convolution c, const StateBatch& batch, int64_t sequence, int64_t first_channel, Taps taps) {
  const int64_t width = std::min(kBlock, c.channels - first_channel), earlier = taps - 1;
  const int64_t first_token = batch.query_starts[sequence], end_token = batch.query_starts[sequence + 1];
  const auto slot_row = [&](int64_t slot, int64_t row) {
    return c.slots + (slot * earlier + row) * c.channels + first_channel;
  };

  thread_local Scratch<float> scratch;
  float* weights = scratch.take((taps + earlier) * kBlock);  // [taps, kBlock]
  const float* stored = c.weights + first_channel * taps;
  for (int64_t channel = 0; channel < width; channel++) {
    for (int64_t tap = 0; tap < taps; tap++) weights[tap * kBlock + channel] = stored[channel * taps + tap];
  }

  // A copy, because a token may overwrite the slot that the sequence started from.
  float* history = weights + taps * kBlock;
  const int32_t start_slot = batch.start_slots[sequence];
  for (int64_t row = 0; row < earlier; row++) {
    if (start_slot == kNoSlot) {
      std::fill_n(history + row * kBlock, width, 0.f);
    } else {
      std::copy_n(slot_row(start_slot, row), width, history + row * kBlock);
    }
  }
  const auto input = [&](int64_t token) -> const float* {
    if (token < first_token) return history + (token - first_token + earlier) * kBlock;
    return c.x + token * c.x_stride + first_channel;
  };
  const auto output = [&](int64_t token) { return c.y + token * c.channels + first_channel; };

  for (int64_t token = first_token; token < end_token; token++) {
    const int64_t later_token = std::min(token + kRowsAhead, end_token - 1);
    for (int64_t at = 0; at < width; at += kLanes) {
      prefetch(input(later_token) + at);
      prefetch(output(later_token) + at);
      const int64_t left = width - at;
      Floats sum = c.bias ? load_first(c.bias + first_channel + at, left) : Floats{};
      for (int64_t tap = 0; tap < taps; tap++) {
        sum = fma(load_first(weights + tap * kBlock + at, left), load_first(input(token - earlier + tap) + at, left),
                  sum);
      }
      store_first(output(token) + at, c.silu ? sum * sigmoid(sum) : sum, left);
    }
    if (const int32_t slot = batch.token_slots[token]; slot != kNoSlot) {
      for (int64_t row = 0; row < earlier; row++)
        std::copy_n(input(token + 1 - earlier + row), width, slot_row(slot, row));
    }
  }
}

}  // namespace

void convolve(const Convolution& convolution, const StateBatch& batch) {
  const int64_t blocks = divide_up(convolution.channels, kBlock);
  const auto with_taps = [&](auto taps) {
    parallel_for(batch.sequences * blocks, [&](int64_t task) {
      convolve_block(convolution, batch, task / blocks, task % blocks * kBlock, taps);
    });
  };
  convolution.taps == UsualTaps() ? with_taps(UsualTaps()) : with_taps(convolution.taps);
}

}  // namespace pallasite
